"""Bundles that many tests share. Copy one before you change it."""

from pathlib import Path

import pytest

import tiny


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
