"""Checks a machine, and a bundle on it."""

from specdec.doctor.examination import examine
from specdec.doctor.finding import Finding

__all__ = ["Finding", "examine"]
