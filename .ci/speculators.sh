#!/usr/bin/env bash
# Compares heads with vLLM's `speculators`. Run this after .ci/export-latest.sh, whose environment it uses.
# The library needs an older transformers 5 than ours, and most of its requirements are for training.
set -euo pipefail
overlay="$PWD/.venv-latest/speculators"
.venv-latest/bin/python -m pip install --quiet --no-compile --no-warn-conflicts datasets
.venv-latest/bin/python -m pip install --quiet --no-compile --no-deps --upgrade --target "$overlay" \
    'speculators==0.9.*' 'transformers==5.19.*' hs_connectors loguru pydantic_settings python-dotenv
PYTHONPATH="$overlay" SPECDEC_TEST_SPECULATORS=1 OMP_NUM_THREADS=1 .venv-latest/bin/python -m pytest \
    -k speculators tests/export/test_heads_against_speculators.py tests/export/train/test_train_head.py
