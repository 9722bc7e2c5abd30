import dataclasses
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from specdec import Chunk, Engine, Result
from specdec.cli.answer import traced
from specdec.cli.batch import _map_lazily
from specdec.cli.terminal import inert


def user(text):
    return [{"role": "user", "content": text}]


def text_of(result):
    return result.stdout_bytes.decode().removesuffix("\n")


def test_text_goes_to_stdout_and_statistics_to_stderr(cli, tiny_bundle, library):
    result = cli("generate", tiny_bundle, "Hello", "--max-tokens", 12)
    assert text_of(result) == library.generate(user("Hello"), max_tokens=12).text
    assert re.search(r"\[12 tokens, [\d.]+ tokens/s.*; length\]", result.stderr)


@pytest.mark.parametrize(
    ("flags", "prompt", "options"),
    [
        ("--raw", "Hello", {}),
        ("--system Brief.", [{"role": "system", "content": "Brief."}, *user("Hello")], {}),
        (
            "--temperature 3 --top-k 30 --top-p 0.9 --min-p 0.01 --seed 5",
            user("Hello"),
            {"temperature": 3, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "seed": 5},
        ),
        (
            "--repetition-penalty 0.2 --presence-penalty 1 --frequency-penalty -1",
            user("Hello"),
            {"repetition_penalty": 0.2, "presence_penalty": 1, "frequency_penalty": -1},
        ),
        ("--logit-bias 40=100 --logit-bias 41=-3", user("Hello"), {"logit_bias": {40: 100, 41: -3}}),
        ("--logit-bias 2=100 --min-tokens 3", user("Hello"), {"logit_bias": {2: 100}, "min_tokens": 3}),
        ("--logit-bias 2=100 --ignore-eos", user("Hello"), {"logit_bias": {2: 100}, "ignore_eos": True}),
        ("--continue-final-message", user("Hello"), {"continue_final_message": True}),
        ("--stop e --stop t", user("Hello"), {"stop": ["e", "t"]}),
        ('--tools [{"name":"f"}]', user("Hello"), {"tools": [{"name": "f"}]}),
    ],
)
def test_flags_reach_the_engine(cli, tiny_bundle, library, flags, prompt, options):
    expected = library.generate(prompt, max_tokens=24, **options).token_ids
    assert expected != library.generate(user("Hello"), max_tokens=24).token_ids
    result = cli("generate", tiny_bundle, "Hello", "--max-tokens", 24, "--json", *flags.split())
    assert json.loads(result.stdout)["token_ids"] == expected


def test_json_has_the_fields_of_a_result(cli, tiny_bundle):
    flags = ("--max-tokens", 9, "--speculate", "draft", "--draft-tokens", 3, "--logprobs", 2)
    record = json.loads(cli("generate", tiny_bundle, "Hello", "--json", *flags).stdout)
    assert list(record) == [field.name for field in dataclasses.fields(Result)]
    assert "3" in record["stats"]["draft_lengths"]
    assert [entry["token_id"] for entry in record["logprobs"]] == record["token_ids"]
    assert [entry["top"][0]["token_id"] for entry in record["logprobs"]] == record["token_ids"]


def test_a_prompt_can_be_scored(cli, tiny_bundle, library):
    flags = ("--raw", "--json", "--max-tokens", 0, "--prompt-logprobs", 0)
    record = json.loads(cli("generate", tiny_bundle, "The river runs", *flags).stdout)
    expected = library.generate("The river runs", max_tokens=0, prompt_logprobs=0).prompt_logprobs
    scores = [entry["logprob"] for entry in record["prompt_logprobs"]]
    assert scores and scores == pytest.approx([entry.logprob for entry in expected], abs=1e-4)


def test_a_schema_can_come_from_a_file(cli, tiny_bundle, tmp_path):
    pytest.importorskip("llguidance")
    (tmp_path / "schema.json").write_text('{"enum": ["yes", "no"]}', encoding="utf-16")
    result = cli("generate", tiny_bundle, "Well?", "--json-schema", f"@{tmp_path / 'schema.json'}")
    assert json.loads(result.stdout) in ("yes", "no")


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_prompt_can_come_from_stdin(cli, tiny_bundle, library, encoding, newline):
    stdin = f"Grüß{newline}dich {newline}{newline}".encode(encoding)
    result = cli("generate", tiny_bundle, "--max-tokens", 8, stdin=stdin)
    assert text_of(result) == library.generate(user("Grüß\ndich"), max_tokens=8).text


def test_a_huge_prompt_is_refused_before_the_model_loads(cli):
    assert "over 32 MB" in cli("generate", "./absent", stdin=b"a" * 100_000_000, code=1).stderr


def test_an_overlong_prompt_names_the_context(cli, tiny_bundle):
    assert "context of 16" in cli("generate", tiny_bundle, "ab " * 20, "--max-context", 16, code=1).stderr


