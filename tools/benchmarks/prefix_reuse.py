"""What the prefix cache gains: after a restart, and for many chats that take turns.

python -m tools.benchmarks.prefix_reuse restart BUNDLE
python -m tools.benchmarks.prefix_reuse chats BUNDLE

The texts are made of the prompts of `specdec bench`.
"""

import os
import statistics
import tempfile
from pathlib import Path

import click

from specdec import Engine
from specdec.bench.prompts import load_questions
from specdec.bench.summary import table

TEXTS = [question.text for question in load_questions(None)]


@click.group(help=__doc__)
def main() -> None:
    """The commands follow."""


def text_of(engine: Engine, length: int) -> str:
    """Numbered notes, of about so many tokens."""
    notes = "\n\n".join(f"Note {number}: {text}" for number, text in enumerate(TEXTS * (1 + length // 1000)))
    return engine.tokenizer.decode(engine.tokenizer.encode(notes, add_special_tokens=False)[:length])


def drop_from_page_cache(folder: str) -> None:
    """So that the files come from the disk, as after a reboot."""
    for path in Path(folder).rglob("*.block"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@main.command()
@click.argument("bundle")
@click.option("--tokens", default=4000, show_default=True)
@click.option("--turns", default=3, show_default=True)
def restart(bundle: str, tokens: int, turns: int) -> None:
    """Time the first token of a new engine: with no folder, with an empty one, and with a filled one."""
    seconds: dict[str, list[float]] = {}
    answers = set()
    for _ in range(turns):
        with tempfile.TemporaryDirectory() as folder:
            for case in ("cold, no folder", "cold, saving", "restarted", "restarted, files not in memory"):
                saves = case != "cold, no folder"
                if case.endswith("not in memory"):
                    drop_from_page_cache(folder)
                with Engine.load(
                    bundle,
                    prefix_cache_dir=folder if saves else None,
                    prefix_cache_size=1 << 35 if saves else None,
                ) as engine:
                    chat = [{"role": "user", "content": text_of(engine, tokens)}]
                    result = engine.generate(chat, max_tokens=8, temperature=0)
                seconds.setdefault(case, []).append(result.stats.time_to_first_token)
                answers.add(tuple(result.token_ids))
    lines = []
    for case, times in seconds.items():
        ratios = [time / cold for time, cold in zip(times, seconds["cold, no folder"], strict=True)]
        lines.append([case, f"{statistics.median(times):.2f}", f"{statistics.median(ratios):.3f}x"])
    print(table([f"{result.stats.prompt_tokens} tokens", "first token, s", "against cold"], lines, labels=1))
    print(f"{result.stats.cached_tokens} tokens came from disk. Different answers: {len(answers)}.")


@main.command()
@click.argument("bundle")
@click.option("--chats", "count", default=32, show_default=True)
@click.option("--system-tokens", default=1000, show_default=True)
@click.option("--turns", default=3, show_default=True)
def chats(bundle: str, count: int, system_tokens: int, turns: int) -> None:
    """Let chats over one system prompt take turns, and count the prompt tokens that are reused."""
    lines = []
    with Engine.load(bundle) as engine:
        histories = [[{"role": "system", "content": text_of(engine, system_tokens)}] for _ in range(count)]
        for turn in range(turns):
            all_stats = []
            for number, history in enumerate(histories):
                question = TEXTS[(number + 7 * turn) % len(TEXTS)][:160]
                history.append({"role": "user", "content": f"Customer {number} asks: {question}"})
                result = engine.generate(history, max_tokens=24, temperature=0)
                history.append({"role": "assistant", "content": result.text})
                all_stats.append(result.stats)
            reused = sum(s.cached_tokens for s in all_stats) / sum(s.prompt_tokens for s in all_stats)
            least = min(s.cached_tokens / s.prompt_tokens for s in all_stats)
            first_token = statistics.median(s.time_to_first_token for s in all_stats)
            lines.append([str(turn + 1), f"{reused:.1%}", f"{least:.1%}", f"{first_token:.2f}"])
    print(table(["turn", "reused", "in the worst chat", "first token, s"], lines, labels=1))


if __name__ == "__main__":
    main()
