"""What each format of quantised checkpoint implements."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

from specdec_export.checkpoint.integers import Integers
from specdec_export.plan.builds import Quantization

Pieces = Mapping[str, Any]
"""The torch tensors that make up one matrix, by the endings of their keys."""


class Unreadable(Exception):
    """A format or variant that is not read. The message continues "the checkpoint ..."."""


def values_of(config: dict[str, Any], key: str, default: Any) -> list[Any]:
    """A setting's general value, and then those that `dynamic` gives to some layers."""
    general = config.get(key, default)
    return [general, *((own or {}).get(key, general) for own in (config.get("dynamic") or {}).values())]


class Format(ABC):
    """A way to store a weight as several tensors, whose keys share a stem.

    The constructor takes `quantization_config` and the model's type, and raises `Unreadable`.
    """

    quantization: Quantization | None
    """None if only activations or the KV cache are quantised."""
    codes: tuple[str, ...]
    """What the key of a weight's codes can end with."""
    extras: tuple[str, ...]
    """The endings of the keys that go with it: scales, zero points and the like."""
    float_ending = ""
    """What follows the stem in the float model's key."""

    def weights(self, keys: Collection[str]) -> dict[str, dict[str, str]]:
        """The float model's key of each quantised weight -> its stored keys, by their endings."""
        stems = (key.removesuffix(end) for key in keys for end in self.codes if key.endswith(end))
        return {
            stem + self.float_ending: {e: stem + e for e in self.codes + self.extras if stem + e in keys}
            for stem in stems
            if any(stem + end in keys for end in self.extras)
        }

    def is_transposed(self, key: str) -> bool:
        """Whether the float model holds the transpose of what `decode` gives."""
        return False

    @abstractmethod
    def decode(self, pieces: Pieces) -> Integers | Any:
        """One matrix: as integers if it has that form, and else as a float32 tensor."""
