"""Random traffic through a small prefix cache with a disk tier, on each layout, against transformers."""

import contextlib
import random
from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

import exported
import hybrids
import stock_models
from backend.support import all_logits, expected_logits, load
from specdec.bundle.pack import pack
from specdec.kv_cache import BlockTable, DiskCache, ModelCache, SequenceInput
from specdec.kv_cache.block_pool import BlockPool
from specdec.kv_cache.matching import DiskTier
from specdec.model import blocks_for

CONTEXT = 256
SETTINGS = {"slots": 3, "context_length": CONTEXT, "cache_tokens": 14 * 64}
MAX_WRONG = 4


@dataclass
class Request:
    text: list[int]
    """The prompt and the answer that it will get."""
    prompt_length: int
    logits: np.ndarray
    table: BlockTable
    computed: int


class Traffic:
    """Plays the scheduler. Texts branch off earlier ones, and every scored position is checked."""

    def __init__(self, reference):
        self.seen = Counter()
        self._reference = reference
        self._rng = random.Random(0)
        self._texts = [[]]

    def run(self, model, disk, passes):
        self._model = model
        self._cache = ModelCache(model, disk=DiskTier(disk, "model") if model.storage.movable else None)
        self._running = []
        self._pinned = []
        self._pinned_text = []
        for _ in range(passes):
            if not self._running or (len(self._running) < model.slots and self._rng.random() < 0.6):
                self._admit()
            self._step()
            disk.flush()  # or what a later text finds would depend on the disk's speed
        for request in list(self._running):
            self._finish(request)
        self._cache.unpin(self._pinned, None)
        assert self._cache.pool.num_free == model.storage.num_blocks

    def _admit(self):
        rng = self._rng
        storage = self._model.storage
        earlier = rng.choice([*self._texts, self._texts[-1], self._pinned_text])
        longest = self._model.context_length - MAX_WRONG
        prompt = earlier[: min(longest - 12, rng.choice([64, 128, rng.randint(0, longest), longest]))]
        prompt = (prompt + self._tokens(rng.choice([1, 2, 30, 70, 140])))[: longest - 8]
        text = prompt + self._tokens(rng.randint(1, 8))
        texts = [text, *(request.text for request in self._running)]
        needed = sum(blocks_for(len(text) + MAX_WRONG, storage.block_size) for text in texts)
        if needed > min(storage.max_table_blocks, storage.num_blocks - len(self._pinned) - 1):
            return
        table = self._cache.open(None, prompt)
        assert table.tokens == prompt[: len(table.tokens)]
        if self._pinned and prompt[:-1][: len(self._pinned_text)] == self._pinned_text:
            assert len(table.tokens) >= len(self._pinned_text) - 1
            self.seen["pinned prefixes"] += 1
        self.seen["reused prefixes"] += bool(table.tokens)
        self._texts.append(text)
        self._running.append(Request(text, len(prompt), self._reference(text), table, len(table.tokens)))

    def _step(self):
        model = self._model
        cache = self._cache
        count = self._rng.randint(1, min(len(self._running), model.max_batch_sequences))
        batch = self._rng.sample(self._running, count)
        inputs, ends = zip(
            *(self._input(request, model.max_batch_tokens // count) for request in batch), strict=True
        )
        logits = all_logits(cache.forward(inputs).wait())
        first = 0
        for request, item, end in zip(batch, inputs, ends, strict=True):
            start = item.start + len(item.tokens) - item.num_logits
            if item.num_logits:
                np.testing.assert_allclose(
                    logits[first : first + end - start], request.logits[start:end], atol=1e-3
                )
            first += item.num_logits
            request.computed = end
            cache.commit(request.table, end, partial=end == request.prompt_length)
        for request in batch:
            if request.computed == len(request.text):
                self._finish(request)

    def _input(self, request, room):
        """A chunk of the prompt, or a draft whose end may be wrong. Also the length that is then known."""
        rng = self._rng
        table = request.table
        if request.computed < request.prompt_length:
            self._cache.reuse(table, request.text[: request.prompt_length])
            start = len(table.tokens)
            size = min(request.prompt_length - start, room, rng.choice([20, 64, 200]))
            size = self._cache.chunk(table, start, size)
            return SequenceInput(
                table.slot, start, request.text[start : start + size], rng.randint(0, 1)
            ), start + size
        start = request.computed
        right = request.text[start : start + rng.randint(1, 5)]
        draft = right + self._tokens(rng.randint(0, MAX_WRONG))
        return SequenceInput(table.slot, start, draft, len(draft), settled=start + 1), start + len(right)

    def _finish(self, request):
        storage = self._model.storage
        self._running.remove(request)
        fits = blocks_for(request.computed, storage.block_size) <= min(2, storage.max_pinned_blocks)
        pins = fits and self._rng.random() < 0.4
        if pins:
            self._cache.unpin(self._pinned, None)
        blocks = self._cache.close(request.table, request.computed, pins)
        if pins:
            self._pinned = blocks
            self._pinned_text = request.text[: request.computed]

    def _tokens(self, count):
        return self._rng.choices(range(3, self._model.vocab_size), k=count)


def take_turns(model, reference):
    """Two chats share one slot, so each turn is copied from the store and then grows within its block."""
    cache = ModelCache(model)
    texts = [random.Random(seed).choices(range(3, 400), k=40) for seed in (0, 1)]
    # Some turns start just where the other chat's last pass ended.
    for chat, known, length in [(0, 0, 10), (1, 0, 10), (0, 10, 20), (1, 10, 20), (0, 20, 30), (1, 20, 40)]:
        text = texts[chat][:length]
        table = cache.open(None, text)
        assert len(table.tokens) == known
        scores = cache.forward([SequenceInput(0, known, text[known:], 1)]).wait()
        np.testing.assert_allclose(scores.logits(0), reference(text)[-1], atol=1e-3)
        cache.close(table, length)


@pytest.fixture
def check(tmp_path, monkeypatch):
    def run(open_model, reference, passes=70):
        """Two lives of a model on one folder. The traffic must reach all that the storage can do."""
        traffic = Traffic(reference)
        read = DiskCache.read
        forget = BlockPool.forget

        def counted_read(disk, name):
            traffic.seen["blocks from disk"] += 1
            return read(disk, name)

        def counted_forget(pool, block):
            traffic.seen["evictions"] += not block.users and block.hash is not None
            forget(pool, block)

        monkeypatch.setattr(DiskCache, "read", counted_read)
        monkeypatch.setattr(BlockPool, "forget", counted_forget)
        for _ in range(2):
            disk = DiskCache(tmp_path / "disk", 1 << 30)
            with contextlib.closing(disk), contextlib.closing(open_model()) as model:
                traffic.run(model, disk, passes)
        expected = {"reused prefixes", "evictions"}
        if model.storage.movable:
            expected |= {"blocks from disk", "pinned prefixes"}
        assert set(+traffic.seen) == expected
        if model.storage.movable:
            with contextlib.closing(open_model(slots=1)) as model:
                take_turns(model, reference)

    return run


@pytest.mark.parametrize(
    ("bundle", "on", "graph", "kernel", "paged"),
    [
        pytest.param("full_bundle", "cpu", "cpu", "", True, id="paged kernel"),
        pytest.param("full_bundle", "cpu", "cpu", "", False, id="contiguous kernel"),
        pytest.param("full_bundle", "cpu", "cpu", "off", False, id="built-in operators"),
        pytest.param("full_bundle", "cpu", "tensorrt", "", False, id="two-sided"),
        pytest.param("in_place_bundle", "cpu", "tensorrt", "", False, id="in-place"),
        pytest.param("in_place_bundle", "rehearsal", "tensorrt", "", False, id="in-place, all slots bound"),
        pytest.param("full_bundle", "webgpu", "webgpu", "", False, id="webgpu"),
    ],
)
def test_our_graphs(request, check, monkeypatch, bundle, on, graph, kernel, paged):
    folder = request.getfixturevalue(bundle)
    monkeypatch.setenv("SPECDEC_KERNEL", kernel)
    settings = SETTINGS | {"paged_cache": paged}
    if on == "webgpu":  # a software adapter is slow
        settings |= {"slots": 2, "context_length": 128}
    check(partial(load, folder, on, graph, **settings), expected_logits, passes=40 if on == "webgpu" else 70)


@pytest.mark.parametrize("in_place", [True, False])
def test_optimum_graphs(check, tmp_path, monkeypatch, in_place):
    monkeypatch.setattr(stock_models, "CONTEXT", CONTEXT)
    graph = stock_models.graph()
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    empty = np.zeros((1, stock_models.HEADS, 0, stock_models.HEAD_SIZE), np.float32)

    def in_one_pass(text):
        feed = {"input_ids": np.array([text]), "attention_mask": np.ones((1, len(text)), np.int64)}
        feed |= {"past_key_values.0.key": empty, "past_key_values.0.value": empty}
        return session.run(["logits"], feed)[0][0]

    if not in_place:  # a graph that reads its cache's shape needs tensors of the text's length
        graph.graph.node.append(onnx.helper.make_node("Shape", ["past_key_values.0.key"], ["past_shape"]))
    manifest = pack(stock_models.save(tmp_path / "source", graph), tmp_path / "bundle")
    check(
        partial(load, tmp_path / "bundle", graph=manifest.target.variants[0].provider, **SETTINGS),
        in_one_pass,
    )


@pytest.mark.parametrize(
    ("family", "kernel", "paged"),
    [("qwen3_next", "", True), ("lfm2", "", False), ("qwen3_next", "off", False)],
)
def test_hybrids(check, tmp_path_factory, monkeypatch, family, kernel, paged):
    folder = hybrids.bundle(tmp_path_factory, family, draft=True)
    monkeypatch.setenv("SPECDEC_KERNEL", kernel)
    reference = partial(exported.expected, hybrids.model(family))
    check(partial(load, folder, paged_cache=paged, snapshots=6, **SETTINGS), reference)
