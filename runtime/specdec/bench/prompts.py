"""The prompts of a benchmark: our own, or a file in Spec-Bench's form."""

import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from specdec.errors import InvalidRequest
from specdec.files import read_jsonl


@dataclass(frozen=True)
class Question:
    number: int
    """Its line in the file, or its place among our own."""
    task: str
    text: str


def load_questions(path: Path | None, tasks: Sequence[str] = (), limit: int | None = None) -> list[Question]:
    """At most `limit` for each of `tasks`. The tasks alternate, so a run cut short has some of each."""
    questions = _read(path) if path else _own()
    known = list(dict.fromkeys(question.task for question in questions))
    if unknown := [task for task in tasks if task not in known]:
        raise InvalidRequest(f"No prompt has the task {unknown[0]!r}. The tasks are {', '.join(known):.300}.")
    seen: Counter[str] = Counter()
    ranked = []
    for question in questions:
        seen[question.task] += 1
        if question.task in (tasks or known) and (limit is None or seen[question.task] <= limit):
            ranked.append((seen[question.task], question))
    return [question for _, question in sorted(ranked, key=lambda pair: pair[0])]


def _own() -> list[Question]:
    entries = tomllib.loads(files("specdec.bench").joinpath("prompts.toml").read_text("utf-8"))["prompt"]
    return [Question(number, entry["task"], entry["text"]) for number, entry in enumerate(entries, 1)]


def _read(path: Path) -> list[Question]:
    questions = []
    for number, entry in read_jsonl(path):
        match entry:
            case InvalidRequest():
                raise entry
            case {"turns": [str(text), *_]} if text and isinstance(
                task := entry.get("category", "other"), str
            ):
                questions.append(Question(number, task, text))
            case _:
                raise InvalidRequest(
                    f"Line {number} of {str(path)!r} is not a prompt. "
                    'Write {"category": "chat", "turns": ["Hello"]}.'
                )
    if not questions:
        raise InvalidRequest(f"{str(path)!r} has no prompts. Write one a line.")
    return questions
