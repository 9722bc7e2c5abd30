"""Bundles that many tests share. Copy one before you change it."""

from collections.abc import Iterator
from pathlib import Path

import pytest

import tiny


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Keeps what the width probe writes out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPECDEC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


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

    folder = tmp_path_factory.mktemp("smollm2") / "bundle"
    export_bundle("HuggingFaceTB/SmolLM2-135M-Instruct", folder, providers="cpu", precision="fp32")
    return folder
