"""From logits to tokens: processors, distributions and rejection sampling. NumPy alone."""
