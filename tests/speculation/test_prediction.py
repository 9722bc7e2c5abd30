"""Predicted outputs, on a scripted model that recites an answer in a real tokenizer's tokens."""

import random

import pytest

import vocabularies
from scripted import Loop, NoRepeats, ScriptedModel, random_logits, reciting
from specdec.tokenizer.prediction import Overlap, Prediction
from specdec.tokenizer.spelling import Speller

TOKENIZER = vocabularies.tokenizer()
ROW_COSTS = [0.01, 0.07, 0.17]
"""Of one more row, as a share of a pass: on a GPU, and on a CPU in fp32 and in int8."""


def lines(seed, count=24):
    chance, words = random.Random(seed), vocabularies.TEXT.split()
    return [" ".join(chance.sample(words, 6)) + "\n" for _ in range(count)]


LINES = lines(0)
TEXT = "".join(LINES)
NEW = ["QUIZ: Zywx?\n", "# 0987 + 65\n"]


def encode(text, tokenizer=TOKENIZER):
    return tokenizer.encode(text, add_special_tokens=False)


def predicted(text, tokenizer=TOKENIZER):
    return Prediction(text, Speller(tokenizer))


def loop_for(answer, row_cost=0.07, **settings):
    size = TOKENIZER.vocab_size + 300
    model = ScriptedModel(reciting([0, *answer], size), size, top=2, cost=lambda n, _: 1 + row_cost * (n - 1))
    return Loop(model, **settings)


def stats_of(answer, text, loop=None, tokenizer=TOKENIZER, speculate="prediction"):
    result = (loop or loop_for(answer)).generate(
        [0], max_tokens=len(answer), speculate=speculate, predicted=predicted(text, tokenizer)
    )
    assert result.token_ids == answer
    return result.stats


def appearing(answer, text):
    overlap = Overlap(predicted(text))
    overlap.extend(encode(answer))
    return overlap.count()


EDITS = {
    "changed": [LINES[0], NEW[0], *LINES[2:5], NEW[1], *LINES[6:]],
    "inserted": [LINES[0], NEW[0], *LINES[1:5], NEW[1], *LINES[5:]],
    "deleted": [LINES[0], *LINES[2:5], *LINES[6:]],
    "moved": [*LINES[9:], *LINES[:9]],
    "fenced": ["```text\n", *LINES, "```"],
}


@pytest.mark.parametrize("speculate", ["prediction", "auto"])
@pytest.mark.parametrize("edit", EDITS)
def test_200_tokens_that_differ_in_two_lines_take_a_fifth_of_the_rounds(edit, speculate):
    answer = encode("".join(EDITS[edit]))[:200]
    assert len(answer) == 200
    assert stats_of(answer, TEXT, speculate=speculate).rounds <= 40


@pytest.mark.parametrize("row_cost", ROW_COSTS)
@pytest.mark.parametrize("wrong", ["".join(lines(1)), TEXT[::-1]], ids=["the same words", "other words"])
def test_a_wrong_prediction_costs_under_three_percent_even_after_right_ones(wrong, row_cost):
    answer = encode(TEXT)[:200]
    loop = loop_for(answer, row_cost)
    for _ in range(2):  # with a new engine's rates, and then with those that right predictions leave
        stats = stats_of(answer, wrong, loop)
        assert stats.rounds + row_cost * stats.drafted < 1.03 * 200
        for _ in range(3):
            stats_of(answer, TEXT, loop)


@pytest.mark.parametrize("family", vocabularies.FAMILIES)
def test_a_mark_and_line_endings_make_no_difference(family):
    tokenizer = vocabularies.tokenizer(family)
    answer = encode(TEXT, tokenizer)
    for text in (TEXT, "\ufeff" + TEXT.replace("\n", "\r\n")):
        stats = stats_of(answer, text, tokenizer=tokenizer)
        assert stats.accepted == stats.drafted and stats.rounds < len(answer) / 12


def test_a_model_that_writes_crlf_is_offered_crlf():
    stats = stats_of(encode(TEXT.replace("\n", "\r\n")), TEXT)
    assert stats.draft_lengths and stats.rounds < len(LINES) + 6


def test_a_token_that_the_model_splits_costs_one_round():
    usual, speller = encode(TEXT), Speller(TOKENIZER)
    places = [at for at, token in enumerate(usual) if len(TOKENIZER.token_bytes(token)) > 3][5::20]
    answer = []
    for at, token in enumerate(usual):
        data = TOKENIZER.token_bytes(token)
        answer += [*speller.spell(data[:1]), *speller.spell(data[1:])] if at in places else [token]
    assert len(places) >= 2 and len(answer) > len(usual)
    assert stats_of(answer, TEXT).rounds <= stats_of(usual, TEXT).rounds + len(places)


def test_of_two_like_passages_the_next_one_is_followed():
    block = "".join(LINES[:2])
    text = block + LINES[2] + LINES[3] + block + LINES[4] + LINES[5]
    answer = encode(text.replace(LINES[3], LINES[3] + NEW[0]))
    loop = loop_for(answer)
    request = loop.submit([0], max_tokens=len(answer), speculate="prediction", predicted=predicted(text))
    loop.drain()
    origins = [origin for chunk in request.chunks for origin in chunk.origins]
    assert "corrected" not in origins[-len(encode(LINES[1] + LINES[4] + LINES[5])) :]


def test_the_place_is_found_again_after_a_preemption():
    answer = encode(TEXT)[:200]
    loop = loop_for(answer, budget=256)
    requests = [
        loop.submit([0], max_tokens=200, speculate="prediction", predicted=predicted(TEXT), cache_key=key)
        for key in "ab"
    ]
    loop.drain()
    assert requests[1].outcome.stats.preemptions
    for request in requests:
        stats = request.outcome.stats
        assert request.outcome.token_ids == answer and stats.rounds < 25 and stats.accepted == stats.drafted


@pytest.mark.parametrize("with_grammar", [False, True])
def test_a_seeded_text_is_the_same(with_grammar):
    size = TOKENIZER.vocab_size

    def generate(**options):
        loop = Loop(ScriptedModel(random_logits(size, 3, memory=2), size))
        rule = NoRepeats(size) if with_grammar else None
        bias = {token: 20 for token in encode("abcdefgh"[::-1]) + encode("qz")}
        return loop.generate([5], max_tokens=60, temperature=1, seed=2, logit_bias=bias, rule=rule, **options)

    plain = generate(speculate="off")
    text = TOKENIZER.decode(plain.token_ids)
    result = generate(predicted=predicted(text[:30] + "zz" + text[33:]))
    assert result.token_ids == plain.token_ids and result.stats.accepted_by["prediction"] > 5


def test_tokens_that_appear_are_counted_once():
    total = len(encode(TEXT))
    assert appearing(TEXT, TEXT) == appearing(f"```\n{TEXT}```", TEXT) == appearing(TEXT * 2, TEXT) == total
    assert appearing("".join(EDITS["inserted"]), TEXT) == total
    assert appearing("the ferry", "the ferry") == len(encode("the ferry"))
    assert appearing("".join(LINES[:3]), TEXT) == len(encode("".join(LINES[:3])))
    assert appearing("".join(NEW), TEXT) == 0
    missing = total - appearing("".join(EDITS["deleted"]), TEXT)
    assert missing == pytest.approx(len(encode(LINES[1] + LINES[5])), abs=2)
