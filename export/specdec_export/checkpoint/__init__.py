"""Stage 1: reads a Hugging Face checkpoint.

source           its files, in a folder or on the hub
configuration    config.json, and the architectures that are refused
tensors          the weight files
quantized        the formats of quantised weights
integers         a weight as those store it
keys             the names that they give to a parameter
adapter          a LoRA adapter, merged into the weights; adapter_config has the settings that it takes
adapter_keys     which parameter each of its tensors changes; adapter_layout has their names in other models
peft_loader      the same adapter as PEFT runs it, for the self-check; peft_merge has what PEFT can only merge
model            `Checkpoint`, which joins these and is what later stages use
head             the same for a drafting head, with head_config and head_model
rounding         the file that a distilled draft keeps its rounding in
streaming        runs that model without holding its weights
tokenizer        copies the tokenizers into the bundle
"""
