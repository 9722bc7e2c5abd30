"""Exports a small random model of every causal architecture that transformers knows, and tabulates them.

models   makes the small models
trial    exports one, in a process of its own, and compares its logits with transformers'
table    keeps the results of both extras, and writes them into docs/models.md
"""
