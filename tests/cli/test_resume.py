"""`generate --input --output`, which goes on where a run was cut."""

import json
import time

import pytest


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in.jsonl").write_text(
        "".join(json.dumps({"prompt": f"Line {n}"}) + "\n\n" for n in range(6))
    )
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


@pytest.fixture
def run(cli, tiny_bundle, files):
    return lambda *flags, **more: cli(
        "generate", tiny_bundle, "--input", files[0], "-o", files[1], "--max-tokens=4", *flags, **more
    )


def answers(path):
    return [
        (record["line"], record.get("token_ids")) for record in map(json.loads, path.read_text().splitlines())
    ]


def test_a_run_that_is_cut_anywhere_goes_on_and_repeats_nothing(run, files):
    run()
    whole, expected = files[1].read_bytes(), answers(files[1])
    third = whole.index(b'{"line": 5')
    for size in (0, 4, third, third + 50, len(whole) - 1, len(whole)):
        files[1].write_bytes(whole[:size])
        run("--max-sequences=2")
        assert answers(files[1]) == expected
        assert (
            files[1].read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])
        )  # with the old timings


def test_a_killed_process(spawn, run, tiny_bundle, files):
    with files[0].open("a") as file:
        file.write('{"prompt": "More"}\n' * 300)
    process = spawn(
        "generate", tiny_bundle, "--input", files[0], "-o", files[1], "--max-tokens=4", "--max-sequences=1"
    )
    while not (files[1].exists() and files[1].stat().st_size) and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    process.wait()
    assert "Going on after" in run().stderr
    assert [line for line, _ in answers(files[1])] == [1, 3, 5, 7, 9, 11, *range(13, 313)]


def test_a_file_of_another_run_is_left_as_it_is(run, files):
    run()
    whole = files[1].read_bytes()
    assert "Answer 1 in" in run("--seed=1", code=1).stderr
    files[0].write_text(files[0].read_text().replace("Line 2", "Line two"))
    assert "Answer 3 in" in run(code=1).stderr and files[1].read_bytes() == whole
    for text in ("My notes", files[0].read_text()):
        files[1].write_text(text)
        assert "no answer of an earlier run" in run(code=1).stderr and files[1].read_text() == text


def test_an_earlier_failure_still_counts(run, files):
    files[0].write_text('{"prompt": 1}\n{"prompt": "a"}\n')
    assert "1 of 2 lines failed" in run(code=1).stderr and "1 of 2 lines failed" in run(code=1).stderr
