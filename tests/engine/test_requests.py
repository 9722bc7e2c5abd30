"""The public interface on real ONNX graphs: results, streams, options and bad input."""

import json
import re

import numpy as np
import pytest

import tiny
from specdec import BundleError, ContextOverflow, Engine, InvalidRequest, ProviderError
from specdec.bundle import SamplingDefaults
from specdec.options import Options

CHAT = [{"role": "user", "content": "Tell me about rivers."}]


def test_text_messages_and_ids_are_all_prompts(engine):
    for prompt in ("Once upon a time", CHAT):
        ids = engine.tokenize(prompt)
        results = [engine.generate(form, max_tokens=12) for form in (prompt, ids, np.array(ids))]
        assert results[0].token_ids == results[1].token_ids == results[2].token_ids
        assert results[0].stats.prompt_tokens == len(ids)


def test_the_chunks_of_a_stream_add_up_to_its_result(engine):
    stream = engine.stream(CHAT, max_tokens=60, temperature=1, draft_tokens=3, logprobs=2)
    chunks, result = list(stream), stream.result
    assert "".join(chunk.text for chunk in chunks) == result.text == engine.tokenizer.decode(result.token_ids)
    assert [token for chunk in chunks for token in chunk.token_ids] == result.token_ids
    assert [entry for chunk in chunks for entry in chunk.logprobs] == result.logprobs
    assert [entry.token_id for entry in result.logprobs] == result.token_ids


def test_a_stop_string_ends_the_ids_and_is_left_out_of_the_text(engine):
    whole = engine.generate("a", max_tokens=40, regex="[a-z]{200}")
    stop = whole.text[9:14]
    result = engine.generate("a", max_tokens=40, regex="[a-z]{200}", stop=stop, draft_tokens=5)
    assert (result.text, result.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert stop in engine.tokenizer.decode(result.token_ids)
    assert stop not in engine.tokenizer.decode(result.token_ids[:-1])


def test_the_end_token_is_in_the_ids_and_not_in_the_text(engine):
    result = engine.generate("a", logit_bias={tiny.END_TOKEN: 100})
    assert (result.token_ids, result.text, result.finish_reason) == ([tiny.END_TOKEN], "", "stop")


def test_max_tokens_defaults_to_the_context_that_is_left(engine):
    result = engine.generate([7, 8, 9] * 167, draft_tokens=5)
    assert (len(result.token_ids), result.finish_reason) == (tiny.CONTEXT - 501, "length")


def test_a_seed_gives_the_same_text_whatever_came_between(engine):
    def sample(**options):
        return engine.generate(CHAT, max_tokens=24, temperature=1, **options).token_ids

    first = sample(seed=5)
    assert len({tuple(ids) for ids in (first, sample(seed=6), sample(seed=5, choice=1), sample())}) == 4
    assert sample(seed=5) == first


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}, {"temperature": 1.0, "seed": 1}])
def test_output_follows_a_schema(engine, options):
    properties = {"temperature_unit": {"enum": ["celsius", "kelvin"]}, "raining": {"type": "boolean"}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    result = engine.generate(CHAT, json_schema=schema, draft_tokens=4, **options)
    assert json.loads(result.text).keys() == properties.keys()
    assert result.finish_reason == "stop" and result.stats.drafted_by["grammar"]


def test_output_follows_a_regex_and_a_grammar(engine):
    assert re.fullmatch(r"[0-9]{3}-[a-c]{4}", engine.generate("x", regex=r"[0-9]{3}-[a-c]{4}").text)
    assert engine.generate("x", grammar='start: "yes" | "no"', temperature=1).text in ("yes", "no")


BAD_REQUESTS = [
    ("", {}, "empty"),
    ([], {}, "empty"),
    (None, {}, "NoneType"),
    (b"bytes", {}, "bytes"),
    ([1, 512], {}, "id 512.*0 to 511"),
    ([-1], {}, "id -1"),
    ([1.5], {}, "whole number"),
    (["a", "b"], {}, "whole number"),
    ("a", {"max_tokens": -1}, "max_tokens"),
    ("a", {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    ("a", {"max_tokens": 2.5}, "max_tokens"),
    ("a", {"temperature": -1}, "temperature"),
    ("a", {"temperature": float("nan")}, "temperature"),
    ("a", {"temperature": "hot"}, "temperature"),
    ("a", {"top_p": 1.5}, "top_p"),
    ("a", {"top_k": -1}, "top_k"),
    ("a", {"min_p": 2}, "min_p"),
    ("a", {"repetition_penalty": 0}, "repetition_penalty"),
    ("a", {"seed": 1 << 70}, "seed"),
    ("a", {"stop": [""]}, "stop"),
    ("a", {"stop": ["x"] * 65}, "at most 64"),
    ("a", {"speculate": "fast"}, "auto, off, draft, grammar, head, lookup, prediction"),
    ("a", {"speculate": "off", "draft_tokens": 2}, "no use"),
    ("a", {"draft_tokens": 99}, "draft_tokens"),
    ("a", {"logit_bias": {9999: 1}}, "logit_bias"),
    ("a", {"regex": "("}, "regex"),
    ("a", {"tools": [{}]}, "messages"),
    ("a", {"temprature": 1}, "no option 'temprature'"),
]


@pytest.mark.parametrize(("prompt", "options", "cause"), BAD_REQUESTS)
def test_bad_input_names_its_cause_and_the_engine_stays_usable(engine, prompt, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        engine.stream(prompt, **options)
    assert len(engine.generate("a", max_tokens=2).token_ids) == 2


def test_tools_are_refused_if_the_template_would_drop_them(tiny_bundle, tmp_path):
    (template := tmp_path / "plain.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    with (
        Engine.load(tiny_bundle, chat_template=template) as engine,
        pytest.raises(InvalidRequest, match="takes no tools"),
    ):
        engine.generate(CHAT, tools=[{"type": "function", "function": {"name": "f"}}])


def test_an_overlong_prompt_is_refused(engine):
    with pytest.raises(ContextOverflow, match=r"512 tokens.*Shorten"):
        engine.generate([5] * tiny.CONTEXT)


@pytest.mark.parametrize("wrap", [str, lambda text: [{"role": "user", "content": text}]])
def test_a_huge_prompt_is_refused_before_it_is_tokenised(engine, monkeypatch, wrap):
    monkeypatch.setattr(engine.tokenizer, "encode", lambda *_, **__: pytest.fail("it was tokenised"))
    with pytest.raises(ContextOverflow, match="characters"):
        engine.generate(wrap("word " * 20_000_000))


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"provider": "abacus"}, ProviderError, "abacus"),
        ({"threads": 0}, InvalidRequest, "threads"),
        ({"max_sequences": 1000}, InvalidRequest, "max_sequences"),
        ({"memory_limit": 10}, InvalidRequest, "Raise memory_limit"),
        ({"memory_limit": 100_000, "max_context": 500}, InvalidRequest, "lower max_context"),
    ],
)
def test_bad_arguments_to_load(tiny_bundle, arguments, error, cause):
    with pytest.raises(error, match=cause):
        Engine.load(tiny_bundle, **arguments)


