#!/usr/bin/env bash
# The family tests under the `export-latest` extra. Run this in the repository's root, with the environment
# of the `export` and `dev` extras active. A second environment borrows that one's packages, so only those
# that differ are installed, and torch is not.
set -euo pipefail
latest="$PWD/.venv-latest/bin/python"
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
python -m venv --without-pip .venv-latest
echo "import site; site.addsitedir('$(python -c "$packages")')" >"$("$latest" -c "$packages")/borrowed.pth"
python - >.venv-latest/requirements.txt <<'PYTHON'
import tomllib

with open("pyproject.toml", "rb") as file:
    print(*tomllib.load(file)["project"]["optional-dependencies"]["export-latest"], sep="\n")
PYTHON
"$latest" -m pip install --quiet --no-compile --no-warn-conflicts -r .venv-latest/requirements.txt

# Every family's logits, since transformers 5 has other modules and another tracing call. What comes after
# the trace is shared, and so runs here only for the families that transformers 4 lacks.
newer="newer or assistants or gemma4 or ministral3 or qwen3_5 or nemotron_h"
OMP_NUM_THREADS=1 "$latest" -m pytest \
    -k "$newer or logits or stored_tensor or extras or multimodal or by_transformers or (wrong_merge and llama)" \
    tests/export/trace/test_families.py \
    tests/export/checkpoint/test_adapters.py \
    tests/export/checkpoint/test_multimodal.py \
    tests/export/checkpoint/test_quantized_formats.py \
    tests/export/plan/test_extras.py \
    tests/backend/test_assistants.py \
    tests/backend/test_gpu_families.py \
    tests/backend/test_latent.py \
    tests/vision/test_families.py
