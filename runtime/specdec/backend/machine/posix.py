"""What Linux and macOS report in the same way."""

import os
import sys


def available_memory() -> int:
    """Bytes of RAM, or what `ulimit -v` allows. A cache counts against that in full, even if untouched."""
    if sys.platform == "win32":  # which has neither call
        return sys.maxsize
    import resource

    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return physical if limit == resource.RLIM_INFINITY else min(physical, limit)
