"""Stage 1: reads a Hugging Face checkpoint.

source           its files, in a folder or on the hub
configuration    config.json, and the architectures that are refused
tensors          the weight files
adapter          a LoRA adapter, merged into the weights
model            `Checkpoint`, which joins these and is what later stages use
tokenizer        copies the tokenizers into the bundle
"""
