"""OpenAI's `prediction`, and the library's option behind it."""

import openai
import pytest

from specdec import InvalidRequest

MESSAGES = [{"role": "user", "content": "Name a lake."}]
RULE = "The lake lies north of the old town, [ab] mile or so past the mill"


def chat(client, content, **more):
    return client.chat.completions.create(
        model="tiny",
        messages=MESSAGES,
        temperature=0,
        prediction={"type": "content", "content": content},
        extra_body={"regex": RULE, "speculate": "prediction", "draft_tokens": 8},
        **more,
    )


def counts(usage):
    details = usage.completion_tokens_details
    return details.accepted_prediction_tokens, details.rejected_prediction_tokens, usage.completion_tokens


def test_usage_counts_the_predictions_tokens(client, library):
    plain = library.generate(MESSAGES, temperature=0, regex=RULE, speculate="off")
    size, length = len(library.tokenizer.encode(plain.text, add_special_tokens=False)), len(plain.token_ids)
    reply = chat(client, plain.text)
    assert (reply.choices[0].message.content, counts(reply.usage)) == (plain.text, (size, 0, length))

    extra = len(library.tokenizer.encode(plain.text + "\nQQQ", add_special_tokens=False)) - size
    parts = [{"type": "text", "text": text} for text in (plain.text[:9], plain.text[9:], "\nQQQ")]
    *events, last = chat(client, parts, n=2, stream=True, stream_options={"include_usage": True})
    assert "".join(e.choices[0].delta.content for e in events if e.choices[0].index) == plain.text
    assert counts(last.usage) == (2 * size, 2 * extra, 2 * (length + extra))


@pytest.mark.parametrize("content", [None, 5, [{"type": "image_url"}]])
def test_a_malformed_prediction_is_refused(client, content):
    with pytest.raises(openai.BadRequestError, match=r"prediction\.content"):
        chat(client, content)


def test_each_request_of_a_batch_follows_the_prediction(library):
    options = {"max_tokens": 40, "logit_bias": {library.tokenize("z")[-1]: 100}, "draft_tokens": 8}
    results = library.generate_batch(["A", "B"], prediction="z" * 50, speculate="prediction", **options)
    for result in results:
        stats = result.stats
        assert result.text == "z" * 40 and stats.rounds < 12
        assert (stats.accepted_prediction_tokens, stats.rejected_prediction_tokens) == (40, 10)
        assert stats.first_accepted_by == stats.first_drafted_by != {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prediction": b"a"}, "must be a string"),
        ({"prediction": "a\ud800"}, "prediction holds the lone surrogate"),
        ({"prediction": "a" * 300_000}, "at most 262144"),
        ({"speculate": "prediction"}, "needs a prediction"),
        ({"predicted": "a"}, "no option"),
    ],
)
def test_a_bad_prediction_is_refused(library, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        library.generate("A", **options)


@pytest.mark.parametrize("text", ["", "\ufeff"])
def test_an_empty_prediction_is_none(library, text):
    stats = library.generate("A", max_tokens=4, prediction=text, speculate="prediction").stats
    assert (stats.drafted, stats.accepted_prediction_tokens, stats.rejected_prediction_tokens) == (0, 0, 0)
