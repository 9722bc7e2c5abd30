"""The same logits at every width."""

import itertools
import random

import numpy as np
import pytest

from backend.support import load
from specdec.backend import PROVIDERS, probe
from specdec.backend.layouts.base import PagedStorage
from specdec.backend.layouts.ragged import RULES, RaggedLayout
from specdec.backend.padding import Padding
from specdec.backend.providers import CAPTURED_WIDTHS
from specdec.errors import ProviderError
from specdec.kv_cache import Scorer, SequenceInput
from specdec.model import ANY_LENGTH, Finished, Scores


class Rounding:
    """A model whose logits are off in the last bit whenever `quirk(widths, num_logits)` differs."""

    vocab_size, context_length, slots, provider = 100, 100, 2, PROVIDERS["cpu"]
    max_rollback = ANY_LENGTH
    recurrent_states = None

    def __init__(self, quirk):
        self.quirk = quirk
        self.layout = RaggedLayout(self.provider, self.context_length, self.slots)
        self.storage = PagedStorage(64, 256)

    def set_padding(self, padding):
        self.padded = padding
        self.max_logits = padding.widest(64)
        self.max_batch_tokens = padding.widest(256)
        self.max_batch_sequences = 1 if padding.alone or padding.fixed else 2

    def forward(self, batch, background):
        widths = [self.padded(length) for length in batch.lengths]
        error = 1e-15 * self.quirk(widths, self.padded(len(batch.logit_indices)))
        logits = np.array([[batch.positions[index], error] for index in batch.logit_indices])
        return Finished(Scores(None, None, np.ones(len(logits)), logits.__getitem__))


@pytest.mark.parametrize(
    ("quirk", "expected"),
    [
        (lambda widths, num_logits: 0, Padding()),
        (lambda widths, num_logits: 1 in widths, Padding(least=2)),
        (lambda widths, num_logits: num_logits == 1, Padding(least=2)),
        (lambda widths, num_logits: sum(widths) % 2, Padding(multiple=2)),
        (lambda widths, num_logits: sum(widths) % 4, Padding(multiple=4)),
        (lambda widths, num_logits: len(widths) + (1 in widths), Padding(least=2, alone=True)),
        (lambda widths, num_logits: sum(widths), Padding(least=8, fixed=True)),
        (lambda widths, num_logits, calls=itertools.count(): next(calls), None),  # noqa: B008
    ],
)
def test_the_cheapest_rule_that_agrees_is_found(quirk, expected):
    assert probe.find_padding(Rounding(quirk)) == expected


def test_by_default_a_device_takes_no_rule_that_costs_a_multiple():
    assert probe.find_padding(Rounding(lambda widths, num_logits: 1 in widths), force=False) == Padding(
        least=2
    )
    assert probe.find_padding(Rounding(lambda widths, num_logits: sum(widths)), force=False) is None
    assert probe.find_padding(Rounding(lambda widths, num_logits: len(widths)), force=False) is None


def test_on_cuda_a_kernel_that_only_long_contexts_take_is_met():
    class ByContext(Rounding):
        context_length, provider = 8192, PROVIDERS["cuda"]

        def forward(self, batch, background):
            self.quirk = lambda widths, _: batch.positions[0] > 4000 and 1 in widths
            return super().forward(batch, background)

    assert probe.find_padding(ByContext(None)) == Padding(least=2)


@pytest.mark.parametrize(("name", "least"), [("tiny_bundle", 1), ("tiny_int8_bundle", 2)])
def test_a_lone_token_is_not_trusted_where_an_fp16_cache_could_hide_its_rounding(
    request, monkeypatch, name, least
):
    folder = request.getfixturevalue(name)
    monkeypatch.setenv("SPECDEC_KERNEL", "off")
    model = Rounding(lambda widths, num_logits: 0)
    model.layout = load(folder).layout
    assert probe.find_padding(model) == Padding(least=least)


