"""Structured output: schemas and grammars, the token masks that they give, and their worker processes."""
