"""A cache on the host is only address space until it is used."""

import os
import sys
from pathlib import Path

import pytest

from specdec.backend.devices.host import HostMemory


@pytest.mark.skipif(sys.platform != "linux", reason="it is about Linux's accounting of memory")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_can_fork_although_its_caches_together_exceed_the_memory():
    sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    half = 512 * (int(sizes["MemTotal:"]) + int(sizes["SwapTotal:"]))
    memory = HostMemory()
    memory.allocate([half] * 4)
    if (child := os.fork()) == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
