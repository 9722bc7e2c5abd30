"""Finds the fastest schedule of each node. A node is timed among its neighbours, since kernels overlap."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from specdec.backend.kernels.cuda import attention, tiles

from . import candidates
from .decoder import LAYER, Decoder, Pass

Schedule = tiles.Schedule | attention.Schedule
_TIMED_BYTES = 200 << 20
"""So many weights are read in one timing, if the model has them, so that the L2 cache holds few of them."""


class Sweep:
    def __init__(self, decoder: Decoder, step: Pass) -> None:
        self._decoder = decoder
        self._step = step
        sizes = decoder.sizes
        layer_bytes = decoder.weight_bytes / sizes.layers
        self._layers = min(sizes.layers, 8, max(2, round(_TIMED_BYTES / layer_bytes)))
        self.best: dict[str, Schedule] = {}
        self.times: dict[str, list[tuple[Any, float]]] = {}
        """For each trial, its schedules and the microseconds of a layer with each."""
        self.differing: list[Schedule] = []
        """The schedules that changed a bit of the result, or made it NaN, which would hide a change."""

    def linear_layers(self) -> None:
        decoder, tokens = self._decoder, self._step.tokens
        card = decoder.rig.launcher.card
        nodes = [node for node in LAYER if node != "attention"]
        for node in [*nodes, "head"] if tokens <= 64 else nodes:
            self._try(
                node, node, candidates.linear_schedules(tokens, decoder.bits, node in ("qkv", "up"), card)
            )

    def attention(self, past: int) -> None:
        self._step = self._step._replace(past=past)
        card, head_size = self._decoder.rig.launcher.card, self._decoder.sizes.head_size
        schedules = candidates.attention_schedules(self._step.tokens, head_size, card)
        self._try(f"attention after {past}", "attention", schedules)

    def _try(self, trial: str, node: str, schedules: Iterable[Schedule]) -> None:
        decoder, step = self._decoder, self._step
        result = decoder.value("head" if node == "head" else "down", min(step.tokens, 2))
        times, expected = [], None
        for schedule in schedules:
            chosen = self.best | {node: schedule}
            if node == "head":
                time = decoder.rig.microseconds(decoder.node(node, 0, step, chosen))
            else:
                time = decoder.rig.microseconds(decoder.layers(step, chosen, self._layers)) / self._layers
            times.append((schedule, round(time, 2)))
            found = decoder.rig.download(result)
            expected = expected or found.tobytes()
            if found.tobytes() != expected or not np.isfinite(found).all():
                self.differing.append(schedule)
        self.times[trial] = sorted(times, key=lambda timed: timed[1])
        if times:
            self.best[node] = self.times[trial][0][0]
