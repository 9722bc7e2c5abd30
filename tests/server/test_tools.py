"""The soak, the load test and the races in tools/, at a small size."""

import json

import pytest
from click.testing import CliRunner

from tools.benchmarks import agent_race, load, replay, typing_race
from tools.checks import soak
from tools.live_server import specdec_server


def test_a_short_soak_loses_and_crosses_nothing(tiny_bundle):
    with specdec_server(tiny_bundle, "--threads", 1, "--max-body-bytes", soak.BODY_LIMIT) as server:
        report = soak.soak(server, requests=120, clients=12, extra_batches=0)
    assert report["outcomes"] == {"answered": 84, "cancelled": 24, "refused": 12}
    assert report["faults"] == 0


def test_the_soak_sees_a_wrong_text(server):
    case = soak.Case("/v1/completions", {"prompt": "a", "temperature": 0}, ["someone else's answer"])
    assert soak.attempt(server, [case], 1) == "crossed"


@pytest.mark.parametrize(
    ("megabytes", "leaks", "batches"),
    [
        pytest.param(lambda n: 140, False, 4, id="flat"),
        pytest.param(lambda n: 150 - 16 * 0.4**n, False, 7, id="a long warm-up"),
        pytest.param(lambda n: 140 + 20 * (n >= 3), False, 4, id="one late step"),
        pytest.param(lambda n: 140 + 0.4 * n, True, 12, id="a leak of 1.6 kB a request"),
        pytest.param(lambda n: 150 - 16 * 0.4**n + 0.4 * n, True, 12, id="a leak under a warm-up"),
        pytest.param(lambda n: 140 + n - (n >= 3), True, 12, id="a leak that pauses"),
    ],
)
def test_the_soak_tells_warm_up_from_a_leak(megabytes, leaks, batches):
    memory = soak.run_until_warm(lambda n: int(megabytes(n) * 1e6), 250, soak.EXTRA_BATCHES)
    assert (soak.growth(memory, 250) > soak.MAX_BYTES_PER_REQUEST, len(memory)) == (leaks, batches)


def test_load_fills_every_row(tiny_bundle, tmp_path):
    prompts, output = tmp_path / "prompts.jsonl", tmp_path / "report.json"
    prompts.write_text(
        "\n".join(json.dumps({"category": "a", "turns": ["Name a river. " * n]}) for n in (1, 40))
    )
    flags = "--clients 1 --clients 2 --requests 2 --turns 1 --max-tokens 4 --context 256 --threads 1"
    flags += " --max-prompt-tokens 80 --history-tokens 100"
    result = CliRunner().invoke(
        load.main, [str(tiny_bundle), "--prompts", prompts, "--json", output, *flags.split()]
    )
    assert result.exit_code == 0, result.exception
    report = json.loads(output.read_text())
    levels = {name: list(row) for name, row in report["tokens_per_second"].items()}
    assert levels == {load.AUTO: ["1", "2"], load.OFF: ["1", "2"], load.PLAIN: ["1"], load.LIBRARY: ["1"]}
    assert report["prompts_kept"] == 1
    assert report["second_turn"]["cached_tokens"] >= 64
    assert len(report["ratios"]) == 5


def test_load_compares_with_the_peers_best_setting_at_each_level():
    speeds = {load.AUTO: {1: 30, 4: 60}, "llama-server, a": {1: 20, 4: 10}, "llama-server, b": {1: 10, 4: 80}}
    assert list(load.ratios(speeds, {}).values()) == pytest.approx([1.5, 0.75])


def test_the_agent_race_gives_speculation_on_and_off_the_same_work(tiny_bundle, monkeypatch):
    monkeypatch.setattr(agent_race, "RULES", "Edit.\n")
    monkeypatch.setattr(
        agent_race, "turns_about", lambda f: [agent_race.Turn(f.node.name, call) for call in (True, False)]
    )
    flags = "--clients 2 --edits 1 --map-characters 50 --max-tokens 5 --context 256 --threads 1"
    result = CliRunner().invoke(agent_race.main, [str(tiny_bundle), *flags.split()])
    assert result.exit_code == 0, result.exception
    off, on = ([cell.strip() for cell in line.split("|")[1:5]] for line in result.stdout.splitlines()[2:])
    assert (off[:2], on[:2]) == (["2", load.OFF], ["2", load.AUTO])
    assert off[3] == on[3] != "0"


def test_each_keystroke_of_the_typing_race_is_a_part_of_its_file():
    function = next(replay.functions())
    first, *keys = typing_race.keystrokes(function, "retyped", lines=2, pause=3)
    file = "".join(function.lines)
    assert len(keys) > 2 and all(key.rest and f"{key.above}{key.line}{key.rest}\n" in file for key in keys)
    assert first.above == f"{keys[-1].above}{keys[-1].line}{keys[-1].rest}\n"
    assert next(typing_race.keystrokes(function, "new", lines=2, pause=3)).above == keys[0].above
