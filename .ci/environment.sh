# shellcheck shell=bash
# Source this from the repository's root, after .ci/test. It adds what the slower tiers need to that environment.
unset PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS=1
. .venv/bin/activate
uv pip install --quiet --editable ".[cpu,export,serve,json,ray,webgpu,dev]"
. .ci/webgpu.sh
. .ci/gpu-wheel.sh
export SPECDEC_TEST_KERNEL_TOOLS=1  # tests/kernel now fails where it would skip
export SPECDEC_TEST_EMULATE_ALL=1   # so that what passes on a new processor passes on an old one
