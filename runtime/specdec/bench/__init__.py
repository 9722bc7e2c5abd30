"""Measuring speed: prompts, engines in processes of their own, turns, and the summary."""
