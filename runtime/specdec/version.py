"""The version of this release. The build reads it from here, so it needs no package metadata."""

__version__ = "0.2.0"
