"""Text to token ids and back: the tokenizer, incremental decoding and stop strings."""

from specdec.tokenizer.stream import TextStream
from specdec.tokenizer.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
