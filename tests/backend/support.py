"""Loading one chosen graph on one chosen provider, and transformers' answer to compare it with."""

import dataclasses
import functools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import tiny
from specdec.backend import PROVIDERS, LoadSettings, Provider, load_decoder
from specdec.bundle import Bundle, write_manifest

REHEARSAL = dataclasses.replace(PROVIDERS["cpu"], on_host=False)
"""The CPU treated as CUDA is: whole buffers, a ragged batch, the capacity as the total length."""


def provider(name: str) -> Provider:
    """Skips the test where the provider cannot load, unless CI has promised that it can."""
    if name == "rehearsal":
        return REHEARSAL
    if obstacle := PROVIDERS[name].obstacle():
        assert name not in os.environ.get("SPECDEC_TEST_PROVIDERS", ""), obstacle
        pytest.skip(f"{name}: {obstacle}")
    return PROVIDERS[name]


def load(folder: Path, on: str = "cpu", graph: str = "cpu", **settings):
    bundle = Bundle.open(folder)
    target = bundle.manifest.target
    entry = dataclasses.replace(target, variants=tuple(v for v in target.variants if v.provider == graph))
    chosen = LoadSettings(**{"threads": 1, "reproducible": False} | settings)
    return load_decoder(bundle, entry, provider(on), chosen, "target")


def altered(folder: Path, destination: Path, change) -> Path:
    """A copy of a bundle, sealed again after `change(copy, target entry)`, which may return a new entry."""
    manifest = Bundle.open(shutil.copytree(folder, destination)).manifest
    target = change(destination, manifest.target) or manifest.target
    write_manifest(destination, dataclasses.replace(manifest, target=target))
    return destination


def expected_logits(tokens: list[int]) -> np.ndarray:
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, its threads wait for each other far longer than they work
    with torch.no_grad():
        logits = _target()(torch.tensor([tokens])).logits[0].numpy()
    torch.set_num_threads(threads)
    return logits


def all_logits(scores) -> np.ndarray:
    return np.array([scores.logits(index) for index in range(len(scores.mass))])


@functools.cache
def _target():
    return tiny.model()
