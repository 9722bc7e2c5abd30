"""Bundles on the Hugging Face hub: the way there, the model card, and the way back."""
