"""Runs a model with no scheduler and no prefix cache: for probes, self-checks and tools."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from specdec.kv_cache.batch import SequenceInput
from specdec.kv_cache.block_table import BlockTable
from specdec.kv_cache.model_cache import Extras, ModelCache
from specdec.model import TARGET_BLOCKS, TARGET_LENGTHS, Model, Scores

AnyModel = TypeVar("AnyModel", bound=Model)


class Scorer(Generic[AnyModel]):
    """Every slot of the model holds one text, which starts empty. `clear` it before another user comes."""

    def __init__(self, model: AnyModel, target: "Scorer[AnyModel] | None" = None) -> None:
        """A head reads the hidden states that `target` holds in the slot of the same number."""
        self.model = model
        self._target = target
        self._cache = ModelCache(model, prefix_cache=False)

    def table(self, slot: int) -> BlockTable:
        tables = self._cache.tables
        if not 0 <= slot < self.model.slots:
            raise ValueError(f"the {self.model.name} has no slot {slot}")
        if slot not in tables:
            tables[slot] = BlockTable(self._cache.pool, slot, None)
        return tables[slot]

    def forward(self, inputs: Sequence[SequenceInput]) -> Scores:
        """One pass. A hybrid that cannot roll back as far as an input asks first reads its text again."""
        for item in inputs:
            table = self.table(item.slot)
            if item.start <= len(table.tokens):
                point = self._cache.resume_point(table, item.start)
                self.prefill(item.slot, table.tokens[point : item.start], point)
        extras: Extras = {}
        if self._target:
            tables = [self._target.table(item.slot) for item in inputs]
            extras = {TARGET_BLOCKS: [t.ids for t in tables], TARGET_LENGTHS: [len(t.tokens) for t in tables]}
        return self._cache.forward(inputs, extras).wait()

    def prefill(self, slot: int, tokens: Sequence[int], start: int = 0) -> None:
        """Read tokens that follow the slot's first `start`, in as few passes as will do, and score none."""
        step = self.model.max_batch_tokens
        for offset in range(0, len(tokens), step):
            self.forward([SequenceInput(slot, start + offset, tokens[offset : offset + step], 0)])

    def clear(self) -> None:
        """Empty every slot."""
        for table in list(self._cache.tables.values()):
            self._cache.close(table, 0)
