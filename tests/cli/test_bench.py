import json

import pytest

import tiny
from specdec import InvalidRequest
from specdec.bench import turns
from specdec.bench.prompts import Question, load_questions
from specdec.bench.summary import choose_draft, complete, differing, summarise, summarise_drafters
from specdec.bench.turns import DraftCounts, Run, Timing, take_turns
from specdec.speculation.drafters import DRAFTERS


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(turns, "SETTLE_SECONDS", 0)


@pytest.fixture
def prompts(tmp_path):
    entries = [("qa", "Why?"), ("qa", "How?"), ("long", "ab " * 600), ("chat", "Hello")]
    path = tmp_path / "prompts.jsonl"
    lines = [json.dumps({"category": task, "turns": [text, "unused"]}) for task, text in entries]
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")
    return path


def run(mode, question, tokens, seconds, task="qa", **more):
    return Run(mode, task, question, 5, Timing(list(tokens), 0.5 * question, seconds, **more))


def test_the_order_rotates_and_the_warm_up_is_not_counted():
    calls = []

    class Scripted:
        def run(self, prompt, max_tokens):
            calls.append(prompt[0])
            return Timing(prompt, 0, 0)

    prompts = [(Question(number, "qa", ""), [number]) for number in (1, 2, 3, 4)]
    runs = list(take_turns(dict.fromkeys("abc", Scripted()), prompts, 8, warm_up=[9]))
    assert "".join(run.mode for run in runs) == "abc" + "bca" + "cab" + "abc"
    assert calls == [9] * 3 + [run.question for run in runs]


def test_rates_are_totals_over_totals():
    runs = [
        run("plain", 1, range(11), 1.0, rounds=11),
        run("auto", 1, range(11), 0.25, rounds=4, drafted=10, accepted=7, peak_memory=5),
        run("plain", 2, range(31), 3.0, task="chat", rounds=31),
        run("auto", 2, range(31), 1.75, task="chat", rounds=17, drafted=32, accepted=14, peak_memory=9),
    ]
    rows = {(row.task, row.mode): row for row in summarise(runs, ["plain", "auto"], "plain")}
    assert rows["qa", "auto"].speed_up == 4
    overall = rows["overall", "auto"]
    assert (overall.tokens_per_second, overall.speed_up, overall.tokens_per_round) == (20, 2, 2)
    assert (overall.acceptance, overall.time_to_first_token, overall.peak_memory) == (0.5, 0.75, 9)
    assert rows["overall", "plain"].acceptance is None


def test_each_drafter_has_its_own_rates():
    runs = [
        run("off", 1, range(10), 1),
        run(
            "auto",
            1,
            range(10),
            1,
            guesses={"lookup": DraftCounts(6, 1, 2, 1), "new": DraftCounts(4, 3, 0, 0)},
        ),
        run("auto", 2, range(10), 1, guesses={"lookup": DraftCounts(4, 3, 3, 3)}),
    ]
    assert [
        (row.mode, row.drafter, row.acceptance, row.first_acceptance, row.share_of_tokens)
        for row in summarise_drafters(runs, ["off", "auto"])
    ] == [("auto", "lookup", 0.4, 0.8, 0.2), ("auto", "new", 0.75, None, 0.15)]


def test_the_modes_come_from_the_registry(cli, tiny_bundle, monkeypatch):
    monkeypatch.setitem(DRAFTERS, "new", lambda _: None)
    refusal = cli("bench", tiny_bundle, "--mode=prediction", code=2).stderr
    assert "draft, head, lookup, new, auto" in refusal
    assert "No bundle given has the drafter 'new'" in cli("bench", tiny_bundle, "--mode=new", code=1).stderr


def test_an_answer_of_one_token_has_no_speed():
    assert summarise([run("plain", 1, [2], 0.0)], ["plain"], "plain")[0].tokens_per_second is None


def test_other_tokens_and_unfinished_prompts_are_noticed():
    runs = [run("off", 1, [1], 1), run("auto", 1, [1], 1), run("off", 2, [1], 1), run("auto", 2, [3], 1)]
    assert differing(runs, "auto", "off") == [2]
    assert complete([*runs, run("off", 3, [1], 1)], ["off", "auto"]) == runs


@pytest.mark.parametrize(("lookup", "keep"), [(20, "b"), (29.9, None), (40, None)])
def test_a_draft_must_clearly_beat_lookup(lookup, keep):
    verdict = choose_draft({"a": 25, "b": 30}, lookup)
    assert (verdict.keep, verdict.best, verdict.gain) == (keep, "b", 30 / lookup)


