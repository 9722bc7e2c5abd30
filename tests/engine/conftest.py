import pytest

from specdec import Engine


@pytest.fixture(scope="module")
def engine(tiny_bundle):
    with Engine.load(tiny_bundle, threads=1) as loaded:
        yield loaded
