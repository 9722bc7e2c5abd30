"""Times specdec's CUDA kernels on a card, with no ONNX Runtime. docs/cuda-kernel.md is the manual.

rig           random tensors on the card, and the time of captured launches
decoder       the launches of a pass of a Llama
candidates    the schedules to try
sweep         finds the fastest of them, one operator at a time
"""
