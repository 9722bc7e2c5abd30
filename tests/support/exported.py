"""Runs an exported graph and transformers' model on the same tokens."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tiny
from specdec.backend import LoadSettings, choose_provider, load_decoder
from specdec.bundle import Bundle
from specdec.kv_cache import Scorer, SequenceInput

_TEXT = "A small boat crossed the river at night, and nobody on the bank saw it come or go. " * 4


def text_ids(length: int) -> list[int]:
    ids = tiny.tokenizer().encode(_TEXT)[:length]
    assert len(ids) == length
    return ids


@contextlib.contextmanager
def decoder(folder: Path, graph: str = "cpu", *, slots: int = 1) -> Iterator[Scorer]:
    """The target's graph for the provider `graph`, run on the CPU."""
    bundle = Bundle.open(folder)
    variants = tuple(v for v in bundle.manifest.target.variants if v.provider == graph)
    entry = dataclasses.replace(bundle.manifest.target, variants=variants)
    settings = LoadSettings(threads=1, reproducible=False, slots=slots)
    with contextlib.closing(load_decoder(bundle, entry, choose_provider("cpu"), settings, "target")) as model:
        yield Scorer(model)


def scores(scorer: Scorer, *inputs: SequenceInput) -> np.ndarray:
    result = scorer.forward(inputs)
    return np.array([np.array(result.logits(i)) for i in range(sum(item.num_logits for item in inputs))])


def drive(scorer: Scorer, ids: Sequence[int]) -> np.ndarray:
    """The logits of every position, from a prefill, a single step, a wide step and a rollback."""
    cut = len(ids) - 12
    prefill = scores(scorer, SequenceInput(0, 0, ids[:cut], cut))
    single = scores(scorer, SequenceInput(0, cut, ids[cut : cut + 1], 1))
    draft = [*ids[cut + 1 : cut + 4], *ids[:5]]  # its last five tokens are wrong
    wide = scores(scorer, SequenceInput(0, cut + 1, draft, 8))
    rest = scores(scorer, SequenceInput(0, cut + 4, ids[cut + 4 :], 8))
    return np.concatenate([prefill, single, wide[:3], rest])


def expected(model: Any, ids: Sequence[int]) -> np.ndarray:
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def generated(model: Any, prompt: Sequence[int], count: int) -> list[int]:
    """transformers' greedy tokens."""
    import torch

    ids = torch.tensor([prompt])
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "do_sample": False}
    return model.generate(ids, **options)[0, len(prompt) :].tolist()
