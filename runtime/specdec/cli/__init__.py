"""The `specdec` command: thin users of the engine."""
