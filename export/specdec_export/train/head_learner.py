"""A head that learns from the target's hidden states."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from specdec_export.train import folder
from specdec_export.train.kinds import Kind
from specdec_export.train.muon import Muon
from specdec_export.train.network import Network, attention_heads
from specdec_export.train.store import Record
from specdec_export.train.target import Target

_LEARNING_RATE = 0.06
"""Divided by the root of the hidden size, so that a step changes a layer alike at any width."""


class HeadLearner:
    """Implements `loop.Learner`."""

    reuse = 3

    def __init__(
        self,
        kind: Kind,
        target: Target,
        draft_vocab: int,
        output: Path,
        describe: Callable[[Network], dict[str, Any]],
    ) -> None:
        """`describe` gives the head's config.json."""
        self._kind = kind
        self._target = target
        self._draft_vocab = draft_vocab
        self._output = output
        self.step_tokens = 8192 if target.device.type == "cuda" else 2048
        hidden = target.embedding.shape[1]
        self._head = kind.network(hidden, attention_heads(hidden)).to(target.device)
        self._config = describe(self._head)
        self._rate = _LEARNING_RATE / hidden**0.5
        self._optimizer = Muon(self._head.parameters(), target.dtype)
        self._mass = torch.zeros(len(target.output_weight))
        """How much probability the target has given each token."""

    def start(self, records: Sequence[Record]) -> None:
        self._kind.initialise(self._head, records, self._target.embedding, self._target.output_weight)

    def state(self) -> dict[str, Any]:
        return {"head": self._head.state_dict(), "momenta": self._optimizer.momenta, "mass": self._mass}

    def resume(self, state: dict[str, Any]) -> None:
        self._head.load_state_dict(state["head"])
        self._optimizer.momenta = [momentum.to(self._target.device) for momentum in state["momenta"]]
        self._mass = state["mass"]

    def count(self, record: Record) -> None:
        ids, logits = record.label_ids[record.shared :], record.label_logits[record.shared :]
        self._mass.index_add_(0, ids.flatten(), logits.softmax(-1).flatten())

    def backward(self, records: Sequence[Record]) -> float:
        with self._autocast():
            # The rarer half of the vocabulary is left to the distance from the target's features.
            loss = self._kind.loss(
                self._head, records, self._target.embedding, *self._vocabulary(self._draft_vocab // 2)
            )
        loss.backward()
        return float(loss.item())

    def update(self, rate: float) -> None:
        torch.nn.utils.clip_grad_norm_(self._head.parameters(), 1.0)
        self._optimizer.step(self._rate * rate)

    def acceptance(self, records: Sequence[Record]) -> list[float]:
        ids, rows = self._vocabulary(self._draft_vocab)
        with self._autocast():
            return self._kind.acceptance(self._head, records, self._target.embedding, ids, rows)

    def publish(self) -> None:
        ids, _ = self._vocabulary(self._draft_vocab)
        folder.write_head(self._output, self._head, self._config, self._target, ids)

    def _vocabulary(self, size: int) -> tuple[Any, Any]:
        """The likeliest token ids, in rising order, and their output rows."""
        ids = self._mass.argsort(descending=True, stable=True)[:size].sort().values.to(self._target.device)
        return ids, self._head.output_rows(self._target.output_weight[ids])

    def _autocast(self) -> Any:
        device = self._target.device.type
        return torch.autocast(device, torch.bfloat16, enabled=self._target.dtype == torch.bfloat16)
