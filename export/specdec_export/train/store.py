"""The target's answers with their labels and hidden states, in files of a bounded total size."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

_COLUMNS = ("tokens", "taps", "features", "label_ids", "label_logits")


@dataclass(frozen=True)
class Record:
    """A prompt and its answer. Row t of each tensor is what the target computed on reading token t."""

    tokens: Any
    taps: Any
    """[tokens, 3 * hidden]"""
    features: Any
    """[tokens, hidden]: the input of the LM head."""
    label_ids: Any
    label_logits: Any
    """[tokens, labels]: the likeliest next tokens, in falling order."""
    shared: int
    """The length of the start that teaches nothing: the whole batch had it in common, or it has no labels."""
    prompt_length: int

    def __len__(self) -> int:
        return len(self.tokens)


def common_start(texts: Sequence[Sequence[int]]) -> int:
    """How many first tokens are the same in all texts."""
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))))


def write_records(path: Path, records: Sequence[Record]) -> None:
    """The file appears whole or not at all."""
    tensors = {name: torch.cat([getattr(record, name) for record in records]) for name in _COLUMNS}
    stops = np.cumsum([len(record) for record in records]).tolist()
    tensors["index"] = torch.tensor(
        [(stop - len(r), stop, r.shared, r.prompt_length) for stop, r in zip(stops, records, strict=True)]
    )
    save_file(tensors, path.with_suffix(".partial"))
    os.replace(path.with_suffix(".partial"), path)


def read_records(path: Path) -> list[Record]:
    """The tensors are views of the mapped file, so they take no memory that the system cannot take back."""
    with safe_open(path, "pt") as file:
        columns = {name: file.get_tensor(name) for name in _COLUMNS}
        return [
            Record(
                **{name: x[start:stop] for name, x in columns.items()}, shared=shared, prompt_length=prompt
            )
            for start, stop, shared, prompt in file.get_tensor("index").tolist()
        ]


class Store:
    """The training records, one file for each batch of answers. Past the limit, the oldest files go."""

    def __init__(self, folder: Path, limit_bytes: int, uses: dict[str, list[int]]) -> None:
        self._folder, self._limit_bytes = folder, limit_bytes
        self.files = {path.name: read_records(path) for path in sorted(folder.glob("answers-*.safetensors"))}
        self.uses = {name: uses.get(name, [0] * len(records)) for name, records in self.files.items()}
        """How often each record of each file has been drawn."""

    @property
    def batches_made(self) -> int:
        return 1 + int(Path(max(self.files)).stem.removeprefix("answers-")) if self.files else 0

    @property
    def is_full(self) -> bool:
        return self.batches_made > len(self.files)

    @property
    def records(self) -> list[Record]:
        return [record for records in self.files.values() for record in records]

    def add(self, records: Sequence[Record]) -> None:
        path = self._folder / f"answers-{self.batches_made:07}.safetensors"
        write_records(path, records)
        self.files[path.name], self.uses[path.name] = read_records(path), [0] * len(records)
        sizes = {name: (self._folder / name).stat().st_size for name in self.files}
        while len(sizes) > 1 and sum(sizes.values()) > self._limit_bytes:
            oldest = min(sizes)
            del sizes[oldest], self.files[oldest], self.uses[oldest]
            (self._folder / oldest).unlink()

    def draw(self, tokens: int, random: np.random.Generator) -> list[Record]:
        """Records of about `tokens` tokens. Each use halves a record's chance, so new ones catch up."""
        places = [(name, row) for name, uses in self.uses.items() for row in range(len(uses))]
        uses = np.concatenate(list(self.uses.values()))
        drawn = []
        for place in np.argsort(uses * np.log(2) - random.gumbel(size=len(uses))):
            name, row = places[place]
            self.uses[name][row] += 1
            drawn.append(self.files[name][row])
            if (tokens := tokens - len(drawn[-1])) <= 0:
                break
        return drawn
