"""What a head is trained towards, and how often its draft tokens are accepted."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

from specdec_export.train.dspark import BLOCK, DSpark
from specdec_export.train.head import Head
from specdec_export.train.network import Network
from specdec_export.train.store import Record

STEPS = 3
"""How many consecutive draft tokens are trained and measured."""
_STEP_WEIGHTS = (1.0, 0.25, 0.12)
_LABEL_TEMPERATURE = 0.7
"""Sharper labels favour the target's likeliest token, which is the one that a draft token has to match."""
PROMPT_WEIGHT = 0.5
_FEATURE_WEIGHT = 3.0
_POSITION_JUMP = 2048
_TOKENS_FOR_A_BLOCK = 5
_BLOCK_DECAY = 3.0
"""Over so many draft tokens of a block, the weight falls by a factor of e."""


def loss(head: Head, records: Sequence[Record], embedding: Any, vocabulary: Any, rows: Any) -> Any:
    """Cross-entropy with the target's soft labels, plus the distance from the input of its LM head.

    `rows` are the output rows of the token ids in `vocabulary`. The distance teaches all other tokens too.
    Only a sixth of the texts go past the first step, which matters most.
    """
    batch = _Batch(records, embedding.device)
    weighted_loss = _loss_function(head, batch, embedding, vocabulary, rows)
    total = 0
    deep = sum(batch.lengths[: -(-len(records) // 6)])
    for step, output in enumerate(batch.outputs(head, embedding, batch.jumping_positions(), deep)):
        starts = ((batch.left > step + 1) & batch.unshared)[: len(output)].nonzero()[:, 0]
        total += _STEP_WEIGHTS[step] * weighted_loss(output[starts], starts + step + 1, 1.0)
    return total


def block_loss(head: DSpark, records: Sequence[Record], embedding: Any, vocabulary: Any, rows: Any) -> Any:
    """The same over blocks that start at random. Later draft tokens, seldom reached, weigh less."""
    batch = _Batch(records, embedding.device)
    anchors = []
    for record, first in zip(records, batch.firsts, strict=True):
        starts = torch.arange(max(record.shared, 1), len(record), device=embedding.device)
        anchors.append(first + starts[torch.randperm(len(starts))[: -(-len(starts) // _TOKENS_FOR_A_BLOCK)]])
    outputs, at, inside = batch.blocks(head, embedding, batch.jumping_positions(), anchors)
    weights = torch.exp(-inside.nonzero()[:, 1] / _BLOCK_DECAY)
    return _loss_function(head, batch, embedding, vocabulary, rows)(outputs[inside], at[inside], weights)


def _loss_function(
    head: Network, batch: "_Batch", embedding: Any, vocabulary: Any, rows: Any
) -> Callable[[Any, Any, Any], Any]:
    """A function of outputs, the rows of the batch whose predictions they imitate, and their weights."""
    column = torch.full((max(len(embedding), int(vocabulary.max()) + 1),), -1, device=embedding.device)
    column[vocabulary] = torch.arange(len(vocabulary), device=embedding.device)
    columns = column[batch.label_ids]
    labels = (batch.label_logits / _LABEL_TEMPERATURE).softmax(-1) * (columns >= 0)
    features = batch.features @ head.feature_map

    def weighted_loss(output: Any, at: Any, weights: Any) -> Any:
        log_q = (output @ rows.T).log_softmax(-1).gather(1, columns[at].clamp(min=0))
        distance = functional.mse_loss(output.float(), features[at].float(), reduction="none").mean(1)
        each = _FEATURE_WEIGHT * distance - (labels[at] * log_q).sum(1)
        weights = weights * torch.where(batch.answering[at], 1.0, PROMPT_WEIGHT)
        return (each * weights).sum() / weights.sum().clamp(min=1)

    return weighted_loss


@torch.no_grad()
def acceptance(
    head: Head, records: Sequence[Record], embedding: Any, vocabulary: Any, rows: Any
) -> list[float]:
    """For each step, the share of greedy draft tokens accepted, given that all before them were.

    It is measured on greedy answers.
    """
    held, tried = [0] * STEPS, [0] * STEPS
    for first in range(0, len(records), 8):
        batch = _Batch(records[first : first + 8], embedding.device)
        starts = batch.answering.nonzero()[:, 0]
        for step, output in enumerate(batch.outputs(head, embedding, batch.positions, len(batch.tokens))):
            starts = starts[batch.left[starts] > step + 1]
            drafted = vocabulary[(output[starts] @ rows.T).argmax(1)]
            tried[step] += len(starts)
            starts = starts[drafted == batch.label_ids[starts + step + 1, 0]]
            held[step] += len(starts)
    return [good / max(count, 1) for good, count in zip(held, tried, strict=True)]


@torch.no_grad()
def block_acceptance(
    head: DSpark, records: Sequence[Record], embedding: Any, vocabulary: Any, rows: Any
) -> list[float]:
    """The same for each draft token of a block. The blocks do not overlap, which saves most of the time."""
    held, tried = torch.zeros(2, BLOCK, device=embedding.device)
    for index in range(0, len(records), 8):
        part = records[index : index + 8]
        batch = _Batch(part, embedding.device)
        anchors = [
            first + torch.arange(len(record), device=embedding.device)[record.prompt_length :: BLOCK]
            for record, first in zip(part, batch.firsts, strict=True)
        ]
        outputs, at, inside = batch.blocks(head, embedding, batch.positions, anchors)
        is_right = vocabulary[(outputs @ rows.T).argmax(-1)] == batch.label_ids[at, 0]
        accepted = (is_right & inside).cumprod(1)
        held += accepted.sum(0)
        tried += (functional.pad(accepted[:, :-1], (1, 0), value=1) * inside).sum(0)
    return list((held / tried.clamp(min=1)).tolist())


class _Batch:
    """Records end to end, on the device."""

    def __init__(self, records: Sequence[Record], device: Any) -> None:
        self.lengths = [len(record) for record in records]
        self.firsts = [sum(self.lengths[:index]) for index in range(len(records))]
        self.positions = torch.cat([torch.arange(length) for length in self.lengths]).to(device)
        self.tokens, self.taps, self.features, self.label_ids, self.label_logits = (
            torch.cat([getattr(record, name) for record in records]).to(device)
            for name in ("tokens", "taps", "features", "label_ids", "label_logits")
        )
        if not torch.is_autocast_enabled(device.type):
            self.taps, self.features = self.taps.float(), self.features.float()
        self.left = torch.cat([torch.arange(length, 0, -1) for length in self.lengths]).to(device)
        """How many rows of its text remain, this one included."""
        self.unshared = torch.cat([torch.arange(len(r)) >= r.shared for r in records]).to(device)
        self.answering = torch.cat([torch.arange(len(r)) >= r.prompt_length - 1 for r in records]).to(device)

    def jumping_positions(self) -> Any:
        """Half of the texts skip ahead somewhere, so that short texts teach the distances of long ones."""
        jumps = [
            (torch.arange(n) > torch.randint(2 * n, ())) * torch.randint(_POSITION_JUMP, ())
            for n in self.lengths
        ]
        return self.positions + torch.cat(jumps).to(self.positions.device)

    def blocks(
        self, head: DSpark, embedding: Any, positions: Any, anchors: list[Any]
    ) -> tuple[Any, Any, Any]:
        """For each draft token: the output, the row that it imitates, and whether its text has that row."""
        starts, depths = torch.cat(anchors)[:, None], torch.arange(BLOCK, device=positions.device)
        outputs = head(self.taps, embedding, self.tokens, positions, self.lengths, anchors)
        return outputs, (starts + depths).clamp(max=len(self.tokens) - 1), depths < self.left[starts]

    def outputs(self, head: Head, embedding: Any, positions: Any, deep: int) -> Iterator[Any]:
        """The head's output at each step. Past the first, only for the first `deep` rows."""
        shifted = [self.tokens.roll(-1 - step)[: deep if step else None] for step in range(STEPS)]
        yield from head(self.taps, [embedding[tokens] for tokens in shifted], positions, self.lengths)
