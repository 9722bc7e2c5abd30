"""The public face: the engine, its loading, the checks on a request, and streams."""

from specdec.engine.engine import Engine

__all__ = ["Engine"]