def test_trace_names_each_origin(cli, tiny_bundle):
    flags = ("--max-tokens", 120, "--speculate", "draft", "--draft-tokens", 2)
    output = cli("generate", tiny_bundle, "Hello", "--trace", *flags).stdout
    assert {"draft", "bonus", "corrected", "rejected"} <= set(re.findall(r"\[(\w+)\|", output))


def test_trace_puts_rejected_draft_tokens_before_their_replacement(library):
    rejected = library.tokenizer.encode("x\x1b")
    chunk = Chunk("ab", [1, 2], origins=["lookup", "corrected"], pieces=["a", "b"], rejected=rejected)
    assert traced(chunk, library.tokenizer, colour=False) == r"[lookup|a][rejected|x\x1b][corrected|b]"
    coloured = "\x1b[36ma\x1b[0m" + "\x1b[31m\x1b[9mx\\x1b\x1b[0m" + "\x1b[33mb\x1b[0m"
    assert traced(chunk, library.tokenizer, colour=True) == coloured


def test_compare_measures_against_unpadded_plain_decoding(cli, tiny_bundle, library, monkeypatch):
    calls, stream = [], Engine.stream
    expected = library.generate(user("Hello"), max_tokens=20).text

    def spy(engine, prompt, **options):
        calls.append((engine.reproducible, options.get("speculate")))
        return stream(engine, prompt, **options)

    monkeypatch.setattr(Engine, "stream", spy)
    result = cli("generate", tiny_bundle, "Hello", "--max-tokens", 20, "--draft-tokens", 2, "--compare")
    assert calls == [(library.reproducible, None), (False, "off")]
    assert text_of(result) == expected
    pattern = r"without speculation +([\d.]+) tokens/s\nwith speculation +([\d.]+) tokens/s +([\d.]+)x"
    plain, speculative, gain = map(float, re.search(pattern, result.stderr).groups())
    assert gain == pytest.approx(speculative / plain, rel=0.02, abs=0.01)


def test_input_keeps_the_order_and_survives_bad_lines(cli, tiny_bundle, library, tmp_path):
    lines = [
        '{"id": "long", "prompt": "one", "max_tokens": 60}',
        "",
        '{"prompt": "cut',
        '{"messages": [{"role": "user", "content": "two"}]}',
        '{"prompt": "three", "top_p": 9}',
        '{"prompt": "four", "colour": "red"}',
        '["five"]',
        '{"prompt": [5, 6], "logit_bias": {"40": 100}}',
        '{"prompt": null}',
    ]
    (tmp_path / "in.jsonl").write_bytes("\r\n".join(lines).encode("utf-16"))
    result = cli("generate", tiny_bundle, "--input", tmp_path / "in.jsonl", "--max-tokens", 3, code=1)
    records = {record["line"]: record for record in map(json.loads, result.stdout.splitlines())}
    assert list(records) == [1, 3, 4, 5, 6, 7, 8, 9]
    assert records[1]["id"] == "long"
    assert records[1]["text"] == library.generate(user("one"), max_tokens=60).text
    assert records[4]["text"] == library.generate(user("two"), max_tokens=3).text
    assert records[8]["token_ids"] == [40, 40, 40]
    for number, cause in {3: "not JSON", 5: "top_p", 6: "colour", 7: "object", 9: "either"}.items():
        assert cause in records[number]["error"]
        assert re.search(f"^Line {number}.*{cause}", result.stderr, re.MULTILINE)
    assert not re.search(r"Line \d+: Line", result.stderr)
    assert "5 of 8 lines failed" in result.stderr


