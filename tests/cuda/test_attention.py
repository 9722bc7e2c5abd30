"""The operator Attention."""

from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from cuda import reference
from cuda.choices import attention_schedules
from cuda.machines import CARDS, H100, poisoned
from cuda.nodes import BY_NAME, Node, assert_close, assert_same_bits, covering, generator, normal
from cuda.reference import BLOCK_SIZE
from specdec.backend.kernels.cuda import attention
from specdec.backend.kernels.cuda.call import FLOAT_TYPES, Call, Refusal, Tensor

NO_FORK = 2**31 - 1
HEAD_SIZES = range(16, 257, 16)


class Run(NamedTuple):
    """Tokens of a text, at the positions from `start` on."""

    text: int
    start: int
    count: int
    parent: int | None = None
    """For a branch, the token of the pass that it follows."""
    is_decoy: bool = False
    """Whether it has other tokens than the text's."""


class Layer:
    """A layer with a cache that holds so many tokens of each text. All else in the cache is NaN."""

    def __init__(
        self, lengths, dtype="float16", size=32, group=2, kv_heads=2, rotary=None, has="", **attributes
    ):
        random = generator(lengths, dtype, size, group)
        self.dtype, heads = dtype, group * kv_heads
        self.attributes = {"heads": heads, "scale": 1.5 / size**0.5} | attributes
        self._columns = (heads + 2 * kv_heads) * size
        needed = [length // BLOCK_SIZE + 2 for length in lengths]
        free = list(1 + random.permutation(sum(needed)))
        keys, values = (poisoned((1 + len(free), BLOCK_SIZE, kv_heads, size), dtype) for _ in range(2))
        self.table = np.zeros((len(lengths), max(needed)), np.int32)
        for text, length in enumerate(lengths):
            self.table[text, : needed[text]] = [free.pop() for _ in range(needed[text])]
            for cache in (keys, values):
                cells = self._cells(text, np.arange(length))
                cache.reshape(-1, kv_heads, size)[cells] = normal(random, dtype, length, kv_heads, size)
        self.inputs = {"keys": keys, "values": values, "block_table": self.table}
        if half := (size if rotary is None else rotary) // 2:
            angles = random.uniform(0, 7, (max(needed) * BLOCK_SIZE, half))
            self.inputs |= {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}
        if "sinks" in has:
            self.inputs["sinks"] = normal(random, dtype, heads, spread=2, mean=4)
        if "norms" in has:
            self.inputs |= {
                name: normal(random, dtype, size, spread=0.3, mean=1) for name in ("query_norm", "key_norm")
            }
            self.attributes["epsilon"] = 0.1

    def node(self, *runs, padding=0):
        tokens, table_of_runs, forks = [], [], []
        for text, start, count, parent, is_decoy in runs:
            fork = NO_FORK if parent is None else min(start, forks[parent])
            table_of_runs.append((len(tokens), count, text, fork))
            before = -1 if parent is None else parent
            for position in range(start, start + count):
                qkv = normal(generator(text, position, is_decoy), self.dtype, self._columns)
                cell = self._cells(text, position) if parent is None else len(tokens)
                tokens.append((qkv, position, cell, before))
                forks.append(fork)
                before = len(tokens) - 1
        for _ in range(padding):
            tokens.append((poisoned(self._columns, self.dtype), 0, len(tokens), -1))
        if padding:
            table_of_runs += [(0, 0, 0, 0), (0, 1, 0, 0)]  # what follows the end of the list is stale
        qkv, positions, cells, parents = zip(*tokens, strict=True)
        indices = {"position_ids": [positions], "cells": cells, "parents": parents, "runs": table_of_runs}
        inputs = (
            self.inputs | {"qkv": np.stack(qkv)} | {name: np.int32(each) for name, each in indices.items()}
        )
        return Node("Attention", self.dtype, inputs, self.attributes)

    def run(self, machine, *runs, padding=0, backwards=False, keep=False, check=False):
        """The results of the runs' tokens. With `keep`, later passes find this one's keys in the cache."""
        node = self.node(*runs, padding=padding)
        attended, *caches = node.run(machine, backwards)
        real = slice(len(attended) - padding)
        if check:
            expected, *expected_caches = node.expected(reference.attention)
            assert_close(attended[real], expected[real], self.dtype, roundings=6)
            cells = node.inputs["cells"]
            for got, wanted in zip(caches, expected_caches, strict=True):
                got, wanted = (cache.reshape(len(cache) * BLOCK_SIZE, -1) for cache in (got, wanted))
                assert_close(
                    got[cells[real]], reference.wide(wanted[cells[real]]), self.dtype, roundings=0.01
                )
                assert_same_bits(np.delete(got, cells, 0), np.delete(wanted, cells, 0))
        if keep:
            self.inputs |= dict(zip(("keys", "values"), caches, strict=True))
        return attended[real]

    def _cells(self, text, positions):
        return self.table[text, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE


def scheduled(schedule):
    return mock.patch.object(attention, "choose_schedule", lambda *_: schedule)


OPTIONS = {
    "plain": {},
    "no rotation": {"rotary": 0},
    "partial rotation": {"rotary": 10},
    "norms": {"has": "norms"},
    "norms and partial rotation": {"has": "norms", "rotary": 16},
    "norms and no rotation": {"has": "norms", "rotary": 0},
    "sinks": {"has": "sinks"},
    "soft cap": {"softcap": 1.5},
    "window of 1": {"window": 1},
    "window of 12": {"window": 12, "has": "sinks"},
    "window of 270": {"window": 270},
    "bidirectional": {"bidirectional": 1},
    "bidirectional window": {"bidirectional": 1, "window": 40},
    "group of 1": {"group": 1, "kv_heads": 3},
    "group of 3": {"group": 3, "kv_heads": 1},
    "group of 4": {"group": 4, "kv_heads": 1},
    "group of 8": {"group": 8, "kv_heads": 1},
    "group of 20": {"group": 20, "kv_heads": 1},
}


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.long)])
@pytest.mark.parametrize("options", OPTIONS)
def test_each_option_split_and_whole(machine, dtype, options):
    """The texts begin, cross into another block, and lie in a third segment."""
    layer = Layer((0, 250, 530), dtype, **OPTIONS[options])
    runs = Run(1, 250, 11), Run(0, 0, 5), Run(2, 530, 1)
    narrow = layer.run(machine, *runs, padding=2, check=True)
    assert_same_bits(layer.run(machine, *runs, padding=attention.WIDEST_SPLIT, backwards=True), narrow)


