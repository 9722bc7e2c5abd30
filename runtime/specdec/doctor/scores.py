"""Whether a model computes the right scores here: against transformers', and against its own."""

import itertools
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from specdec.backend import ModelRunner
from specdec.bundle import Bundle, ModelEntry, Precision, Variant
from specdec.doctor.finding import Finding
from specdec.errors import BundleError, ProviderError
from specdec.kv_cache import Scorer, SequenceInput
from specdec.model import not_a_number

KL_LIMITS: dict[Precision, float] = {
    "fp32": 1e-4,
    "fp16": 0.01,
    "bf16": 0.05,
    "int8": 0.05,
    "fp8": 0.1,
    "int4": 0.5,
}
"""Several times what rounding costs a healthy model. A broken kernel gives a KL of 1 or more."""
NARROW = 4
LONG_TEXT = 1100
"""Past the lengths at which attention kernels start to work in blocks."""
_MAX_REFERENCE_BYTES = 16 << 20

Logits = NDArray[np.floating]


@dataclass(frozen=True)
class Reference:
    tokens: list[int]
    top_ids: NDArray[np.integer]
    top_logprobs: Logits


def read_reference(bundle: Bundle, entry: ModelEntry) -> Reference | None:
    if entry.reference is None:
        return None
    path = bundle.path(entry.reference)
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_REFERENCE_BYTES:
                raise ValueError("it is too large")
        with np.load(path, allow_pickle=False) as arrays:
            tokens, ids, logprobs = (arrays[name] for name in ("token_ids", "top_ids", "top_logprobs"))
        kinds = (tokens.dtype.kind, ids.dtype.kind, logprobs.dtype.kind, ids.ndim)
        if kinds != ("i", "i", "f", 2) or ids.shape != logprobs.shape or tokens.shape != ids.shape[:1]:
            raise ValueError("its arrays do not fit together")
        if min(tokens.min(), ids.min()) < 0 or max(tokens.max(), ids.max()) >= entry.vocab_size:
            raise ValueError("a token lies outside the vocabulary")
    except Exception as error:  # zipfile, zlib and NumPy each have errors of their own
        raise BundleError(f"{entry.reference!r} is damaged: {error}. Export the bundle again.") from error
    return Reference(tokens.tolist(), ids, logprobs)


def check_reference(
    scorer: Scorer[ModelRunner], variant: Variant, reference: Reference | None, check: str
) -> Finding:
    if reference is None:
        return Finding(check, "note", "the bundle has no reference scores for this model")
    tokens = reference.tokens[: scorer.model.context_length]
    ids, expected = reference.top_ids[: len(tokens)], reference.top_logprobs[: len(tokens)].astype(np.float64)
    logits = _score(scorer, tokens, 0, [16])
    found = np.take_along_axis(_log_softmax(logits), ids, axis=1)
    kl = _mean_kl(_with_rest(expected), _with_rest(found))
    agreement = float(np.mean(logits.argmax(axis=1) == ids[:, 0]))
    # A model that was lossy at export was warned about then. Here the question is the machine.
    limit = max(KL_LIMITS[variant.precision], 3 * (variant.check.kl or 0))
    if scorer.model.cache_dtype == "int8":  # which rounds more than float weights do
        limit = max(limit, KL_LIMITS["int8"])
    summary = f"KL {kl:.2g} from transformers (limit {limit:.2g}), same top token at {agreement:.0%}"
    data = {"kl": kl, "limit": limit, "top_agreement": agreement, "positions": len(tokens)}
    return Finding(check, "ok" if kl <= limit else "failure", summary, data)


def check_idle_slots(
    scorer: Scorer[ModelRunner], variant: Variant, text: Sequence[int], check: str
) -> Finding:
    """A pass of one slot must leave another's cache as it was."""
    model = scorer.model
    lengths = [2]
    if not model.provider.on_host:
        # A device's pass may span idle slots. Their lengths are given in whole blocks, so a stray write at
        # the last position shows only in a text that fills its block.
        lengths.append(min(model.storage.block_size, model.context_length - 1))
    kl = max(_disturbance(scorer, np.resize(text, length + 2).tolist()) for length in lengths)
    if kl > KL_LIMITS[variant.precision]:
        return Finding(check, "failure", f"a pass changes another sequence's cache (KL {kl:.2g})", {"kl": kl})
    return Finding(check, "ok", "a pass leaves the other sequences alone", {"kl": kl})


def _disturbance(scorer: Scorer[ModelRunner], tokens: list[int]) -> float:
    """The KL by which slot 0's scores move if slot 1 reads the last token just before slot 0's last step."""
    *past, last, other = tokens
    logprobs = []
    for disturbs in (False, True):
        scorer.clear()
        _prefill(scorer, past, [1])
        if disturbs:
            scorer.forward([SequenceInput(1, 0, [other], 0)])
        logprobs.append(_log_softmax(_logits(scorer, [SequenceInput(0, len(past), [last], 1)])))
    return _mean_kl(*logprobs)


