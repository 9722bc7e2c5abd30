"""Makes each draft token of a block depend on the one before it.

One pass scores all positions of a block independently. DSpark's Markov head and DFlash 2's selector then add
a low-rank score for each pair of a token and its predecessor. That runs on the host, since the predecessor is
whichever token the request drew.
"""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec.bundle import TransitionsEntry
from specdec.errors import BundleError
from specdec.model import TOP_CANDIDATES, BlockScores, Floats, Ids, Scores

MOST_CANDIDATES = 1024
"""How many of a position's tokens are rescored. All of them would read a whole table for each draft token."""


class Tables(NamedTuple):
    """The arrays of a `TransitionsEntry`'s file."""

    predecessors: Floats
    """[the target's vocabulary, rank]"""
    successors: Floats
    """[the head's vocabulary, rank]"""
    gates: Floats
    """[inputs, `TransitionsEntry.width`]: the rows of a gate's weight that do not meet the hidden state."""
    token_ids: Ids
    """The target's token for each of the head's logits."""


class Transitions:
    def __init__(self, entry: TransitionsEntry, tables: Tables) -> None:
        self._kind = entry.kind
        self._rank = entry.rank
        self._candidates = entry.candidates or MOST_CANDIDATES
        self._predecessors = tables.predecessors
        self._successors = tables.successors.astype(np.float32, copy=False)
        self._gates = tables.gates.astype(np.float32, copy=False)
        self._token_ids = tables.token_ids
        self._columns = np.zeros(len(tables.predecessors), np.intp)  # the inverse of `_token_ids`
        self._columns[tables.token_ids] = np.arange(len(tables.token_ids))

    @classmethod
    def load(cls, path: Path, entry: TransitionsEntry, target_vocab: int, head_vocab: int) -> "Transitions":
        gate_inputs = {"gated": entry.rank, "rnn": 2 * entry.rank}.get(entry.kind, 0)
        shapes = [
            (target_vocab, entry.rank),
            (head_vocab, entry.rank),
            (gate_inputs, entry.width),
            (head_vocab,),
        ]
        try:
            with np.load(path, allow_pickle=False) as file:
                tables = Tables(*(file[name] for name in Tables._fields))
            if [table.shape for table in tables] != shapes:
                raise ValueError("its shapes are not the manifest's")
            return cls(entry, tables)
        except (OSError, EOFError, ValueError, LookupError, zipfile.BadZipFile) as error:
            raise BundleError(f"Cannot read {entry.file!r}: {error}. Export the bundle again.") from error

    def block(self, scores: Scores, indices: range, inputs: Floats, temperature: float) -> BlockScores:
        """The block at these indices of a pass. `inputs` has the graph's `transition_inputs` for them.

        What is needed of the scores is copied, so the result outlasts the head's next pass.
        """
        # From a GPU, a whole row of logits would cost more time than the pass.
        from_top = scores.on_device or self._candidates <= TOP_CANDIDATES
        top = (slice(indices.start, indices.stop), slice(self._candidates))
        top_columns = self._columns[scores.top_ids[top]]
        logits = np.array(scores.top_logits[top] if from_top else [scores.logits(index) for index in indices])

        def after(path: Sequence[int]) -> Scores:
            index = len(path) - 1
            columns = top_columns[index] if from_top else self._likeliest(logits[index])
            own = logits[index] if from_top else logits[index, columns]
            return self._scores(
                columns, own + self._successors[columns] @ self._latent(path, inputs), temperature
            )

        return after

    def first_token(self, logits: Floats, anchor: int, inputs: Floats) -> int:
        """The greedy token at a block's first position, from its logits and its `transition_inputs`."""
        columns = self._likeliest(logits)
        rescored = logits[columns] + self._successors[columns] @ self._latent([anchor], inputs[None])
        return int(self._token_ids[columns[rescored.argmax()]])

    def _likeliest(self, logits: Floats) -> NDArray[np.intp]:
        first = max(0, len(logits) - self._candidates)
        return np.argpartition(logits, first)[first:]

    def _latent(self, path: Sequence[int], inputs: Floats) -> Floats:
        """The vector whose product with a token's row of the successors is added to its logit."""
        embedded = self._predecessors[list(path)].astype(np.float32)
        latent: Floats = embedded[-1]
        if self._kind == "selector":
            latent = latent * inputs[len(path) - 1]
        elif self._kind == "gated":
            latent = latent * _sigmoid(inputs[len(path) - 1] + latent @ self._gates)
        elif self._kind == "rnn":
            state = np.zeros(self._rank, np.float32)
            for token, projected in zip(embedded, inputs, strict=False):
                gate, candidate, output = np.split(projected + np.append(state, token) @ self._gates, 3)
                kept = _sigmoid(gate)
                state = kept * state + (1 - kept) * np.tanh(candidate)
                latent = np.tanh(output)
        return latent

    def _scores(self, columns: NDArray[np.intp], logits: Floats, temperature: float) -> Scores:
        def whole_row(_: int) -> Floats:
            row = np.full(len(self._token_ids), -np.inf, np.float32)
            row[columns] = logits
            return row

        order = np.argsort(-logits)[None, :TOP_CANDIDATES]
        with np.errstate(invalid="ignore", over="ignore"):  # the caller looks for NaN in the denominator
            denominator = np.exp((logits.astype(np.float64) - logits.max()) / temperature).sum(keepdims=True)
        return Scores(self._token_ids[columns[order]], logits[order], denominator, whole_row)


def _sigmoid(x: Floats) -> Floats:
    """By way of tanh, which cannot overflow."""
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))