def test_input_may_be_longer_than_the_queue(cli, tiny_bundle, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n' * 150)
    result = cli("generate", tiny_bundle, "--input", tmp_path / "in.jsonl", "--max-tokens", 2)
    assert [len(json.loads(line)["token_ids"]) for line in result.stdout.splitlines()] == [2] * 150


@pytest.fixture
def answers(cli, tiny_bundle, tmp_path):
    """The records that `--input` prints for a file of these bytes."""

    def run(data, code=0):
        (tmp_path / "in.jsonl").write_bytes(data)
        result = cli("generate", tiny_bundle, "--input", tmp_path / "in.jsonl", "--max-tokens", 3, code=code)
        return [json.loads(line) for line in result.stdout.splitlines()]

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_null_in_a_line_is_a_field_left_out(answers, library, encoding):
    line = {"id": None, "prompt": "Grüß\u2028dich", "messages": None, "max_tokens": None}
    [record] = answers(json.dumps(line, ensure_ascii=False).encode(encoding))
    assert record["token_ids"] == library.generate(user(line["prompt"]), max_tokens=3).token_ids
    assert record["id"] is None


def test_a_damaged_line_fails_alone(answers, monkeypatch):
    monkeypatch.setattr("specdec.cli.requests_file.MAX_LINE_CHARACTERS", 60)
    lines = [
        b'{"prompt": "caf\xe9"}',
        b'{"prompt": "%s"}' % (b"a" * 200),
        b'{"messages": [{"role": "usr", "content": "a"}]}',
        b'{"messages": [5, 6]}',
        b'{"prompt": "a"}'.ljust(60),
    ]
    *failed, good = answers(b"\n".join(lines), code=1)
    for record, cause in zip(failed, ["UTF-8", "over 60", "messages[0].role", "objects"], strict=True):
        assert cause in record["error"]
    assert (good["line"], len(good["token_ids"])) == (5, 3)


@pytest.mark.parametrize(
    "text",
    ["\n", json.dumps([{"prompt": "a"}] * 8, indent=2), '[{"prompt": "a"}]', '{\n  "prompt": "a"\n}'],
    ids=["empty", "indented array", "array", "indented object"],
)
def test_a_file_that_is_not_json_lines_gets_one_error_before_the_model_loads(cli, tmp_path, text):
    (tmp_path / "in.json").write_text(text)
    result = cli("generate", "./absent", "--input", tmp_path / "in.json", code=1)
    [error] = result.stderr.splitlines()
    assert "one object a line" in error


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/stdin")
def test_input_answers_a_line_before_the_next_is_written(spawn, tiny_bundle):
    process = spawn(
        "generate", tiny_bundle, "--input", "/dev/stdin", "--max-tokens", 2, stdin=subprocess.PIPE
    )
    watchdog = threading.Timer(60, process.kill)
    watchdog.daemon = True
    watchdog.start()
    for number in (1, 2):
        process.stdin.write(b'{"prompt": "a"}\n')
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["line"] == number
    process.stdin.close()
    assert process.wait() == 0
    watchdog.cancel()


def test_input_is_read_only_a_little_ahead():
    printed = 0

    def lines():
        for number in range(1000):
            assert number - printed <= 4 + 2  # besides the queue's, one is being printed and one put
            yield number

    with ThreadPoolExecutor(2) as pool:
        for record in _map_lazily(pool, str, lines(), ahead=4):
            assert record == str(printed)
            printed += 1
    assert printed == 1000


def test_chat_remembers_until_reset(cli, tiny_bundle, library):
    def answer(messages):
        return library.generate(messages, max_tokens=6).text

    first = answer(user("one"))
    second = answer([*user("one"), {"role": "assistant", "content": first}, *user("two")])
    assert second != answer(user("two"))
    result = cli("chat", tiny_bundle, "--max-tokens", 6, stdin="one\n\ntwo\n/reset\ntwo\n/exit\nthree\n")
    assert text_of(result) == "\n".join([first, second, answer(user("two"))])


def test_chat_goes_on_after_an_overlong_turn(cli, tiny_bundle, library):
    result = cli("chat", tiny_bundle, "--max-tokens", 6, stdin="ab " * 600 + "\none\n")
    assert "/reset" in result.stderr
    assert text_of(result) == library.generate(user("one"), max_tokens=6).text


def test_chat_on_a_terminal_goes_on_after_an_answer_that_fails_its_schema(cli, tiny_bundle, monkeypatch):
    terminal = SimpleNamespace(isatty=lambda: True)
    monkeypatch.setattr("specdec.cli.chat.sys", SimpleNamespace(stdin=terminal, stdout=terminal))
    flags = ("--json-schema", '{"const": "ab"}', "--stop", "b")
    assert cli("chat", tiny_bundle, *flags, stdin="one\ntwo\n").stderr.count("does not meet") == 2


def test_a_past_call_in_a_file_keeps_its_numbers(cli, tiny_bundle, tmp_path):
    arguments = '{"k": 0.12345678901234567890123456789}'
    call = '{"role": "assistant", "tool_calls": [{"name": "f", "arguments": %s}]}'
    lines = [f'{{"messages": [{call % given}]}}' for given in (arguments, json.dumps(arguments))]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    result = cli("generate", tiny_bundle, "--input", tmp_path / "in.jsonl", "--max-tokens", 0)
    as_object, as_text = (json.loads(line)["stats"]["prompt_tokens"] for line in result.stdout.splitlines())
    assert as_object == as_text


def test_reasoning_goes_to_stderr_and_calls_to_stdout(cli, tiny_bundle, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ tools }}{{ messages[0].content }}<think>")
    flags = ["--chat-template", template, "--tool-call-parser", "xml", "--reasoning-budget", 4]
    flags += ["--tools", '[{"name": "now"}]', "--tool-choice", "now"]
    whole = json.loads(cli("generate", tiny_bundle, "Hello", "--json", *flags).stdout)
    result = cli("generate", tiny_bundle, "Hello", *flags)
    assert "<function=now>" in whole["text"]
    assert whole["reasoning"]
    assert result.stderr.count(inert(whole["reasoning"])) == 1
    assert json.loads(result.stdout) | {"id": ""} == {"id": "", "name": "now", "arguments": "{}"}
