"""A draft with another tokenizer: the output is the target's, and draft tokens do get accepted."""

import random
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import scripted
import vocabularies
from specdec import Engine
from specdec.sampling.distribution import NumpyGenerator
from specdec.speculation.drafters import DRAFTERS
from specdec.tokenizer.spelling import Speller

SIZE = 400
TEXT = " " + vocabularies.TEXT.replace("THE END", "港の船😀" * 8) + " THE END"
PAIRS = [
    (("byte-level", 380), ("byte-level", 400)),
    (("byte-level", 259), ("byte-level", 380)),
    (("byte-level", 380), ("sentencepiece", 380)),
    (("metaspace", 380), ("byte-level", 380)),
]


def reader(tokenizer):
    """Logits of a model that knows TEXT by heart, and says nonsense once its history is not TEXT."""
    ids = Speller(tokenizer).spell(TEXT.encode())
    known = {b"".join(map(tokenizer.token_bytes, ids[:end])): ids[end] for end in range(len(ids))}
    known[TEXT.encode()] = vocabularies.EOS

    def logits(history):
        said = b"".join(tokenizer.token_bytes(token) for token in history if token != vocabularies.BOS)
        return 12.0 * (np.arange(SIZE) == known.get(said, 7))

    return logits, ids


def loop_of(target, draft, target_tokenizer, draft_tokenizer):
    with mock.patch.dict(DRAFTERS, draft=DRAFTERS["draft"], clear=True):
        tokenizers = draft_tokenizer, target_tokenizer
        return scripted.Loop(target, draft, end_tokens=[vocabularies.EOS], tokenizers=tokenizers)


def readers(pair, kind=scripted.ScriptedModel, **draft_limits):
    tokenizers = [vocabularies.tokenizer(*choice) for choice in pair]
    (target, ids), (draft, _) = map(reader, tokenizers)
    draft = kind(draft, SIZE, cost=lambda width, context: 0.0005, **draft_limits)
    return loop_of(scripted.ScriptedModel(target, SIZE), draft, *tokenizers), ids


@pytest.mark.parametrize("draft_tokens", [5, None])
@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_a_draft_that_knows_the_text_gets_most_of_it_accepted(pair, draft_tokens):
    loop, ids = readers(pair)
    result = loop.generate(ids[:5], draft_tokens=draft_tokens)
    assert result.token_ids == [*ids[5:], vocabularies.EOS]
    assert result.stats.accepted > 0.5 * len(result.token_ids)
    assert loop.draft.texts[0][0] == vocabularies.BOS


@pytest.mark.parametrize("pair", PAIRS[::2], ids=str)
def test_a_hybrid_draft_never_goes_back_further_than_it_can(pair):
    loop, ids = readers(pair, scripted.StatefulModel, window=15)
    result = loop.generate(ids[:30], draft_tokens=5)
    assert result.token_ids == [*ids[30:], vocabularies.EOS] and not loop.draft.faults
    assert result.stats.accepted > 0.4 * len(result.token_ids)
    assert max(len(rows[0].tokens) for rows in loop.draft.passes[1:]) < 50


def test_the_rest_of_a_long_draft_token_needs_no_pass():
    loop, ids = readers(PAIRS[1])  # the target has single bytes only
    stats = loop.generate(ids[:3], max_tokens=60, draft_tokens=8).stats
    assert stats.accepted == stats.drafted > 1.5 * len(loop.draft.passes)


def test_a_word_that_the_target_has_begun_is_finished():
    loop, ids = readers(PAIRS[1])
    stats = loop.generate(
        ids[:7], max_tokens=7, draft_tokens=5
    ).stats  # " The ha"; the draft knows " harbour"
    assert stats.accepted == stats.drafted > 3


def test_the_draft_reads_a_text_about_once_and_reuses_a_prefix():
    loop, ids = readers(PAIRS[0], max_batch_tokens=32)

    def tokens_read(prompt):
        loop.draft.passes.clear()
        assert loop.generate(prompt, draft_tokens=3, max_tokens=8).stats.accepted
        return sum(len(row.tokens) for rows in loop.draft.passes for row in rows)

    assert 40 < tokens_read(ids[:60]) < 80
    assert tokens_read(ids[:62]) < 20


