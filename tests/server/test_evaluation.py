"""What evaluations and load tests use: echo, texts of a set length, running usage, and the tokenizer."""

import itertools

import pytest

TEXT = "The river runs north, naïvely."
MESSAGES = [{"role": "user", "content": TEXT}]


def complete(client, **options):
    return client.completions.create(**{"model": "tiny", "prompt": TEXT, "temperature": 0} | options)


def test_echo_scores_a_text_as_it_was_scored_when_generated(client, library):
    prompt = library.tokenize(TEXT)
    made = library.generate(prompt, max_tokens=150, temperature=1, seed=1, logprobs=1, ignore_eos=True)
    reply = complete(
        client, prompt=[prompt + made.token_ids, prompt[:1]], echo=True, logprobs=1, max_tokens=0
    )
    columns, lone = (choice.logprobs for choice in reply.choices)
    assert columns.token_logprobs[len(prompt) :] == pytest.approx(
        [e.logprob for e in made.logprobs], abs=1e-4
    )
    best = [max(top.values()) for top in columns.top_logprobs[len(prompt) :]]
    assert best == pytest.approx([entry.top[0][1] for entry in made.logprobs], abs=1e-4)
    assert (columns.token_logprobs[0], lone.token_logprobs, lone.top_logprobs) == (None, [None], [None])
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (0, "length")
    assert reply.choices[0].text.startswith(TEXT)


@pytest.mark.parametrize("stream", [False, True])
def test_echo_puts_the_prompt_before_the_answer(client, stream):
    reply = complete(client, echo=True, logprobs=0, stream=stream, extra_body={"regex": " Or south"})
    parts = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    text = "".join(part.text for part in parts)
    assert (
        text
        == f"{TEXT} Or south"
        == complete(client, echo=True, extra_body={"regex": " Or south"}).choices[0].text
    )
    placed = [
        pair for part in parts for pair in zip(part.logprobs.tokens, part.logprobs.text_offset, strict=True)
    ]
    assert len(placed) > 8 and all(text.startswith(token, at) for token, at in placed if "\\x" not in token)


def test_texts_of_a_set_length(client, endless):
    eager = {"logit_bias": dict.fromkeys(endless, 100), "max_tokens": 9}
    counts = [
        complete(client, **eager, extra_body=extra).usage.completion_tokens
        for extra in ({}, {"min_tokens": 4}, {"ignore_eos": True})
    ]
    assert counts == [1, 5, 9]


def test_usage_in_every_chunk(client, library):
    asked = {"include_usage": True, "continuous_usage_stats": True}
    extra = {"ignore_eos": True, "trace": True}
    *chunks, last = complete(client, max_tokens=12, n=2, stream=True, stream_options=asked, extra_body=extra)
    sizes = [len(chunk.choices[0].trace.get("tokens", ())) for chunk in chunks]
    assert [chunk.usage.completion_tokens for chunk in chunks] == list(itertools.accumulate(sizes))
    assert {chunk.usage.prompt_tokens for chunk in [*chunks, last]} == {len(library.tokenize(TEXT))}
    assert last.usage.completion_tokens == 24


def test_tokenize_and_back(server, library):
    ids = library.tokenize(TEXT)
    for field in ("prompt", "content"):
        status, reply = server.ask("/tokenize", {field: TEXT, "return_token_strs": True})
        assert (status, reply["tokens"], reply["count"], reply["max_model_len"]) == (200, ids, len(ids), 512)
        assert "".join(reply["token_strs"]).startswith("The river")
        assert (
            server.ask("/detokenize", {"model": "tiny", "tokens": [*ids, 2]})[1][field] == f"{TEXT}<|im_end|>"
        )
    assert server.ask("/tokenize", {"messages": MESSAGES})[1]["tokens"] == library.tokenize(MESSAGES)
    assert server.ask("/tokenize", {"prompt": TEXT * 100})[1]["count"] > 512
    assert server.ask("/tokenizer_info")[1] == {"bos_token": None, "eos_token": "<|im_end|>"}


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "content": "b"}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": MESSAGES}, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "model"),
        ("/detokenize", {"tokens": [-1]}, "tokens[0]"),
        ("/detokenize", {"tokens": [512]}, "tokens"),
    ],
)
def test_a_bad_request_for_the_tokenizer(server, route, body, param):
    status, reply = server.ask(route, body)
    assert (status // 100, reply["error"]["param"]) == (4, param)
