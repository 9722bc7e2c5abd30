"""Turns Hugging Face checkpoints into specdec bundles. docs/export.md is the manual.

pipeline.py takes each model through the stages, and a stage imports only from those before it:

    checkpoint/ -> trace/ -> quantize/ -> graph/ -> check/

cli, api     the command and the function
plan/        which graphs to write, from flags or a recipe
job          one model with its list of graphs
preflight    what is refused before any weight is fetched
dry_run      those refusals alone, with the sizes from `estimate`
train/       `train-head` and `distill`, which train a head or a draft model for a target
recipes/     the recipes that ship

The folders' `__init__` files import nothing, so that graph/lower.py can be used without torch.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from specdec_export.api import export_bundle
    from specdec_export.train.api import distill, train_head

__all__ = ["distill", "export_bundle", "train_head"]


def __getattr__(name: str) -> Callable[..., object]:
    """Imports on first use, so that `specdec-export --help` answers at once."""
    if name in ("distill", "train_head"):
        from specdec_export.train.api import distill, train_head

        return distill if name == "distill" else train_head
    if name != "export_bundle":
        raise AttributeError(name)
    from specdec_export.api import export_bundle

    return export_bundle
