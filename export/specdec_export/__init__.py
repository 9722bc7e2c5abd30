"""Turns Hugging Face checkpoints into specdec bundles. docs/export.md is the manual.

cli, recipe, api, plan, builds         what is asked for
source, configuration, checkpoint      the model as it comes, with tensors, adapter and tokenizer
pipeline, job                          the order of the work
fused                                  a known family: survey -> trace -> lower, over families and parts
graph, attention, operators, quantize  the nodes that lowering writes
kernel, paged, tensorrt                those for the CPU, for CUDA's second graph and for TensorRT
stock, shrink                          any other decoder, as Optimum writes it
reference, check                       the self-check
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from specdec_export.api import export_bundle

__all__ = ["export_bundle"]


def __getattr__(name: str) -> Callable[..., object]:
    """Imports on first use, so that `specdec-export --help` answers at once."""
    if name != "export_bundle":
        raise AttributeError(name)
    from specdec_export.api import export_bundle

    return export_bundle
