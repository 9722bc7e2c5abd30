"""The round on scripted models: the ways in which speculative decoders are known to go wrong."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scripted import Letters, Loop, NoRepeats, ScriptedModel, near, random_logits, reciting
from specdec import InvalidRequest, ProviderError

TEXT = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
FIXED = {"speculate": "draft", "draft_tokens": 4}


def reciters(draft_text=TEXT, target=None, draft=None, **loop):
    return Loop(
        ScriptedModel(reciting(TEXT, 10), 10, **target or {}),
        ScriptedModel(reciting(draft_text, 10), 10, **draft or {}),
        **loop,
    )


@pytest.mark.parametrize("end_tokens", [(4,), (9, 4)])
def test_an_end_token_inside_a_block_ends_everything(end_tokens):
    result = reciters(end_tokens=end_tokens).generate([0], **FIXED)
    assert (result.token_ids, result.text, result.finish_reason) == ([1, 2, 3, 4], "bcd", "stop")
    assert (result.stats.drafted, result.stats.accepted) == (3, 3)


def test_draft_tokens_after_a_stop_string_are_neither_counted_nor_shown_as_rejected(monkeypatch):
    def push_until_d(self, token):
        self.stopped = token == 3
        return "" if self.stopped else chr(ord("a") + token)

    monkeypatch.setattr(Letters, "push", push_until_d)
    loop = reciters()
    request = loop.submit([0], **FIXED)
    loop.drain()
    stats = request.outcome.stats
    assert (request.outcome.text, stats.drafted, stats.accepted) == ("bc", 2, 2)
    assert not any(chunk.rejected for chunk in request.chunks)


@pytest.mark.parametrize("max_tokens", range(1, 9))
def test_max_tokens_is_never_overshot(max_tokens):
    result = reciters().generate([0], max_tokens=max_tokens, speculate="draft", draft_tokens=2)
    assert (result.token_ids, result.finish_reason) == (TEXT[1 : max_tokens + 1], "length")


@pytest.mark.parametrize("room", [1, 2, 3, 4])
def test_the_draft_shrinks_at_the_end_of_the_context(room):
    result = reciters(target={"context_length": 9}).generate(TEXT[: 9 - room], **FIXED)
    assert (result.token_ids, result.finish_reason) == (TEXT[9 - room : 9], "length")


def test_generation_goes_on_past_the_drafts_context():
    result = reciters(draft={"context_length": 8}).generate([0], max_tokens=25, **FIXED)
    assert result.token_ids == (TEXT * 3)[1:26]
    assert 0 < result.stats.drafted < 9


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "seed": 3}, {"repetition_penalty": 1.1}])
@pytest.mark.parametrize(("target_size", "draft_size"), [(6, 9), (9, 6)])
def test_no_id_outside_a_models_embedding_reaches_it(target_size, draft_size, options):
    wide = random_logits(9, 5, memory=1)
    models = [ScriptedModel(lambda text, n=n: wide(text)[:n], n) for n in (target_size, draft_size)]
    loop = Loop(*models)
    result = loop.generate([0, 1], max_tokens=40, **FIXED, **options)
    assert result.token_ids == loop.generate([0, 1], max_tokens=40, speculate="off", **options).token_ids
    assert result.stats.drafted


def test_each_token_has_its_origin_and_rejected_draft_tokens_are_shown():
    loop = reciters(draft_text=[0, 1, 2, 3, 4, 5, 0, 7, 8, 9])
    request = loop.submit([0], max_tokens=8, speculate="draft", draft_tokens=2)
    loop.drain()
    assert [(chunk.token_ids, chunk.origins, chunk.rejected) for chunk in request.chunks] == [
        ([1], ["target"], []),
        ([2, 3, 4], ["draft", "draft", "bonus"], []),
        ([5, 6], ["draft", "corrected"], [0]),
        ([7, 8], ["draft", "bonus"], []),
    ]
    stats = request.outcome.stats
    assert (stats.rounds, stats.drafted, stats.accepted, stats.draft_lengths) == (4, 5, 4, {0: 1, 2: 2, 1: 1})
    assert (stats.drafted_by, stats.accepted_by) == ({"draft": 5}, {"draft": 4})


def test_a_bundle_without_a_draft_speculates_by_lookup():
    result = Loop(ScriptedModel(reciting(TEXT, 10), 10)).generate(TEXT + TEXT[:3], max_tokens=40)
    assert result.token_ids == (TEXT * 5)[3:43]
    assert result.stats.accepted_by["lookup"] > 30


def test_tokens_that_a_grammar_forces_are_drafted_for_free():
    target = ScriptedModel(lambda _: np.array([3.0, 1.0, 2.0]), 3)
    result = Loop(target).generate([2], max_tokens=3, rule=NoRepeats(3))
    assert (result.token_ids, result.stats.accepted_by) == ([0, 1, 0], {"grammar": 1})


def test_a_long_prompt_is_prefilled_in_chunks():
    loop = reciters(target={"max_batch_tokens": 16})
    assert loop.generate(TEXT * 4, max_tokens=1).token_ids == [0]
    assert [(len(row.tokens), row.num_logits) for (row,) in loop.target.passes] == [(16, 0), (16, 0), (8, 1)]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}])
def test_nan_is_an_error_that_names_the_model_and_the_engine_lives_on(options):
    loop = reciters(target={"name": "target"})
    loop.target.logits = lambda text: (
        reciting(TEXT, 10)(text) * (np.nan if text[0] == 7 and len(text) > 3 else 1)
    )
    with pytest.raises(ProviderError, match=r"The target gave logits that are NaN.*bf16"):
        loop.generate([7], max_tokens=9, **FIXED, **options)
    assert loop.generate([0], max_tokens=9, **FIXED).token_ids == TEXT[1:]


@pytest.mark.parametrize(
    ("fault", "words"), [(np.nan, "The draft gave logits that are NaN"), (None, "TypeError")]
)
def test_a_draft_model_that_fails_costs_a_warning_and_no_request(fault, words, caplog):
    loop = reciters(draft={"name": "draft"})
    loop.draft.logits = lambda text: (
        reciting(TEXT, 10)(text) * (fault if text[0] == 7 and len(text) > 3 else 1)
    )
    assert loop.generate([7], max_tokens=9, **FIXED).token_ids == TEXT[1:]
    assert len(caplog.records) == 1 and words in caplog.text
    assert loop.generate([0], max_tokens=9, **FIXED).stats.accepted == 6


@pytest.mark.parametrize("broken", ["advance", "mask", "allows", "forced"])
def test_a_wrong_draft_token_that_leads_the_grammar_nowhere_costs_that_token(broken, caplog):
    class DeadEnd(NoRepeats):
        """Raises once 9 has been taken, which the target never chooses here."""

    def method(self, *arguments):
        result = getattr(NoRepeats, broken)(self, *arguments)
        if 9 in self.tokens:
            raise InvalidRequest("no way on")
        return result

    setattr(DeadEnd, broken, method)
    result = reciters(draft_text=[0, 1, 2, 9, 4, 9, 6, 7, 8, 0]).generate(
        [0], max_tokens=8, rule=DeadEnd(10), draft_tokens=4
    )
    assert (
        result.token_ids == TEXT[1:9] and result.stats.drafted > result.stats.accepted and not caplog.records
    )


def test_overlap_with_models_that_sleep_keeps_the_text_and_saves_draft_steps():
    logits = random_logits(6, 1, scale=4)

    def run(beside):
        target = ScriptedModel(logits, 6, sleep=0.002, cost=lambda width, _: 1 + 0.1 * width)
        draft = ScriptedModel(near(logits, 6, 2), 6, sleep=0.0002, cost=lambda *_: 0.05)
        return Loop(target, draft, beside=beside).generate([0], max_tokens=150, temperature=0.7, seed=1)

    with ThreadPoolExecutor(1) as beside:
        overlapped = run(beside)
    assert overlapped.token_ids == run(None).token_ids
    assert overlapped.stats.overlapped_rounds > 0


@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    prompt=st.lists(st.integers(0, 4), min_size=1, max_size=30),
    sampling=st.sampled_from(
        [
            {},
            {"frequency_penalty": 0.6},
            {"temperature": 1.0, "seed": 5},
            {"temperature": 2, "top_k": 3, "seed": 6},
        ]
    ),
    speculate=st.sampled_from(["auto", "draft", "lookup"]),
    draft_tokens=st.none() | st.integers(0, 12),
    max_batch_tokens=st.sampled_from([2, 5, 64]),
    least=st.sampled_from([1, 2]),
    rule=st.booleans(),
    end_tokens=st.sampled_from([(), (4,)]),
)
def test_greedy_and_seeded_texts_do_not_depend_on_speculation(
    prompt, sampling, speculate, draft_tokens, max_batch_tokens, least, rule, end_tokens
):
    logits = random_logits(5, 3, memory=3)
    limits = {"max_batch_tokens": max_batch_tokens, "max_logits": max_batch_tokens}
    target = ScriptedModel(logits, 5, least=least, context_length=48, **limits)
    loop = Loop(target, ScriptedModel(near(logits, 5, 4), 5, **limits), end_tokens=end_tokens)
    request = loop.submit(
        prompt,
        rule=NoRepeats(5) if rule else None,
        speculate=speculate,
        draft_tokens=draft_tokens,
        **sampling,
    )
    loop.drain()
    plain = Loop(ScriptedModel(logits, 5, context_length=48), end_tokens=end_tokens)
    expected = plain.generate(prompt, rule=NoRepeats(5) if rule else None, speculate="off", **sampling)
    result = request.outcome
    assert (result.token_ids, result.finish_reason) == (expected.token_ids, expected.finish_reason)
    assert [token for chunk in request.chunks for token in chunk.token_ids] == result.token_ids
    assert "".join(chunk.text for chunk in request.chunks) == result.text
    assert result.stats.accepted <= result.stats.drafted
    assert result.stats.rounds == len(request.chunks)


def test_a_denominator_of_zero_is_an_error():
    loop = reciters()
    run = loop.target.run
    loop.target.run = lambda batch: run(batch)._replace(denominator=np.zeros(1))
    with pytest.raises(ProviderError, match="NaN or infinite"):
        loop.generate([0], max_tokens=1)


def test_the_grammar_is_not_moved_past_the_last_token():
    class Ends(NoRepeats):
        def advance(self, token):
            assert token != 3
            super().advance(token)

    assert reciters(end_tokens=(3,)).generate([0], rule=Ends(10), speculate="off").token_ids == [1, 2, 3]


@pytest.mark.parametrize("on_device", [False, True])
def test_masks_are_computed_while_a_device_runs_the_pass(on_device):
    loop, events = reciters(target={"on_device": on_device}), []
    forward = loop.target.forward

    class Watched(NoRepeats):
        def is_ready(self, patience):
            events.append(len(self.tokens))
            return True

    def launch(*arguments):
        pending = forward(*arguments)
        events.append("launch")
        return SimpleNamespace(in_flight=on_device, wait=lambda: events.append("wait") or pending.wait())

    loop.target.forward = launch
    assert loop.generate([0], max_tokens=6, rule=Watched(10), **FIXED).token_ids == TEXT[1:7]
    second_launch = events.index("launch", 1)
    during_pass = events[second_launch + 1 : events.index("wait", second_launch)]
    assert during_pass == [1, 2, 3, 4, 5] * on_device  # the last is the mask after the last draft token
