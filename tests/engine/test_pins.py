"""Pinned and public prefixes, as an operator gives them."""

import json

import pytest

from specdec import Engine, InvalidRequest

SYSTEM = {"role": "system", "content": "You answer for a bakery. Très bien. " * 4}
CHAT = [SYSTEM, {"role": "user", "content": "When do you open?"}]
LINE = json.dumps({"messages": [SYSTEM]}, ensure_ascii=False)


def cached(engine, key):
    return engine.generate(CHAT, max_tokens=1, cache_key=key).stats.cached_tokens


def test_a_pin_serves_its_caller_or_all_until_it_is_released(tiny_bundle):
    with Engine.load(tiny_bundle, threads=1) as engine:
        options = {"max_tokens": 8, "temperature": 0, "logprobs": 1}
        plain = engine.generate(CHAT, cache_key="alone", **options)
        with engine.pin_prefix([SYSTEM], cache_key="a") as pin:
            assert not pin.public and pin.tokens > cached(engine, "a") > pin.tokens - 20 > 0
            assert cached(engine, "b") == 0
        with engine.pin_prefix([SYSTEM], public=True) as pin:
            shared = engine.generate(CHAT, cache_key="c", **options)
        assert shared.stats.cached_tokens > pin.tokens - 20 and shared.logprobs == plain.logprobs
        pin.release()
        assert cached(engine, "d") == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_public_prefixes_is_pinned_at_load(tiny_bundle, tmp_path, encoding):
    file = tmp_path / "prefixes.jsonl"
    file.write_bytes(f'{LINE}\r\n\r\n{{"prompt": "Once upon a time"}}'.encode(encoding))
    with Engine.load(tiny_bundle, threads=1, public_prefixes=file) as engine:
        assert cached(engine, "a") == cached(engine, None) > len(engine.tokenize(SYSTEM["content"]))
        assert engine.generate("Once upon a time there", max_tokens=1).stats.cached_tokens


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("Be brief.", "Line 1 is not JSON.*one object a line"),
        (f'{LINE}\n{{"text": "a"}}', 'Line 2 .* needs either "prompt" or "messages"'),
        ('{"prompt": "a", "tols": []}', "Line 1 .*tols"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(tiny_bundle, tmp_path, content, words):
    (tmp_path / "prefixes.jsonl").write_text(content, encoding="utf-8")
    with pytest.raises(InvalidRequest, match=words):
        Engine.load(tiny_bundle, threads=1, public_prefixes=tmp_path / "prefixes.jsonl")


@pytest.mark.parametrize(
    ("load", "words"),
    [
        ({"prefix_cache": False}, "prefix_cache=False"),
        ({"memory_limit": 300_000}, "room to pin.*max_context"),
    ],
)
def test_a_pin_that_cannot_be_kept_is_refused(tiny_bundle, load, words):
    with Engine.load(tiny_bundle, threads=1, **load) as engine, pytest.raises(InvalidRequest, match=words):
        engine.pin_prefix([SYSTEM], public=True)