def check_passes(
    scorer: Scorer[ModelRunner], variant: Variant, text: Sequence[int], role: str
) -> Iterator[Finding]:
    """The same tokens, cut into passes in different ways, must give the same scores."""
    tokens = np.resize(text, min(LONG_TEXT, scorer.model.context_length)).tolist()
    head, tail = tokens[:48], max(len(tokens) - 24, 0)
    narrow = _score(scorer, head, 0, [NARROW])
    comparisons = {"widths": [(narrow, _score(scorer, head, 0, [scorer.model.max_logits]))]}
    if scorer.model.max_batch_sequences > 1 and len(head) >= 16:
        comparisons["batch"] = _in_company(scorer, head, narrow)
    _prefill(scorer, tokens[:tail], [scorer.model.max_batch_tokens])
    whole = _score(scorer, tokens, tail, [scorer.model.max_logits])
    if scorer.model.max_batch_sequences > 1 and tail >= 16:
        # Slot 0 is rolled back, too.
        inputs = [SequenceInput(1, 0, head[:3], 0), SequenceInput(0, tail, tokens[tail : tail + 5], 5)]
        comparisons["batch"].append((whole[:5], _logits(scorer, inputs)))
    _prefill(scorer, tokens[:tail], [33, 129, 50])
    comparisons["widths"].append((whole, _score(scorer, tokens, tail, [1, 2, 3, 5, 1, 8])))

    for name, pairs in comparisons.items():
        kl = max(_mean_kl(_log_softmax(a), _log_softmax(b)) for a, b in pairs)
        difference = max(float(np.abs(a - b).max()) for a, b in pairs)
        data = {"kl": kl, "max_difference": difference, "padding": str(scorer.model.padding)}
        check, summary = f"{role} {name}", f"logits differ by up to {difference:.2g}"
        if kl > KL_LIMITS[variant.precision]:
            advice = f"(KL {kl:.2g}): the {scorer.model.provider.name} provider computes this graph wrongly"
            yield Finding(check, "failure", f"{summary} {advice}", data)
        elif difference == 0:
            yield Finding(check, "ok", f"the same logits to the bit, with {scorer.model.padding}", data)
        elif role == "draft":
            yield Finding(check, "ok", f"{summary}, which cannot change the text", data)
        else:
            yield Finding(check, "warning", f"{summary}, so speculation can change a near tie", data)


def _in_company(scorer: Scorer[ModelRunner], tokens: list[int], alone: Logits) -> list[tuple[Logits, Logits]]:
    """Slot 0 holds the text and is rolled back. Slot 1 reads it from the start, in the same passes."""
    pairs = []
    for cuts in (((0, 6, 8), (1, 0, 7)), ((1, 7, 8), (0, 8, 13))):
        inputs = [SequenceInput(slot, start, tokens[start:end], end - start) for slot, start, end in cuts]
        pairs.append((np.concatenate([alone[start:end] for _, start, end in cuts]), _logits(scorer, inputs)))
    return pairs


def _prefill(scorer: Scorer[ModelRunner], tokens: list[int], widths: list[int]) -> None:
    start, turns = 0, itertools.cycle(widths)
    while piece := tokens[start : start + min(next(turns), scorer.model.max_batch_tokens)]:
        scorer.forward([SequenceInput(0, start, piece, 0)])
        start += len(piece)


def _score(scorer: Scorer[ModelRunner], tokens: list[int], start: int, widths: list[int]) -> Logits:
    """The logits of `tokens[start:]` in slot 0, in passes of the given widths in turn."""
    parts: list[Logits] = []
    while start < len(tokens):
        piece = tokens[start : start + min(widths[len(parts) % len(widths)], scorer.model.max_logits)]
        parts.append(_logits(scorer, [SequenceInput(0, start, piece, len(piece))]))
        start += len(piece)
    return np.concatenate(parts)


def _logits(scorer: Scorer[ModelRunner], inputs: list[SequenceInput]) -> Logits:
    scores = scorer.forward(inputs)
    logits = np.array([scores.logits(index) for index in range(len(scores.denominator))])
    if not np.isfinite(logits).all():
        raise not_a_number(scorer.model)
    # Greedy decoding reads only the candidates that the graph picked, so those must be right too.
    best = np.sort(logits, axis=1)[:, ::-1][:, : scores.top_ids.shape[1]]
    picked = np.take_along_axis(logits, scores.top_ids.clip(0, scorer.model.vocab_size - 1), axis=1)
    denominator = np.exp(logits - best[:, :1], dtype=np.float64).sum(axis=1)
    if not (
        (best == picked).all()
        and (best == scores.top_logits).all()
        and np.allclose(scores.denominator, denominator, 1e-2)
    ):
        raise ProviderError(f"The top candidates of the {scorer.model.name} are not those of its logits.")
    return logits


def _log_softmax(logits: Logits) -> Logits:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    result: Logits = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result


def _with_rest(logprobs: Logits) -> Logits:
    """Add one column for all the tokens that are not listed."""
    rest = np.maximum(1 - np.exp(logprobs).sum(axis=1, keepdims=True), 1e-6)
    return np.concatenate([logprobs, np.log(rest)], axis=1)


def _mean_kl(p: Logits, q: Logits) -> float:
    return abs(float(np.nan_to_num((np.exp(p) * (p - q)).sum(axis=1).mean(), nan=1e9)))
