"""Decides which graphs to write.

recipe        the arguments of an export, from a TOML file
precisions    from the providers and precisions that a user names to a list of builds
builds        one graph to write, and what each provider can run
"""
