"""Text to token ids and back: the tokenizer, chat templates, incremental decoding and stop strings."""

from specdec.text.stream import TextStream
from specdec.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
