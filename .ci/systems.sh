#!/usr/bin/env bash
# Builds the wheels, and runs the tests that need no PyTorch on three of them, each in an environment with only
# the runtime: this machine's, Windows' under Wine, and Arm's under QEMU. Run it from the repository's root, in
# the environment of .ci/environment.sh.
set -euo pipefail
home="$PWD/.venv-systems"
rm -rf "$home/dist" "$home/bundles"

uv venv --quiet --allow-existing "$home/release"
uv pip install --quiet --python "$home/release" --group release
"$home/release/bin/python" -m tools.wheels -o "$home/dist" manylinux_2_28_x86_64 manylinux_2_28_aarch64 win_amd64
python -m tools.checks.portable prepare "$home/bundles"

uv venv --quiet --allow-existing "$home/linux"
uv pip install --quiet --python "$home/linux" --reinstall-package specdec-onnx \
    "$(echo "$home"/dist/*_x86_64.whl)[cpu,serve,json,images]" psutil pyinstaller pytest
bash .ci/wine.sh "$home"/dist/*-win_amd64.whl "$home/windows" cpu,serve,json,images
bash .ci/arm.sh "$home"/dist/*_aarch64.whl "$home/arm"

export SPECDEC_TEST_PORTABLE="$home/bundles"
pytest=(-m pytest -p no:cacheprovider -m '' tests/portable)
engine=(tests/engine/test_{pins,requests,streams}.py tests/core/test_{disk,scheduler}.py)
# Anthropic's client is left out, since it sets an option of sockets that Wine 8 lacks.
more=(
    tests/backend/test_machine.py tests/bundle/test_hashes.py tests/cli/test_generate.py tests/core/test_round.py
    tests/engine/test_concurrency.py tests/grammar/test_grammar.py tests/server/test_openai.py
)
# QEMU passes over a process's limit on its memory.
"$home/arm/python" "${pytest[@]}" "${engine[@]}" -k 'not too_much_memory' &
arm=$!
failed=0
"$home/linux/bin/python" "${pytest[@]}" || failed=1
"$home/windows/python" "${pytest[@]}" "${engine[@]}" "${more[@]}" || failed=1
wait "$arm" || failed=1
exit "$failed"
