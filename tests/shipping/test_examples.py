"""The programs in examples/, each run from another folder on the tiny bundle."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import tiny
from specdec import Engine, InvalidAnswer

EXAMPLES = Path(__file__).parents[2] / "examples"
TOO_LONG = "tide " * 2 * tiny.CONTEXT


@pytest.fixture(scope="module")
def engine(tiny_bundle):
    with Engine.load(tiny_bundle) as engine:
        yield engine


def run(program, *arguments, stdin="", code=0):
    command = [sys.executable, program, *arguments]
    done = subprocess.run(command, input=stdin.encode(), capture_output=True, timeout=120)
    assert done.returncode == code, done.stderr
    return (done.stderr if code else done.stdout).decode()


def test_the_application_finds_the_bundle_beside_it(tiny_bundle, engine, tmp_path):
    program = shutil.copy(EXAMPLES / "app/main.py", tmp_path)
    assert "is not a folder" in run(program, "Hello", code=1)
    shutil.copytree(tiny_bundle, tmp_path / "bundle")
    expected = engine.generate([{"role": "user", "content": "Hello"}], max_tokens=12).content
    assert run(program, "Hello", "--max-tokens=12").rstrip("\r\n") == expected.rstrip("\r\n")
    assert run(program, "Hello", "--regex=yes|no").strip() in ("yes", "no")


def test_the_editor_answers_each_line_and_survives_bad_ones(tiny_bundle, engine):
    good = json.dumps({"instruction": "Shorten it.", "text": "The tide is high."})
    lines = ["{", json.dumps({"instruction": "Shorten it.", "text": TOO_LONG}), good]
    output = run(EXAMPLES / "edit.py", tiny_bundle, "--max-tokens=12", stdin="\n".join(lines))
    malformed, too_long, reply = map(json.loads, output.splitlines())
    assert "JSON object" in malformed["error"] and "context" in too_long["error"]
    content = "Shorten it. Reply with the whole new text only.\n\nThe tide is high."
    plain = engine.generate([{"role": "user", "content": content}], max_tokens=12, speculate="off")
    assert (reply["text"], reply["complete"]) == (plain.content, plain.finish_reason == "stop")


def test_a_line_that_is_too_long_loses_no_other(tiny_bundle, tmp_path):
    (tmp_path / "messages.txt").write_text(f"It leaks.\n{TOO_LONG}\nIt is late.\n", encoding="utf-8")
    output = run(EXAMPLES / "extract.py", tiny_bundle, tmp_path / "messages.txt", "--max-tokens=300")
    first, second, third = map(json.loads, output.splitlines())
    assert second["line"] == 2 and "context" in second["error"]
    schema = runpy.run_path(str(EXAMPLES / "extract.py"))["SCHEMA"]
    for each in (first, third):
        jsonschema.validate(each["fields"], schema)


def test_a_line_that_fails_as_it_runs_loses_no_other(engine, monkeypatch):
    generate_batch = engine.generate_batch

    def failing_first(prompts, **options):
        error = InvalidAnswer("It misses its schema.")
        error.results = [error, *generate_batch(prompts, **options)[1:]]
        raise error

    monkeypatch.setattr(engine, "generate_batch", failing_first)
    extract = runpy.run_path(str(EXAMPLES / "extract.py"))["extract"]
    first, second = extract(engine, ["It leaks.", "It is late."], 300)
    assert first == {"error": "It misses its schema."} and "fields" in second
