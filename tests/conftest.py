"""Bundles that many tests share. Copy one before you change it."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

import skips
import tiers
import tiny
from once import made_once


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
    return _tiny(tmp_path_factory, "fp32")


@pytest.fixture(scope="session")
def tiny_int8_bundle(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return _tiny(tmp_path_factory, "int8")


@pytest.fixture(scope="session")
def smollm2_bundle(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """SmolLM2-135M-Instruct in fp32, with no draft. Mark its tests `hub`."""
    from specdec_export import export_bundle

    def export(folder: Path) -> None:
        export_bundle("HuggingFaceTB/SmolLM2-135M-Instruct", folder, providers="cpu", precision="fp32")

    return made_once(tmp_path_factory, "smollm2", export)


def _tiny(tmp_path_factory: pytest.TempPathFactory, precision: str) -> Path:
    """A system with no PyTorch takes what tools.checks.portable has exported."""
    if prepared := os.environ.get("SPECDEC_TEST_PORTABLE"):
        return Path(prepared, precision, "bundle")
    return tiny.shared_bundle(tmp_path_factory, precision=precision)
