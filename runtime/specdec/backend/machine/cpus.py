"""The one form in which every system reports its processors."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Cpus:
    logical: int
    """The logical processors that this process may run on."""
    fast_cores: int
    """The physical cores among them, without efficiency cores unless there are no others."""
    quota: float = math.inf
    """How many processors' worth of time the process may use."""