def each_head():
    quick = {("float16", 16), ("bfloat16", 80), ("float16", 128), ("bfloat16", 256)}
    for case in covering(FLOAT_TYPES, (16, 48, 64, 80, 96, 128, 192, 256)):
        yield pytest.param(*case.values, marks=() if case.values in quick else pytest.mark.long)


@pytest.mark.parametrize(("dtype", "size"), list(each_head()))
def test_every_schedule_gives_the_same_bits(machine, dtype, size):
    layer = Layer((243,), dtype, size, group=3, kv_heads=1, has="norms sinks")
    expected = layer.run(machine, Run(0, 243, 15), check=True)
    for schedule in attention_schedules(size):
        if schedule.shared_bytes(size) <= machine.card.shared_bytes:
            with scheduled(schedule):
                assert_same_bits(layer.run(machine, Run(0, 243, 15), backwards=True), expected)


@pytest.mark.parametrize("window", [0, 70])
def test_a_token_has_the_same_bits_however_its_text_is_cut_into_passes(machine, window):
    layer = Layer((130, 300), group=3, kv_heads=1, window=window)
    whole = layer.run(machine, Run(0, 130, 256), check=True)
    start = 0
    for count in (1, 2, 65, 33, 17, 7, 1, 1, 64, 65):  # one ends its block, and the next begins another
        neighbour = Run(1, 300 - count % 7, 1 + count % 3)
        own = layer.run(machine, neighbour, Run(0, 130 + start, count), padding=count % 2, keep=True)
        assert_same_bits(own[neighbour.count :], whole[start : start + count])
        start += count


@pytest.mark.parametrize("window", [0, 4])
@pytest.mark.parametrize("padding", [0, attention.WIDEST_SPLIT])
@pytest.mark.parametrize("start", [0, 60, 250])
def test_a_branch_has_the_bits_of_the_same_tokens_in_a_chain(machine, start, padding, window):
    """The text leaves the cached chain, and then leaves its first branch too."""
    layer = Layer((start, 9), window=window)
    chain = layer.run(machine, Run(0, start, 20))
    runs = (
        Run(0, start, 2),
        Run(0, start + 2, 3, parent=1),
        Run(0, start + 5, 2, parent=4, is_decoy=True),
        Run(0, start + 2, 1, parent=1, is_decoy=True),
        Run(0, start + 5, 15, parent=4),
        Run(1, 9, 2),
        Run(0, start + 2, 6, is_decoy=True),  # this is what the table leads to
    )
    tree = layer.run(machine, *runs, padding=padding, check=True)
    assert_same_bits(tree[[*range(5), *range(8, 23)]], chain)


def test_a_branch_may_replace_the_first_token_of_a_pass(machine):
    layer = Layer((64,))
    tree = layer.run(machine, Run(0, 64, 3, is_decoy=True), Run(0, 64, 2, parent=-1), check=True)
    assert_same_bits(tree[3:], layer.run(machine, Run(0, 64, 2)))


@pytest.mark.parametrize(
    ("length", "window"), [(4093, 0), (4606, 700), (8190, 0), pytest.param(33_000, 0, marks=pytest.mark.long)]
)
def test_long_contexts(machine, length, window):
    layer = Layer((length,), kv_heads=1, window=window)
    narrow = layer.run(machine, Run(0, length, 5), check=True, keep=True)
    last = layer.run(machine, Run(0, length + 1, 4), padding=attention.WIDEST_SPLIT, backwards=True)
    assert_same_bits(last, narrow[1:])


