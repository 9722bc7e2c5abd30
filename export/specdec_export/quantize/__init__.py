"""Stage 3: calibrates and rounds weights. All here works on arrays, and writes no ONNX.

quantizer       collects one model's calibration, and chooses bits and group sizes for the CPU kernel
conditioning    outlier channels, SmoothQuant scaling and a Hadamard rotation
experts         the same for a mixture of experts
rounding        round-to-nearest and GPTQ
trained         the rounding that a distilled draft brings along
kept            a quantised checkpoint's own integers, where the CPU kernel can hold them
blocks          the layout of ONNX Runtime's MatMulNBits
fp8             the scales of FP8 weights
kv_cache        whether the KV cache can be fp16
"""
