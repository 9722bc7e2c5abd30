"""Several records in one pass of a draft model, with no padding. A start that they share is read once."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from specdec_export.train.objective import PROMPT_WEIGHT
from specdec_export.train.store import Record, common_start


class Pack:
    """Records end to end, as one sequence. A mask keeps each from seeing the others."""

    def __init__(self, records: Sequence[Record], device: Any) -> None:
        common = common_start([record.tokens[: record.shared].tolist() for record in records])
        pieces = [(records[0], torch.arange(common))]
        pieces += [(record, torch.arange(common, len(record))) for record in records]
        self._positions = torch.cat([rows for _, rows in pieces]).to(device)
        self._tokens = torch.cat([record.tokens[rows] for record, rows in pieces]).to(device)
        self._mask = None
        if len(records) > 1:
            piece = torch.cat([torch.full_like(rows, i) for i, (_, rows) in enumerate(pieces)]).to(device)
            is_seen = ((piece[:, None] == piece) | (piece == 0)).tril()
            self._mask = torch.where(is_seen, 0.0, -torch.inf)[None, None]

        self._labelled = torch.cat([rows >= record.shared for record, rows in pieces]).to(device)
        self.label_ids = torch.cat([r.label_ids[r.shared :] for r in records]).to(device, torch.long)
        self.label_logits = torch.cat([r.label_logits[r.shared :] for r in records]).to(device)
        """These two have a row for each row of `logits`."""
        answering = [torch.arange(r.shared, len(r)) >= r.prompt_length - 1 for r in records]
        self.answering = torch.cat(answering).to(device)
        self.weights = torch.where(self.answering, 1.0, PROMPT_WEIGHT)

    def logits(self, model: Any) -> Any:
        """The model's logits at the positions that have a label."""
        head = model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, x: (x[0][:, self._labelled],), prepend=True):
            inputs = {"position_ids": self._positions[None], "attention_mask": self._mask}
            return model(self._tokens[None], **inputs, use_cache=False).logits[0]


def packs(records: Sequence[Record], tokens: int, device: Any) -> Iterator[Pack]:
    """Packs of up to `tokens` tokens, or of one record if that is longer."""
    part: list[Record] = []
    for record in records:
        if part and sum(map(len, part)) + len(record) > tokens:
            yield Pack(part, device)
            part = []
        part.append(record)
    if part:
        yield Pack(part, device)
