# shellcheck shell=bash
# Source this from the repository's root, with the `dev` extra installed. It puts the real onnxruntime-gpu
# wheel, with none of NVIDIA's libraries, in an environment of its own for tests/backend/test_gpu_wheel.py.
# That also needs a C compiler.
export SPECDEC_TEST_GPU_WHEEL="$PWD/.venv-gpu-wheel"
python -m uv venv --quiet --allow-existing "$SPECDEC_TEST_GPU_WHEEL"
python -m uv pip install --quiet --python "$SPECDEC_TEST_GPU_WHEEL" --editable . \
    'onnxruntime-gpu>=1.32,<1.33' 'cuda-bindings>=13.0,<14' onnx pillow
# NVRTC compiles our CUDA kernels with no GPU, for tests/cuda. It is kept off the path, since a model that
# finds it takes our kernels, and the null driver can run no machine code.
python -m uv pip install --quiet --target "$SPECDEC_TEST_GPU_WHEEL/nvrtc" 'nvidia-cuda-nvrtc>=13.0,<14'
# TensorRT-RTX builds engines with no GPU, for tests/export/graph/test_tensorrt.py.
python -m uv pip install --quiet 'tensorrt-rtx-cu13==1.7.*'
