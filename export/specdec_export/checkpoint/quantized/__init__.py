"""Reads the weights of quantised checkpoints, without the libraries that wrote them.

formats               finds a checkpoint's format in config.json, or refuses it
base                  what each format implements
packing               unpacks bits, and expands scales
awq, gptq, compressed_tensors, fp8, mxfp4, modelopt, quark    one format each
auto_round            finds which of these holds an AutoRound checkpoint
"""
