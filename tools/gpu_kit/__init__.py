"""Packs tools.gpu_check and all that it needs for a GPU machine with no network. docs/gpu-check.md says how.

items                what goes into a kit, in order of importance
packages, fatbin     the Python packages, and ONNX Runtime's CUDA code cut down to one card
parts                the items as compressed archives, cut into parts of one size
unpack               travels with the parts, and makes an environment of those that have arrived
"""
