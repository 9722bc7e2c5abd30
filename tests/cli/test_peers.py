"""The parts of tools/peers that need no peer."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from tools.peers.quality import divergence

ROOT = Path(__file__).parents[2]


def peers(*arguments, code=0):
    command = [sys.executable, "-m", "tools.peers", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done


def record(mode, question, seconds):
    timing = {"token_ids": [7] * 21, "time_to_first_token": seconds / 4, "decode_seconds": seconds}
    return json.dumps(
        {"mode": mode, "task": "a<b", "question": question, "prompt_tokens": 3, "timing": timing}
    )


@pytest.fixture
def work(tiny_bundle, tmp_path):
    paths = {"folder": tmp_path, "python": sys.executable, "llama_bin": tmp_path}
    paths |= {role: tiny_bundle.parent / role for role in ("target", "draft")}
    (tmp_path / "peers.json").write_text(json.dumps(paths, default=str))
    return tmp_path


def test_a_cut_run_is_reported_on_its_whole_prompts(tmp_path):
    lines = [record("specdec", 1, 1.0), record("llama:lookup", 1, 2.0), record("specdec", 2, 50.0)]
    (tmp_path / "runs.jsonl").write_text("\n".join(lines))
    output = peers("report", tmp_path / "runs.jsonl", "--chart", tmp_path / "chart.svg").stdout
    rows = [line.replace("|", " ").split() for line in output.splitlines() if "overall" in line]
    speeds, first_token, whole_request = (row[2:] for row in rows)
    assert speeds == ["20.0", "10.0", "2.00x"]
    assert first_token == ["0.250", "0.500", "0.50x"]
    assert whole_request == ["16.8", "8.4", "2.00x"]
    chart = ElementTree.parse(tmp_path / "chart.svg").getroot()
    ours, theirs = (float(bar.get("height")) for bar in chart.findall("{*}rect")[-2:])
    assert ours == 2 * theirs
    assert "a<b" in chart.itertext()


def test_a_run_resumes_and_never_overwrites(work, tiny_bundle):
    out = work / "runs.jsonl"
    command = (
        "run",
        work,
        tiny_bundle,
        "-o",
        out,
        "-c",
        "off",
        "-c",
        "specdec",
        "--max-tokens",
        4,
        "--task=chat",
    )
    peers(*command)
    assert "--resume" in peers(*command, code=1).stderr
    peers(*command, "--task=math", "--resume", "--pad-to=300")
    runs = [json.loads(line) for line in out.read_text().splitlines()]
    assert [run["task"] for run in runs] == ["chat", "chat", "math", "math"]
    assert runs[0]["prompt_tokens"] < 200 and 295 < runs[2]["prompt_tokens"] < 305
    assert runs[0]["timing"]["token_ids"] == runs[1]["timing"]["token_ids"]


def test_another_draft_and_the_8_bit_cache_take_their_turns(work, tiny_bundle, tiny_int8_bundle):
    contenders = ("-c", "specdec", "-c", "specdec-int8-cache", "--distilled", tiny_int8_bundle)
    options = ("-o", work / "runs.jsonl", "--max-tokens=4", "--task=chat")
    output = peers("run", work, tiny_bundle, *contenders, *options).stdout
    assert "specdec-distilled / specdec " in output and "specdec-int8-cache / specdec " in output


def test_an_untuned_peer_is_refused(work, tiny_bundle):
    assert "tools.peers tune" in peers("run", work, tiny_bundle, "-o", work / "runs.jsonl", code=1).stderr


def test_kl_runs_from_the_reference_to_the_model():
    reference, model = np.log([[0.75, 0.25], [0.1, 0.9]]), np.log([[0.4, 0.6], [0.1, 0.9]]) + 7
    kl = 0.75 * np.log(0.75 / 0.4) + 0.25 * np.log(0.25 / 0.6)
    assert divergence(reference, model) == pytest.approx((kl / 2, 0.5))
