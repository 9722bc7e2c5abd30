"""Bundles that many tests share. Copy one before you change it."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

import pytest
from filelock import FileLock

import skips
import tiers
import tiny


def pytest_configure(config: pytest.Config) -> None:
    skips.pytest_configure(config)
    config.pluginmanager.register(tiers)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Keeps what the width probe writes out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPECDEC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_log_level() -> Iterator[None]:
    """A command that runs in this process sets the logger's level, which would hide later tests' warnings."""
    logger = logging.getLogger("specdec")
    level = logger.level
    yield
    logger.setLevel(level)


@pytest.fixture(scope="session")
def tiny_bundle(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A random Llama and a draft that often agrees with it, in fp32. Their checkpoints lie beside it."""
    return tiny.bundle(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_int8_bundle(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tiny.bundle(tmp_path_factory.mktemp("tiny-int8"), precision="int8")


@pytest.fixture(scope="session")
def smollm2_bundle(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """SmolLM2-135M-Instruct in fp32, with no draft. Mark its tests `hub`."""
    from specdec_export import export_bundle

    # The workers of pytest-xdist share one export, in the folder that holds their own.
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "smollm2"
    with FileLock(folder.with_name("smollm2-fixture.lock")):
        if not folder.exists():
            export_bundle("HuggingFaceTB/SmolLM2-135M-Instruct", folder, providers="cpu", precision="fp32")
    return folder
