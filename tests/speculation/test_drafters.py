"""The interface of a drafter, and the manual's example of one."""

import re
from pathlib import Path

import pytest

from scripted import Loop, ScriptedModel, reciting
from specdec import Engine, InvalidRequest
from specdec.speculation.drafters import DRAFTERS
from specdec.speculation.proposal import Drafter, Offer


class Counting(Drafter):
    """Counts on from the last token, and keeps what it is told."""

    def __init__(self):
        self.budgets, self.outcomes, self.released = [], [], []

    def propose(self, sequences, budgets):
        self.budgets += [(len(budget.guesses), budget.length) for budget in budgets]
        lasts = [sequence.tokens[-1] for sequence in sequences]
        return [
            [Offer("counting", last + 1 + n, "any", 0.9) for n in range(b.length)]
            for last, b in zip(lasts, budgets, strict=True)
        ]

    def on_verified(self, outcome):
        tokens = [choice.token for choice in outcome.choices]
        self.outcomes.append((tokens, outcome.accepted))

    def release(self, sequence):
        self.released.append(sequence)


def loop_with(drafter, monkeypatch):
    monkeypatch.setitem(DRAFTERS, "counting", lambda _: drafter)
    return Loop(ScriptedModel(reciting([0, 1, 2, 3, 7, 8, 9, 10, 11], 16), 16))


def test_a_drafter_proposes_a_whole_draft_at_once_and_hears_the_outcome(monkeypatch):
    drafter = Counting()
    loop = loop_with(drafter, monkeypatch)
    request = loop.submit([0], max_tokens=8, speculate="counting", draft_tokens=3)
    loop.drain()
    assert drafter.budgets == [(0, 3), (0, 3)]
    assert drafter.outcomes == [([1], 0), ([2, 3, 7], 2), ([8, 9, 10, 11], 3)]
    assert request.sequence in drafter.released and request.outcome.stats.accepted_by == {"counting": 5}


@pytest.mark.parametrize("method", ["propose", "on_verified", "release"])
def test_a_drafter_that_raises_fails_no_request(monkeypatch, caplog, method):
    drafter = Counting()
    setattr(drafter, method, lambda *_: 1 / 0)
    assert loop_with(drafter, monkeypatch).generate([0], max_tokens=6).token_ids == [1, 2, 3, 7, 8, 9]
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


def test_the_manuals_drafter_is_one_file_and_one_line(tiny_bundle, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
    (file,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (line,) = re.findall(r'`("echo": .*?)`', page)
    exec(file, namespace := {})
    with (
        Engine.load(tiny_bundle, threads=1) as engine,
        pytest.raises(InvalidRequest, match="speculate must be"),
    ):
        engine.generate("Hi", speculate="echo")
    monkeypatch.setitem(DRAFTERS, "echo", eval(f"{{{line}}}", namespace)["echo"])
    with Engine.load(tiny_bundle, threads=1) as engine:
        result = engine.generate("Hi", max_tokens=9, logit_bias={7: 100}, speculate="echo", draft_tokens=3)
    assert (result.token_ids, result.stats.accepted_by) == ([7] * 9, {"echo": 6})
