"""The Optimum graph (kind "stock"): the model as Optimum exports it, for an architecture with no fused form.

exporter     runs Optimum
quantized    rewrites its graph with int8 or int4 weights
"""
