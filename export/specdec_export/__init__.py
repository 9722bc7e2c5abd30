"""Turns Hugging Face checkpoints into specdec bundles. docs/export.md is the manual."""

from specdec_export.api import export_bundle

__all__ = ["export_bundle"]