def test_a_long_prompt_is_skimmed_and_its_end_still_gives_draft_tokens():
    ours, theirs = vocabularies.tokenizer(), vocabularies.tokenizer(size=259)

    def alternating(tokenizer, **limits):
        x, y = (tokenizer.backend.token_to_id(letter) for letter in "qz")
        logits = lambda history: 12.0 * (np.arange(SIZE) == (y if history[-1] == x else x))  # noqa: E731
        return scripted.ScriptedModel(logits, SIZE, **limits), [x, y]

    target, pair = alternating(ours)
    draft, _ = alternating(theirs, cost=lambda width, _: 0.0003 * width)
    result = loop_of(target, draft, ours, theirs).generate(pair * 500, max_tokens=60)
    assert result.token_ids == pair * 30 and result.stats.accepted > 40
    assert len(draft.texts[0]) < 250


def test_the_target_goes_on_past_the_drafts_context():
    loop, ids = readers(PAIRS[0], context_length=20)
    result = loop.generate(ids[:5], draft_tokens=4)
    assert result.token_ids[:-1] == ids[5:] and 0 < result.stats.accepted < 25


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.0, "top_k": 5, "seed": 3}], ids=["greedy", "seeded"]
)
@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_random_models_in_a_batch_give_the_plain_tokens(pair, options):
    """Their texts hold broken UTF-8, special tokens, and ids that the tokenizers lack."""
    target, draft = (scripted.ScriptedModel(scripted.random_logits(SIZE, seed), SIZE) for seed in (0, 1))
    loop = loop_of(target, draft, *(vocabularies.tokenizer(*choice) for choice in pair))
    prompts = [random.Random(length).choices(range(SIZE), k=length) for length in (1, 2, 9, 50, 200)] + [
        [399]
    ]
    requests = [loop.submit(prompt, max_tokens=40, draft_tokens=3, **options) for prompt in prompts]
    loop.drain()
    for prompt, request in zip(prompts, requests, strict=True):
        plain = loop.generate(prompt, max_tokens=40, speculate="off", **options)
        assert request.outcome.token_ids == plain.token_ids
    assert sum(request.outcome.stats.drafted for request in requests) > 100


def test_a_draft_token_is_a_point_mass_and_sampling_keeps_the_targets_odds():
    ours, theirs = vocabularies.tokenizer(), vocabularies.tokenizer(size=259)
    a, b = (ours.backend.token_to_id(letter) for letter in "ab")
    logits = np.full(SIZE, -50.0)
    logits[[a, b]] = np.log([0.3, 0.7])
    draft = scripted.ScriptedModel(scripted.reciting([theirs.backend.token_to_id("a")], SIZE), SIZE)
    loop = loop_of(scripted.ScriptedModel(lambda history: logits, SIZE), draft, ours, theirs)
    chance = NumpyGenerator(np.random.default_rng(0))
    result = loop.generate([a], max_tokens=1500, temperature=1.0, draft_tokens=2, rng=chance)
    assert Counter(result.token_ids)[a] / 1500 == pytest.approx(0.3, abs=0.04)
    assert result.stats.accepted > 300


def test_a_draft_that_overflows_is_named_and_fails_no_request(caplog):
    loop, ids = readers(PAIRS[0])
    loop.draft.logits = lambda history: np.full(SIZE, np.nan)
    assert loop.generate(ids[:5], draft_tokens=2).token_ids
    assert "NaN" in caplog.text


@pytest.mark.long
@pytest.mark.hub
def test_distilgpt2_drafts_for_smollm2(tmp_path):
    from specdec_export import export_bundle

    names = {
        "draft": "distilbert/distilgpt2",
        "providers": "cpu",
        "precision": "fp32",
        "draft_precision": "fp32",
    }
    export_bundle("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "bundle", **names)
    drafted = accepted = 0
    with Engine.load(tmp_path / "bundle", max_context=512, cache_dir=tmp_path) as engine:
        for prompt in (
            "The history of the city began in 1850, when",
            [{"role": "user", "content": "What is tea?"}],
        ):
            for options in ({}, {"temperature": 0.7, "seed": 1}):
                plain = engine.generate(prompt, max_tokens=48, speculate="off", **options)
                result = engine.generate(prompt, max_tokens=48, speculate="draft", draft_tokens=1, **options)
                assert result.token_ids == plain.token_ids
                drafted, accepted = drafted + result.stats.drafted, accepted + result.stats.accepted
    print(f"{accepted} of {drafted} draft tokens accepted")
    assert accepted > 0.2 * drafted
