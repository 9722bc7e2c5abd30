"""Finds the cheapest padding under which a model's scores do not depend on how tokens are cut into passes.

ONNX Runtime's kernels round one token differently from several, and quantised activations blow that up until
greedy text changes. Which widths agree depends on the kernel and the processor, so we try.
"""

import contextlib
import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from specdec.backend.fingerprint import fingerprint
from specdec.backend.padding import Padding
from specdec.backend.runner import ModelRunner
from specdec.backend.settings import LoadSettings
from specdec.bundle import File
from specdec.kv_cache import Scorer, SequenceInput
from specdec.model import Scores

VERSION = 4
"""Raise it with any change to the trials, so that remembered results are not used."""

PIECES = ((2, 2), (1, 1), (3, 3), (5, 1), (12, 11), (1, 1))
"""(width, wanted) of passes that follow one another, so that each token also meets another offset."""
LENGTH = sum(width for width, _ in PIECES)
TEMPERATURE = 0.7
LONG_CONTEXT = 4100
"""A GPU picks other attention kernels for a long context, so there the trials are also made after this."""

Prints = list[bytes]
"""For each position, a digest of every bit of its scores."""


def settle_padding(model: ModelRunner, files: dict[str, File], settings: LoadSettings) -> None:
    """Give the model its padding, from an earlier probe of these weights on this machine if it can."""
    if model.width_invariant:
        model.reproducible = True
        return
    force = settings.forces_same_text(model.provider.on_host)
    choices = [*model.layout.paddings_to_try(force), None]
    if choices == [None]:
        return
    path = settings.cache_folder / "widths" / f"{VERSION}-{fingerprint(model, files, settings)}"
    remembered = _recall(path)
    found = [choice for choice in choices if str(choice) == remembered]
    padding = found[0] if found else find_padding(model, force)
    if not found:
        _remember(path, str(padding))
    model.set_padding(padding or Padding())
    model.reproducible = padding is not None


def find_padding(model: ModelRunner, force: bool = True) -> Padding | None:
    """The first candidate under which everything agrees. It leaves the slots empty."""
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=LENGTH).tolist()
    tokens = tokens[: model.context_length]
    references: dict[tuple[int, ...], Prints] = {}
    verdicts: dict[Padding, bool] = {}
    scorer = Scorer(model)
    try:
        for padding in model.layout.paddings_to_try(force):
            model.set_padding(padding)
            shape = (
                model.max_logits,
                model.padded(len(tokens)),
                *padding.ladder,
            )  # most rules run the reference alike
            if shape not in references:
                references[shape] = score_text(scorer, tokens, model.max_logits)
            rule = dataclasses.replace(padding, alone=False)
            if rule not in verdicts:
                verdicts[rule] = _widths_agree(scorer, tokens, references[shape])
            agrees = verdicts[rule] and _neighbours_agree(scorer, tokens, references[shape])
            if agrees and (model.provider.device != "cuda" or _long_contexts_agree(scorer)):
                return padding
        return None
    finally:
        scorer.clear()


def score_text(scorer: Scorer[ModelRunner], tokens: Sequence[int], width: int, start: int = 0) -> Prints:
    """Run `tokens[start:]` through slot 0, `width` at a time."""
    prints: Prints = []
    for offset in range(start, len(tokens), width):
        piece = tokens[offset : offset + width]
        prints += digests(scorer.forward([SequenceInput(0, offset, piece, len(piece), TEMPERATURE)]))
    return prints


def digests(scores: Scores) -> Prints:
    return [
        hashlib.sha256(scores.logits(index).tobytes() + denominator.tobytes()).digest()
        for index, denominator in enumerate(scores.denominator)
    ]


def _long_contexts_agree(scorer: Scorer[ModelRunner]) -> bool:
    """Read a long text in the widest passes. Read it again in narrower ones, and end it in the narrowest."""
    length = min(LONG_CONTEXT, scorer.model.context_length)
    tokens = np.random.default_rng(1).integers(scorer.model.vocab_size, size=length).tolist()
    end = max(0, length - LENGTH)

    def read(text: list[int], width: int) -> Prints:
        """The digests of the last pass. The first pass takes the remainder, so that the last is full."""
        prints: Prints = []
        for stop in reversed(range(len(text), 0, -width)):
            piece = text[max(0, stop - width) : stop]
            num_logits = min(len(piece), LENGTH, scorer.model.max_logits) * (stop == len(text))
            prints = digests(
                scorer.forward([SequenceInput(0, stop - len(piece), piece, num_logits, TEMPERATURE)])
            )
        return prints

    widest = read(tokens, scorer.model.max_batch_tokens)
    read(tokens[:end], min(61, scorer.model.max_batch_tokens))
    reference = [b""] * end + score_text(scorer, tokens, scorer.model.max_logits, end)
    return reference[-len(widest) :] == widest and _widths_agree(scorer, tokens, reference, end)


def _widths_agree(
    scorer: Scorer[ModelRunner], tokens: Sequence[int], reference: Prints, start: int = 0
) -> bool:
    for width, num_logits in PIECES:
        width, num_logits = min(width, scorer.model.max_logits), min(num_logits, scorer.model.max_logits)
        end = start + width
        if end > len(tokens):
            break
        scores = scorer.forward([SequenceInput(0, start, tokens[start:end], num_logits, TEMPERATURE)])
        if digests(scores) != reference[end - num_logits : end]:
            return False
        start = end
    return True


def _neighbours_agree(scorer: Scorer[ModelRunner], tokens: Sequence[int], reference: Prints) -> bool:
    """Whether batching keeps the scores. Slot 0, which holds the text, shares passes with slot 1."""
    if scorer.model.max_batch_sequences == 1 or len(tokens) < 8:
        return True
    for cuts in (((1, 0, 3), (0, 5, 6)), ((0, 6, 8), (1, 3, 4))):
        inputs = [
            SequenceInput(slot, start, tokens[start:end], end - start, TEMPERATURE)
            for slot, start, end in cuts
        ]
        if digests(scorer.forward(inputs)) != [p for _, start, end in cuts for p in reference[start:end]]:
            return False
    return True


def _recall(path: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError), path.open(encoding="utf-8") as file:
        text = file.read(100)
        return text[:-1] if text.endswith("\n") else None  # without its newline, the line was cut
    return None


def _remember(path: Path, result: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the probe then runs at every load
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(result + "\n", encoding="utf-8")
