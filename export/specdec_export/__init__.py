"""Turn Hugging Face checkpoints into a specdec bundle."""
