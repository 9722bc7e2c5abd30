"""The official client against a real server process. The library says what is right."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

MESSAGES = [{"role": "user", "content": "Name a river."}]


def chat(client, **options):
    return client.chat.completions.create(
        **{"model": "tiny", "messages": MESSAGES, "max_tokens": 16} | options
    )


def text_of(reply):
    return reply.choices[0].message.content


def test_models(client):
    [model] = client.models.list().data
    assert (model.id, model.context_length, model.chat) == ("tiny", 512, True)
    assert client.models.retrieve("tiny") == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("someone/else")


def test_chat_gives_the_librarys_answer_and_counts(client, library):
    expected = library.generate(MESSAGES, max_tokens=16, temperature=0, speculate="draft", draft_tokens=3)
    reply = chat(client, temperature=0, extra_body={"speculate": "draft", "draft_tokens": 3})
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    assert (text_of(reply), reply.choices[0].finish_reason) == (expected.text, expected.finish_reason)
    usage, stats = reply.usage, expected.stats
    assert (usage.prompt_tokens, usage.completion_tokens) == (stats.prompt_tokens, len(expected.token_ids))
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert usage.completion_tokens_details.accepted_prediction_tokens == stats.accepted > 0
    assert usage.completion_tokens_details.rejected_prediction_tokens == stats.drafted - stats.accepted


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5, "seed": 7},
        {"temperature": 1.5, "seed": 7, "top_p": 0.3},
        {"temperature": 0, "presence_penalty": -2.0},
        {"temperature": 0, "frequency_penalty": -2.0},
        {"temperature": 0, "logit_bias": {70: 100}},
        {"temperature": 1.5, "seed": 7, "top_k": 3},
        {"temperature": 1.5, "seed": 7, "min_p": 0.7},
        {"temperature": 0, "repetition_penalty": 0.2},
    ],
    ids=lambda options: list(options)[-1],
)
def test_sampling_options_reach_the_engine(client, library, options):
    expected = library.generate(MESSAGES, max_tokens=16, **options).text
    without_last = dict(list(options.items())[:-1])
    assert expected != library.generate(MESSAGES, max_tokens=16, **without_last).text
    assert text_of(chat(client, extra_body=json.loads(json.dumps(options)))) == expected


def test_streamed_choices_add_up_to_the_whole_reply(client, library):
    options = {"n": 3, "seed": 5, "temperature": 1.5, "logprobs": True}
    whole = chat(client, **options)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
        expected = library.generate(MESSAGES, max_tokens=16, seed=5, temperature=1.5, choice=choice.index)
        assert choice.message.content == expected.text
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens == len(library.tokenize(MESSAGES))


def test_completions_take_text_ids_and_lists_of_either(client, library):
    prompts = ["One fish", "Two fish"]
    ids = [library.tokenize(prompt) for prompt in prompts]
    texts = [library.generate(prompt, max_tokens=16, temperature=0).text for prompt in prompts]
    for prompt, expected in [(prompts[0], texts[:1]), (ids[1], texts[1:]), (prompts, texts), (ids, texts)]:
        reply = client.completions.create(model="tiny", prompt=prompt, temperature=0, n=2)
        assert [choice.text for choice in reply.choices] == [text for text in expected for _ in range(2)]
    assert reply.usage.prompt_tokens == sum(map(len, ids))
    stream = client.completions.create(model="tiny", prompt=prompts[0], temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == texts[0]


def test_a_stop_string_shows_in_no_chunk(client):
    forced = {"regex": "naïve 🙂\u2028 END and more"}
    chunks = list(chat(client, stop="END", max_tokens=60, stream=True, extra_body=forced))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "naïve 🙂\u2028 "
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_logprobs_are_the_targets(client, library, endless):
    biases = {int(token): bias for token, bias in endless.items()}
    expected = library.generate(
        MESSAGES, max_tokens=16, temperature=0, logprobs=3, logit_bias=biases
    ).logprobs
    entries = (
        chat(client, temperature=0, logprobs=True, top_logprobs=3, logit_bias=endless).choices[0].logprobs
    )
    for entry, right in zip(entries.content, expected, strict=True):
        assert bytes(entry.bytes) == library.tokenizer.token_bytes(right.token_id)
        assert entry.logprob == pytest.approx(right.logprob, abs=1e-4)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(
            [p for _, p in right.top], abs=1e-4
        )


def test_completion_logprobs_point_into_the_text(client):
    reply = client.completions.create(model="tiny", prompt="a", logprobs=2, extra_body={"regex": "é one two"})
    text, columns = reply.choices[0].text, reply.choices[0].logprobs
    assert text == "é one two"
    assert text[columns.text_offset[-1] :] == columns.tokens[-1]
    assert all(0 < sum(map(math.exp, top.values())) <= 1.001 for top in columns.top_logprobs)
    assert len(columns.token_logprobs) == len(columns.tokens)


def test_parts_developer_role_and_harmless_fields(client, library):
    parts = [{"type": "text", "text": "Name"}, {"type": "text", "text": "a river."}]
    given = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name\na river."}]
    harmless = {
        "store": True,
        "service_tier": "flex",
        "user": "u1",
        "modalities": ["text"],
        "audio": None,
        "max_tokens": None,
    }
    reply = chat(client, messages=given, temperature=0, max_completion_tokens=9, **harmless)
    assert text_of(reply) == library.generate(plain, temperature=0, max_tokens=9).text
    assert reply.usage.prompt_tokens == len(library.tokenize(plain))


def test_the_defaults_of_other_servers_change_nothing(client, library):
    defaults = {"top_k": -1, "use_beam_search": False, "length_penalty": 1.0, "priority": 0, "typical_p": 1.0}
    options = {"temperature": 1.5, "seed": 7, "max_tokens": 16}
    extra = defaults | {"reasoning_effort": "none"}
    assert text_of(chat(client, **options, extra_body=extra)) == library.generate(MESSAGES, **options).text
    reply = client.completions.create(model="tiny", prompt="One", **options, extra_body=extra)
    assert reply.choices[0].text == library.generate("One", **options).text
    with pytest.raises(openai.BadRequestError, match="use_beam_search"):
        chat(client, extra_body={"use_beam_search": True})


def test_a_second_turn_is_cached_for_its_own_key_alone(client):
    messages = [{"role": "user", "content": "Tell me about rivers. " * 8}]
    first = chat(client, messages=messages, prompt_cache_key="ours")
    messages += [first.choices[0].message, {"role": "user", "content": "Go on."}]
    second, foreign = (chat(client, messages=messages, prompt_cache_key=key) for key in ("ours", "theirs"))
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens // 2
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert foreign.usage.prompt_tokens_details.cached_tokens == 0


class River(pydantic.BaseModel):
    name: Literal["Nile", "Rhine"]
    long: bool


def test_response_format(client):
    reply = client.chat.completions.parse(
        model="tiny", messages=MESSAGES, response_format=River, max_tokens=200
    )
    assert isinstance(reply.choices[0].message.parsed, River)
    assert text_of(chat(client, response_format={"type": "json_object"}, temperature=0)).startswith("{")


def test_neighbours_do_not_change_a_reply(client):
    def ask(seed):
        return text_of(
            chat(client, messages=[{"role": "user", "content": "x" * seed}], seed=seed, temperature=1)
        )

    alone = [ask(seed) for seed in range(1, 11)]
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(ask, range(1, 11))) == alone


def test_a_timeout_keeps_what_was_made(client, endless):
    reply = chat(client, max_tokens=400, logit_bias=endless, extra_body={"timeout": 1e-4})
    assert reply.choices[0].finish_reason == "timeout"
    assert reply.usage.completion_tokens < 400


def test_trace_tells_each_tokens_origin(client):
    choice = chat(
        client, temperature=0, extra_body={"trace": True, "speculate": "draft", "draft_tokens": 3}
    ).choices[0]
    tokens = choice.trace["tokens"]
    assert "".join(token["text"] for token in tokens) == choice.message.content
    assert sum(token["origin"] == "draft" for token in tokens) == choice.trace["stats"]["accepted"] > 0


def test_metrics_count_a_request(client, server):
    names = {
        "specdec_generated_tokens_total": {},
        "specdec_accepted_tokens_total": {"drafter": "draft"},
        "specdec_drafted_tokens_total": {"drafter": "draft"},
        "specdec_time_to_first_token_seconds_count": {},
        "specdec_http_responses_total": {"route": "/v1/chat/completions", "status": "200"},
    }
    before = [server.metric(name, **labels) for name, labels in names.items()]
    usage = chat(client, temperature=0, extra_body={"speculate": "draft", "draft_tokens": 3}).usage
    after = [server.metric(name, **labels) for name, labels in names.items()]
    accepted = usage.completion_tokens_details.accepted_prediction_tokens
    drafted = accepted + usage.completion_tokens_details.rejected_prediction_tokens
    assert [b - a for a, b in zip(before, after, strict=True)] == [
        usage.completion_tokens,
        accepted,
        drafted,
        1,
        1,
    ]
    assert server.ask("/made/up")[0] == 404
    assert server.metric("specdec_http_responses_total", route="/made/up") == 0