@pytest.mark.parametrize("padding", [*RULES, Padding(least=16, fixed=True)], ids=str)
@pytest.mark.parametrize(("limit", "buckets"), [(256, ()), (28, CAPTURED_WIDTHS), (31, ())])
def test_padded_widths_rise_obey_the_rule_and_fit(padding, limit, buckets):
    table = padding.table(limit, buckets)[1:]
    assert table == sorted(table)
    assert all(
        width <= padded == padding(padded) <= len(table) <= limit for width, padded in enumerate(table, 1)
    )


def prints(model, tokens, widths, neighbour=False):
    """Digests by position, for the last few positions of each pass."""
    scorer = Scorer(model)
    start, found, turns = 0, {}, itertools.cycle(widths)
    while piece := tokens[start : start + min(next(turns), model.max_batch_tokens)]:
        inputs = [SequenceInput(0, start, piece, min(len(piece), 8), 0.7)]
        if neighbour and model.max_batch_sequences > 1 and len(piece) < 200:
            inputs.append(SequenceInput(2, 0, tokens[: 1 + start % 5], 0))
        start += len(piece)
        found |= zip(
            range(start - inputs[0].num_logits, start), probe.digests(scorer.forward(inputs)), strict=True
        )
    scorer.clear()
    return found


def assert_cuts_agree(model, length):
    assert model.reproducible
    tokens = random.Random(0).choices(range(model.vocab_size), k=length)
    reference = prints(model, tokens, [256])
    for widths in ([1, 33, 2, 65, 3, 129, 5, 17, 1], [64]):
        other = prints(model, tokens, widths, neighbour=True)
        shared = reference.keys() & other.keys()
        assert max(shared) == length - 1
        assert [position for position in shared if reference[position] != other[position]] == []


@pytest.mark.parametrize("name", ["tiny_bundle", "tiny_int8_bundle"])
def test_the_rule_holds_far_beyond_what_the_probe_tried(request, name, monkeypatch):
    request.getfixturevalue(name)
    monkeypatch.setenv("SPECDEC_KERNEL", "off")
    assert_cuts_agree(load(request.getfixturevalue(name), slots=3, reproducible=True), 512)


@pytest.mark.hub
@pytest.mark.long
def test_it_holds_on_a_real_model_at_a_long_context(smollm2_bundle):
    assert_cuts_agree(load(smollm2_bundle, slots=3, reproducible=True, threads=2), 1280)


def test_a_result_is_remembered_for_the_same_weights_and_threads(
    full_bundle, tiny_int8_bundle, tmp_path, monkeypatch
):
    monkeypatch.setenv("SPECDEC_KERNEL", "off")  # the kernel needs no probe
    results = iter([Padding(multiple=4), Padding(least=2), None, Padding()])
    monkeypatch.setattr(probe, "find_padding", lambda *_: next(results))

    def loaded(folder=full_bundle, **settings):
        model = load(folder, reproducible=None, cache_dir=tmp_path, **settings)
        return model.padded(1), model.reproducible

    for _ in range(2):
        assert [loaded(), loaded(threads=2), loaded(tiny_int8_bundle)] == [(4, True), (2, True), (1, False)]
    for path in (tmp_path / "widths").iterdir():
        path.write_bytes(b"\xff")
    assert loaded() == (1, True)


def test_a_cache_folder_that_cannot_be_made_is_harmless(full_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECDEC_KERNEL", "off")
    (tmp_path / "file").touch()
    assert load(full_bundle, reproducible=True, cache_dir=tmp_path / "file" / "cache").reproducible


def test_reproducible_is_refused_where_no_padding_gives_it(full_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECDEC_KERNEL", "off")
    monkeypatch.setattr(probe, "find_padding", lambda *_: None)
    with pytest.raises(ProviderError, match="cannot run with reproducible=True"):
        load(full_bundle, reproducible=True, cache_dir=tmp_path)
    assert not load(full_bundle, reproducible=None, cache_dir=tmp_path).reproducible