@pytest.mark.parametrize("path", ["models/missing", "missing", "/no/such/folder", ".", None])
def test_a_wrong_path_is_named_without_asking_the_hub(path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("specdec.engine.loading.download", lambda *_: pytest.fail("it asked the hub"))
    with pytest.raises(BundleError, match=".+".join((path or "NoneType").split("/"))):
        Engine.load(path)


def test_a_memory_limit_bounds_the_context(tiny_bundle):
    with Engine.load(tiny_bundle, memory_limit=100_000) as small:
        per_token = sum(model.variants[0].cache.bytes_per_token for model in small.manifest.models)
        assert small.context_length == 100_000 // per_token < tiny.CONTEXT


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({}, {}, {"temperature": 0, "top_k": 0}),
        ({"temperature": 0.6, "repetition_penalty": 1.1}, {}, {"temperature": 0, "repetition_penalty": 1.1}),
        ({}, {"top_p": 0.9}, {"temperature": 1, "top_k": 0}),
        (
            {"do_sample": True, "temperature": 0.6, "top_k": 20},
            {"top_k": None},
            {"temperature": 0.6, "top_k": 20},
        ),
        ({"do_sample": True, "temperature": 0.6}, {"temperature": 0}, {"temperature": 0}),
    ],
)
def test_options_left_out_come_from_the_generation_config(config, given, expected):
    options = Options.resolve(given, SamplingDefaults(**config))
    assert {name: getattr(options, name) for name in expected} == expected
