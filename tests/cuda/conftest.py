"""A test that takes `machine` runs under emulation, and again on a card with the marker `gpu`.

A machine with a card needs none of the exporter's libraries for `pytest --confcutdir tests/cuda tests/cuda`.
"""

import os

import pytest

from cuda import emulation, machines
from specdec.backend.providers import nvidia


@pytest.fixture
def emulated():
    if reason := emulation.why_unavailable():
        pytest.skip(reason)
    return machines.Emulated()


@pytest.fixture(scope="session")
def card(tmp_path_factory):
    if nvidia.driver() is None:
        pytest.skip("needs an NVIDIA GPU")
    # The workers of pytest-xdist share their compiled kernels, in the folder that holds their own.
    base = tmp_path_factory.getbasetemp()
    return machines.OnCard((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cubins")


@pytest.fixture(params=["emulated", pytest.param("card", marks=pytest.mark.gpu)])
def machine(request):
    chosen = request.getfixturevalue(request.param)
    yield chosen
    chosen.release()