def test_tasks_alternate_and_can_be_chosen(prompts):
    assert [question.number for question in load_questions(prompts)] == [1, 3, 4, 2]
    assert [question.text for question in load_questions(prompts, ["qa", "chat"], 1)] == ["Why?", "Hello"]


@pytest.mark.parametrize(
    "line", ["{", '{"turns": "text"}', '{"turns": []}', '{"turns": ["a"], "category": []}']
)
def test_a_bad_prompt_is_named_by_its_line(tmp_path, line):
    (tmp_path / "p.jsonl").write_text('{"turns": ["fine"]}\n\n' + line)
    with pytest.raises(InvalidRequest, match="Line 3"):
        load_questions(tmp_path / "p.jsonl")


def test_bench_runs_every_mode(cli, tiny_bundle, library, prompts):
    modes = ["plain", "off", "draft", "lookup", "auto"]
    flags = [f"--mode={mode}" for mode in modes] + ["--max-tokens=16", "--draft-tokens=2", "--json"]
    result = cli("bench", tiny_bundle, "--prompts", prompts, "--temperature", 0.7, "--seed", 1, *flags)
    report = json.loads(result.stdout)
    assert "Skipped prompt 3" in result.stderr
    assert report["differing_prompts"] == {"lookup": [], "draft": [], "auto": []}
    rows = {row["mode"]: row for row in report["summary"] if row["task"] == "overall"}
    assert list(rows) == modes
    assert (rows["plain"]["speed_up"], rows["plain"]["tokens_per_round"], rows["plain"]["prompts"]) == (
        1,
        1,
        3,
    )
    assert rows["draft"]["tokens_per_round"] > 1
    (alone,) = [row for row in report["drafters"] if row["mode"] == "draft"]
    assert (alone["drafter"], alone["acceptance"]) == ("draft", rows["draft"]["acceptance"])
    assert alone["drafted"] / 2 <= alone["first_drafted"] < alone["drafted"]
    expected = library.generate([{"role": "user", "content": "Why?"}], max_tokens=16, temperature=0.7, seed=1)
    timing = next(run["timing"] for run in report["runs"] if (run["mode"], run["question"]) == ("auto", 1))
    assert timing["token_ids"] == expected.token_ids


def test_bench_prints_a_table_on_its_own_prompts(cli, tiny_bundle):
    # Left to itself, the planner may time a tiny draft as no gain, and the drafters' table would be missing.
    flags = ("--task=chat", "--task=math", "--max-tokens=8", "--draft-tokens=2")
    output = cli("bench", tiny_bundle, *flags).stdout
    rows = [[cell.strip() for cell in line.split("|")[1:3]] for line in output.splitlines() if "|" in line]
    modes = ("plain", "off", "draft", "lookup", "auto")
    expected = [[task, mode] for task in ("chat", "math", "overall") for mode in modes]
    assert rows[2:17] == expected and rows[17] == ["mode", "drafter"]
    assert "auto gave the same tokens as off on 2 of 2 prompts." in output
    assert "the speed of lookup alone" in output


def test_bench_compares_drafts_of_one_target(cli, tiny_bundle, prompts, tmp_path):
    from specdec_export import export_bundle

    useless, other = tiny.checkpoint(tmp_path / "useless", seed=7), tmp_path / "other"
    export_bundle(tiny_bundle.parent / "target", other, draft=useless, providers="cpu", precision="fp32")
    flags = ("--mode=lookup", "--mode=draft", "--draft-tokens=2", "--max-tokens=24", "--json")
    report = json.loads(cli("bench", tiny_bundle, other, "--prompts", prompts, *flags).stdout)
    rows = {row["mode"]: row for row in report["summary"] if row["task"] == "overall"}
    good, bad = f"draft {tiny_bundle}", f"draft {other}"
    assert rows[good]["acceptance"] > rows[bad]["acceptance"]
    assert report["verdict"]["best"] == max(good, bad, key=lambda mode: rows[mode]["tokens_per_second"])


def test_bench_refuses_bundles_with_different_targets(cli, tiny_bundle, tiny_int8_bundle):
    assert "same target" in cli("bench", tiny_bundle, tiny_int8_bundle, "--mode=auto", code=1).stderr


def test_ctrl_c_keeps_the_prompts_that_are_done(cli, tiny_bundle, prompts, monkeypatch):
    calls, real = [], turns.Mode.run

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 6:  # two warm-ups, the first prompt twice, and half of the second
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(turns.Mode, "run", interrupted)
    result = cli(
        "bench", tiny_bundle, "--prompts", prompts, "--mode=off", "--mode=auto", "--max-tokens=4", "--json"
    )
    assert [run["question"] for run in json.loads(result.stdout)["runs"]] == [1, 1]
    assert "cover 1 of 3 prompts" in result.stderr
