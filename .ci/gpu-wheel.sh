# shellcheck shell=bash
# Source this from the repository's root, with the `dev` extra installed. It puts the real onnxruntime-gpu
# wheel, with none of NVIDIA's libraries, in an environment of its own for tests/backend/test_gpu_wheel.py.
# That also needs a C compiler.
export SPECDEC_TEST_GPU_WHEEL="$PWD/.venv-gpu-wheel"
python -m uv venv --quiet --allow-existing "$SPECDEC_TEST_GPU_WHEEL"
python -m uv pip install --quiet --python "$SPECDEC_TEST_GPU_WHEEL" --editable . \
    'onnxruntime-gpu>=1.32,<1.33' 'cuda-bindings>=13.0,<14' onnx
# TensorRT-RTX builds engines with no GPU, for tests/export/graph/test_tensorrt.py.
python -m uv pip install --quiet 'tensorrt-rtx-cu13==1.7.*'
