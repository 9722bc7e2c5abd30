"""Exact speculative decoding on ONNX Runtime."""

import importlib
from typing import TYPE_CHECKING, Any

from specdec.errors import (
    BundleError,
    ContextOverflow,
    InvalidAnswer,
    InvalidRequest,
    Overloaded,
    ProviderError,
    SpecdecError,
)
from specdec.grammar.launch import freeze_support
from specdec.results import (
    CacheMemory,
    Chunk,
    Result,
    Stats,
    TextDelta,
    TokenLogprobs,
    ToolCall,
    ToolCallDelta,
)
from specdec.version import __version__ as __version__

if TYPE_CHECKING:
    from specdec.engine import Engine
    from specdec.engine.pins import Pin
    from specdec.engine.streams import AsyncStream, Stream

__all__ = [
    "AsyncStream",
    "BundleError",
    "CacheMemory",
    "Chunk",
    "ContextOverflow",
    "Engine",
    "InvalidAnswer",
    "InvalidRequest",
    "Overloaded",
    "Pin",
    "ProviderError",
    "Result",
    "SpecdecError",
    "Stats",
    "Stream",
    "TextDelta",
    "TokenLogprobs",
    "ToolCall",
    "ToolCallDelta",
    "freeze_support",
]

# These bring in NumPy and ONNX Runtime, which `specdec --help` should not wait for.
_LAZY = {
    "Engine": "specdec.engine",
    "Pin": "specdec.engine.pins",
    "Stream": "specdec.engine.streams",
    "AsyncStream": "specdec.engine.streams",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'specdec' has no attribute {name!r}")