def test_a_text_may_fill_its_table(machine):
    layer = Layer((500,))
    node = layer.node(Run(0, 500, 12))
    assert_same_bits(node.but(block_table=layer.table[:, :2]).run(machine)[0], node.run(machine)[0])


def test_scores_far_apart(machine):
    """Most weights are then exactly 0, and no exponential may overflow."""
    layer = Layer((600,), rotary=0, scale=300.0, has="sinks")
    layer.run(machine, Run(0, 600, 3), check=True)


@pytest.mark.parametrize("overflow", [np.inf, np.nan])
@pytest.mark.parametrize("column", [-1, -70], ids=["value", "key"])
def test_an_overflow_spoils_the_tokens_that_see_it_and_none_before(machine, overflow, column):
    layer = Layer([40], kv_heads=2)
    clean = layer.run(machine, Run(0, 40, 4))
    node = layer.node(Run(0, 40, 4))
    node.inputs["qkv"][2, column] = overflow
    attended, *_ = node.run(machine)
    assert_same_bits(attended[:2], clean[:2])
    assert np.isnan(attended[2:]).any(axis=1).all()


def test_a_pass_of_padding_alone(machine):
    Layer((5,)).run(machine, padding=2)


@pytest.mark.parametrize("padding", [0, attention.WIDEST_SPLIT])
@pytest.mark.parametrize("name", ["position_ids", "cells", "parents", "runs", "block_table"])
def test_wild_indices_touch_no_foreign_memory(machine, name, padding):
    node = Layer((260,), kv_heads=1, window=300).node(
        Run(0, 260, 2), Run(0, 261, 3, parent=0), padding=padding
    )
    for turn, wild in enumerate([-1, 767, 1 << 20, 2**31 - 1, -(2**31)] * 2):
        indices = node.inputs[name].copy()
        indices.reshape(-1)[turn % 4 :: 1 + turn // 5 * 3] = wild
        node.but(**{name: indices}).run(machine)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: str(card.shared_bytes >> 10))
def test_every_schedule_fits_the_shared_memory_of_the_gpu_that_it_is_chosen_for(card):
    for size in HEAD_SIZES:
        assert (
            max(each.shared_bytes(size) for each in attention_schedules(size, (card,))) <= card.shared_bytes
        )


def halves(*shape):
    return np.ones(shape, np.float16)


@pytest.mark.parametrize(
    ("options", "changes", "complaint"),
    [
        ({"dtype": "float32"}, {}, "not of floats of 16 bits"),
        ({"size": 24}, {}, "size of head"),
        ({"size": 272}, {}, "size of head"),
        ({}, {"heads": 3}, "do not fit the cache"),
        ({}, {"heads": 0}, "do not fit the cache"),
        ({}, {"heads": 6}, "qkv has the wrong shape"),
        ({}, {"keys": halves(3, 128, 2, 32)}, "keys has the wrong shape"),
        ({}, {"values": halves(2, 256, 2, 32)}, "values has the wrong shape"),
        ({}, {"position_ids": np.int32([[1]])}, "position_ids has the wrong shape"),
        ({}, {"cells": np.int32([1])}, "cells has the wrong shape"),
        ({}, {"parents": np.int32([1])}, "parents has the wrong shape"),
        ({}, {"runs": np.int32([[0, 1, 0]])}, "runs has the wrong shape"),
        ({}, {"block_table": np.zeros((1, 0), np.int32)}, "block_table has the wrong shape"),
        ({}, {"sin": None}, "sin is no tensor"),
        ({}, {"sin": halves(9, 16)}, "sin has the wrong shape"),
        ({"rotary": 34}, {}, "wider than a head"),
        ({}, {"sinks": halves(2)}, "sinks has the wrong shape"),
        ({}, {"key_norm": halves(32)}, "only one"),
        ({"has": "norms"}, {"key_norm": halves(16)}, "key_norm has the wrong shape"),
        ({}, {"window": -1}, "no length"),
    ],
)
def test_what_does_not_fit_is_refused(options, changes, complaint):
    with pytest.raises(Refusal, match=complaint):
        Layer((5,), **options).node(Run(0, 5, 2)).but(**changes).plan()


def test_a_cache_that_is_not_updated_in_place_is_refused():
    node, operator = Layer((5,)).node(Run(0, 5, 2)), BY_NAME["Attention"]
    arrays = [node.inputs.get(name) for name in operator.inputs]
    inputs = [None if array is None else Tensor(4096, array.shape, array.dtype.name) for array in arrays]
    call = Call(
        inputs, operator.attributes | node.attributes, lambda _, shape: Tensor(8192, shape, "float16"), H100
    )
    with pytest.raises(Refusal, match="not bound to its input"):
        operator.plan(call)
