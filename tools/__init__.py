"""Programs for developers. README.md lists them; each runs as `python -m tools.NAME` from the root."""
