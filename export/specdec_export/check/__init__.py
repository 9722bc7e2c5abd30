"""Stage 5: the self-check, which compares each written graph with transformers.

reference    the sample text, and transformers' logits for it
compare      runs a graph through the runtime's decoder, and gives the verdict
head         both for a drafting head
"""
