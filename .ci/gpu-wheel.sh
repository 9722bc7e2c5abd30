# shellcheck shell=bash
# Source this from the repository's root. It puts the real onnxruntime-gpu wheel, with none of NVIDIA's
# libraries, in an environment of its own for tests/backend/test_gpu_wheel.py. That also needs a C compiler.
export SPECDEC_TEST_GPU_WHEEL="$PWD/.venv-gpu-wheel"
python3 -m venv "$SPECDEC_TEST_GPU_WHEEL"
"$SPECDEC_TEST_GPU_WHEEL/bin/pip" install --quiet --no-compile --editable . 'onnxruntime-gpu>=1.32,<1.33' onnx
# TensorRT-RTX builds engines with no GPU, for tests/export/graph/test_tensorrt.py.
pip install --quiet 'tensorrt-rtx-cu13==1.7.*'
