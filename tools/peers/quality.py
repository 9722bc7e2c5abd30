"""How far quantised models stray from transformers in fp32, all on the same text."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from specdec.backend import LoadSettings, choose_provider, load_decoder
from specdec.bench.prompts import Question
from specdec.bundle import Bundle
from specdec.kv_cache import Scorer, SequenceInput
from specdec.model import Floats
from specdec.tokenizer import Tokenizer

from .race import precision_of, user_turn
from .workshop import Workshop


def compare(
    shop: Workshop,
    bundles: Sequence[Path],
    precisions: Sequence[str],
    questions: Sequence[Question],
    length: int,
) -> Iterator[list[str]]:
    """For each model: its name, the positions scored, mean KL, and how often the top token is the same."""
    tokenizer = Tokenizer.load(shop.target)
    # Every prompt opens with the template's own words, which would be counted again and again.
    one, other = user_turn(tokenizer, "a"), user_turn(tokenizer, "z")
    opening = next(i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    texts = [user_turn(tokenizer, question.text)[: opening + length] for question in questions]
    scored = np.concatenate([np.arange(len(ids)) >= opening for ids in texts])
    reference = _dumped(shop, "transformers", shop.target, texts)[scored]

    def line(name: str, logits: Floats) -> list[str]:
        kl, agreement = divergence(reference, logits[scored])
        return [name, str(len(reference)), f"{kl:.4f}", f"{agreement:.1%}"]

    for precision in precisions:
        model = shop.need(shop.genai_model("target", precision))
        yield line(f"onnxruntime-genai {precision}", _dumped(shop, "genai", model, texts))
    for bundle in bundles:
        yield line(f"specdec {precision_of(bundle)} ({bundle.name})", _ours(bundle, texts))


def divergence(reference: Floats, logits: Floats) -> tuple[float, float]:
    """Mean KL(reference || logits) over the rows, and the share of rows with the same top token."""
    pairs = zip(map(_log_softmax, reference), map(_log_softmax, logits), strict=True)
    kl = np.mean([np.exp(p) @ (p - q) for p, q in pairs])
    return float(kl), float(np.mean(reference.argmax(1) == logits.argmax(1)))


def _log_softmax(row: Floats) -> Floats:
    shifted = row.astype(np.float64) - row.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _dumped(shop: Workshop, kind: str, model: Path, texts: list[list[int]]) -> Floats:
    """A peer's logits, kept in the work folder for the next comparison on this text."""
    digest = hashlib.sha256(json.dumps([str(model), texts]).encode()).hexdigest()[:16]
    logits: Floats = np.load(shop.dump_logits(kind, model, texts, f"logits-{kind}-{digest}.npy"))
    return logits


def _ours(folder: Path, texts: list[list[int]]) -> Floats:
    bundle = Bundle.open(folder)
    settings = LoadSettings(reproducible=False, slots=1, context_length=max(map(len, texts)))
    rows = []
    with closing(
        load_decoder(bundle, bundle.manifest.target, choose_provider("cpu", ["cpu"]), settings, "target")
    ) as model:
        scorer = Scorer(model)
        width = model.max_logits
        for ids in texts:
            for start in range(0, len(ids), width):
                tokens = ids[start : start + width]
                scores = scorer.forward([SequenceInput(0, start, tokens, len(tokens))])
                rows += [np.array(scores.logits(i)) for i in range(len(tokens))]
    return np.stack(rows)
