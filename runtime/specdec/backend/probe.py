"""Finds the cheapest padding under which a model's scores do not depend on how tokens are cut into passes.

ONNX Runtime's kernels round one row differently from several, and quantised activations blow that up until
greedy text changes. Which widths agree depends on the kernel and the processor, so we try.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from specdec.backend import machine
from specdec.backend.library import installed, ort
from specdec.backend.loaded import LoadedModel
from specdec.backend.padding import Padding
from specdec.backend.paged import STEADY_PADDINGS, PagedDecoder
from specdec.backend.providers import nvidia
from specdec.backend.settings import LoadSettings
from specdec.bundle import File
from specdec.model import Model, Row, Scores

VERSION = 4
"""Raise it with any change to the trials, so that remembered results are not used."""

RULES = (Padding(), Padding(least=2), Padding(multiple=2), Padding(multiple=4))
PIECES = ((2, 2), (1, 1), (3, 3), (5, 1), (12, 11), (1, 1))
"""(width, wanted) of passes that follow one another, so that each token also meets another row offset."""
LENGTH = sum(width for width, _ in PIECES)
TEMPERATURE = 0.7
LONG_CONTEXT = 4100
"""A GPU picks other attention kernels for a long context, so there the trials are also made after this."""

Prints = list[bytes]
"""For each position, a digest of every bit of its scores."""


def settle_padding(decoder: LoadedModel, files: dict[str, File], settings: LoadSettings) -> None:
    """Give the decoder its padding, from an earlier probe of these weights on this machine if it can."""
    if decoder.width_invariant:
        decoder.reproducible = True
        return
    insist = settings.insists_on_same_text(decoder.provider.on_host)
    choices = [*_candidates(decoder, insist), None]
    if choices == [None]:
        return
    path = settings.cache_folder / "widths" / _key(decoder, files, settings)
    remembered = _recall(path)
    found = [choice for choice in choices if str(choice) == remembered]
    padding = found[0] if found else find_padding(decoder, insist)
    if not found:
        _remember(path, str(padding))
    decoder.set_padding(padding or Padding())
    decoder.reproducible = padding is not None


def find_padding(decoder: LoadedModel, insist: bool = True) -> Padding | None:
    """The first candidate under which everything agrees. It leaves the slots empty."""
    tokens = np.random.default_rng(0).integers(decoder.vocab_size, size=LENGTH).tolist()
    tokens = tokens[: decoder.context_length]
    references: dict[tuple[int, ...], Prints] = {}
    verdicts: dict[Padding, bool] = {}
    try:
        for padding in _candidates(decoder, insist):
            decoder.set_padding(padding)
            shape = (
                decoder.max_logits,
                decoder.padded(len(tokens)),
                *padding.ladder,
            )  # most rules run the reference alike
            if shape not in references:
                references[shape] = score_text(decoder, tokens, decoder.max_logits)
            rule = dataclasses.replace(padding, alone=False)
            if rule not in verdicts:
                verdicts[rule] = _widths_agree(decoder, tokens, references[shape])
            agrees = verdicts[rule] and _neighbours_agree(decoder, tokens, references[shape])
            if agrees and (decoder.provider.device != "cuda" or _long_contexts_agree(decoder)):
                return padding
        return None
    finally:
        for slot in range(min(decoder.slots, 2)):
            decoder.release(slot)


def score_text(model: Model, tokens: Sequence[int], width: int, start: int = 0) -> Prints:
    """Run `tokens[start:]` through slot 0, `width` at a time."""
    prints: Prints = []
    for offset in range(start, len(tokens), width):
        piece = tokens[offset : offset + width]
        prints += digests(model.forward([Row(0, offset, piece, len(piece), TEMPERATURE)]))
    return prints


def digests(scores: Scores) -> Prints:
    return [
        hashlib.sha256(scores.logits(index).tobytes() + denominator.tobytes()).digest()
        for index, denominator in enumerate(scores.denominator)
    ]


def _candidates(decoder: LoadedModel, insist: bool) -> Iterator[Padding]:
    """The paddings to try. Those that slow a pass several times are tried only for reproducible text."""
    if isinstance(decoder, PagedDecoder):
        yield from STEADY_PADDINGS * insist
        return
    # Stock CPU attention rounds a lone token differently. In fp16 that shows too seldom for a trial to see.
    hidden = decoder.provider.on_host and not decoder.kernel and decoder.cache_dtype == "float16"
    rules = [rule for rule in RULES if rule(1) > 1 or not hidden]
    yield from rules
    if insist:
        yield from (dataclasses.replace(rule, alone=True) for rule in rules)
        yield Padding(least=decoder.provider.fixed_width, fixed=True)


def _long_contexts_agree(model: Model) -> bool:
    """Read a long text in the widest passes. Read it again in narrower ones, and end it in the narrowest."""
    length = min(LONG_CONTEXT, model.context_length)
    tokens = np.random.default_rng(1).integers(model.vocab_size, size=length).tolist()
    end = max(0, length - LENGTH)

    def read(text: list[int], width: int) -> Prints:
        """The digests of the last pass. The first pass takes the remainder, so that the last is full."""
        prints: Prints = []
        for stop in reversed(range(len(text), 0, -width)):
            piece = text[max(0, stop - width) : stop]
            num_logits = min(len(piece), LENGTH, model.max_logits) * (stop == len(text))
            prints = digests(model.forward([Row(0, stop - len(piece), piece, num_logits, TEMPERATURE)]))
        return prints

    widest = read(tokens, model.max_width)
    read(tokens[:end], min(61, model.max_width))
    reference = [b""] * end + score_text(model, tokens, model.max_logits, end)
    return reference[-len(widest) :] == widest and _widths_agree(model, tokens, reference, end)


def _widths_agree(model: Model, tokens: Sequence[int], reference: Prints, start: int = 0) -> bool:
    for width, num_logits in PIECES:
        width, num_logits = min(width, model.max_logits), min(num_logits, model.max_logits)
        end = start + width
        if end > len(tokens):
            break
        scores = model.forward([Row(0, start, tokens[start:end], num_logits, TEMPERATURE)])
        if digests(scores) != reference[end - num_logits : end]:
            return False
        start = end
    return True


def _neighbours_agree(model: Model, tokens: Sequence[int], reference: Prints) -> bool:
    """Whether batching keeps the scores. Slot 0, which holds the text, shares passes with slot 1."""
    if model.max_rows == 1 or len(tokens) < 8:
        return True
    for cuts in (((1, 0, 3), (0, 5, 6)), ((0, 6, 8), (1, 3, 4))):
        rows = [Row(slot, start, tokens[start:end], end - start, TEMPERATURE) for slot, start, end in cuts]
        if digests(model.forward(rows)) != [p for _, start, end in cuts for p in reference[start:end]]:
            return False
    return True


def _key(decoder: LoadedModel, files: dict[str, File], settings: LoadSettings) -> str:
    provider = decoder.provider
    facts = {
        "probe": VERSION,
        "weights": sorted(file.sha256 for file in files.values()),
        "runtime": [ort().__version__, ort().get_build_info(), installed("onnxruntime-ep-webgpu")],
        "switches": {name: value for name, value in os.environ.items() if name.startswith(("ORT_", "MLAS_"))},
        "provider": [provider.name, provider.on_host, provider.max_width, decoder.captured_widths],
        "kernel": decoder.kernel,
        "graph": type(decoder).__name__,
        "insist": settings.insists_on_same_text(provider.on_host),
        "processor": machine.processor(),
        "gpu": [settings.device_id, repr(nvidia.driver())] if provider.device == "cuda" else None,
        "threads": settings.threads or machine.default_threads(),
        "shape": [decoder.max_rows, decoder.context_length],
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _recall(path: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError), path.open(encoding="utf-8") as file:
        text = file.read(100)
        return text[:-1] if text.endswith("\n") else None  # without its newline, the line was cut
    return None


def _remember(path: Path, result: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the probe then runs at every load
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(result + "\n", encoding="utf-8")
