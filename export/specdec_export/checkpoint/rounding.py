"""The file in which a distilled draft keeps its rounding. quantize/trained.py says what the tensors mean."""

from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file

from specdec.errors import BundleError
from specdec_export.checkpoint.model import Checkpoint

FILE = "rounding.safetensors"
CONFIG_KEY = "specdec_rounding"
"""True in the config.json of a checkpoint that has the file."""


def read_rounding(checkpoint: Checkpoint) -> dict[str, Any]:
    """Empty for any other checkpoint."""
    if not (getattr(checkpoint.config, CONFIG_KEY, False) and checkpoint.base.fetch([FILE])):
        return {}
    try:
        return load_file(checkpoint.base.folder / FILE)
    except SafetensorError as error:
        raise BundleError(
            f"{FILE} of {checkpoint.base.name!r} is damaged ({error}). Copy it again, or delete it."
        ) from error
