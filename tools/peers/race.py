"""Tuning the peers, and the run in which all contenders take turns."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import click
from tqdm import tqdm

from specdec.bench.presets import GREEDY, SEEDED, TOP_P
from specdec.bench.prompts import Question
from specdec.bench.summary import speed
from specdec.bench.turns import WARM_UP, Contender, Mode, Run, Timing, take_turns
from specdec.bench.worker import Worker
from specdec.bundle import Bundle
from specdec.files import read_jsonl
from specdec.options import RequestOptions
from specdec.tokenizer import Tokenizer

from . import genai, llama, openvino
from .piped import piped
from .workshop import Workshop

Start = Callable[[Workshop, str, str, int, int], AbstractContextManager[Contender]]
PEERS: dict[str, Start] = {"openvino": openvino.start, "genai": genai.start, "llama": llama.start}
SETTINGS = {"openvino": list(openvino.SETTINGS), "genai": list(genai.SETTINGS), "llama": list(llama.SETTINGS)}
WITHOUT_DRAFT = ["plain", "lookup"]
"""The settings of any peer that need no draft model."""

BASELINE = "baseline"
DISTILLED = "specdec-distilled"


class Ours(NamedTuple):
    options: RequestOptions
    reproducible: bool = True
    kv_cache_dtype: str = "auto"


OURS = {
    "plain": Ours(GREEDY | {"speculate": "off"}, reproducible=False),
    "plain-sampled": Ours(TOP_P | {"speculate": "off"}, reproducible=False),
    "off": Ours(GREEDY | {"speculate": "off"}),
    "specdec": Ours(GREEDY),
    DISTILLED: Ours(GREEDY),
    "specdec-int8-cache": Ours(GREEDY, kv_cache_dtype="int8"),
    "specdec-fixed": Ours(GREEDY | {"speculate": "draft", "draft_tokens": 4}),
    "specdec-sampled": Ours(TOP_P),
    "specdec-seeded": Ours(SEEDED),
}
CONTENDERS = [*OURS, BASELINE, *PEERS, *(f"{peer}:{setting}" for peer in PEERS for setting in SETTINGS[peer])]


@dataclass(frozen=True)
class Race:
    shop: Workshop
    precision: str
    threads: int
    max_tokens: int
    questions: Sequence[Question]
    baseline: tuple[Path, Path] | None = None
    """The Python of another installation of specdec, and a bundle for it."""
    distilled: Path | None = None

    def tune(self, peer: str, settings: Sequence[str]) -> None:
        """Let a peer's settings take turns, and record each one's speed."""
        names = [f"{peer}:{setting}" for setting in settings]
        runs = self.run(names, None, self.shop.folder / f"tuning-{peer}-{self.precision}.jsonl", resume=False)
        speeds = {name: speed([run.timing for run in runs if run.mode == name]) or 0.0 for name in names}
        self._tuned(peer).write_text(json.dumps(speeds), encoding="utf-8")
        for name in sorted(speeds, key=speeds.__getitem__, reverse=True):
            click.echo(f"{name:24} {speeds[name]:6.1f} tokens/s", err=True)

    def best(self, name: str) -> str:
        """A bare peer's name stands for its fastest setting."""
        if name not in PEERS:
            return name
        if not self._tuned(name).exists():
            raise click.ClickException(
                f"{name} is not tuned for {self.precision} on {self.threads} threads. "
                f"Run `python -m tools.peers tune`, or name a setting, as in {name}:plain."
            )
        speeds: dict[str, float] = json.loads(self._tuned(name).read_bytes())
        return max(speeds, key=speeds.__getitem__)

    def run(self, names: Sequence[str], bundle: Path | None, out: Path, resume: bool) -> list[Run]:
        """Each run is written as it ends. `resume` passes over the prompts that `out` has in full."""
        done = {(run.question, run.mode) for run in read_runs(out)} if resume else set()
        tokenizer = Tokenizer.load(self.shop.target)
        prompts = [
            (question, user_turn(tokenizer, question.text))
            for question in self.questions
            if not all((question.number, name) in done for name in names)
        ]
        if not prompts:
            return read_runs(out)
        context = max(len(ids) for _, ids in prompts) + self.max_tokens + 256
        with ExitStack() as stack:
            contenders = self._start(stack, names, bundle, context)
            file = stack.enter_context(out.open("a" if resume else "w", encoding="utf-8"))
            turns = take_turns(contenders, prompts, self.max_tokens, user_turn(tokenizer, WARM_UP))
            for run in tqdm(turns, total=len(prompts) * len(names), unit="run", disable=None):
                print(json.dumps(dataclasses.asdict(run)), file=file, flush=True)
        return read_runs(out)

    def _start(
        self, stack: ExitStack, names: Sequence[str], bundle: Path | None, context: int
    ) -> dict[str, Contender]:
        workers: dict[object, Worker] = {}
        contenders: dict[str, Contender] = {}
        for name in names:
            click.echo(f"Loading {name}...", err=True)
            if name in OURS:
                options, reproducible, cache = OURS[name]
                folder = str(self.distilled if name == DISTILLED else bundle)
                engine = (folder, reproducible, cache)
                if engine not in workers:
                    load = {"provider": "cpu", "threads": self.threads}
                    load |= {"reproducible": reproducible, "kv_cache_dtype": cache}
                    workers[engine] = stack.enter_context(Worker(folder, load))
                contenders[name] = Mode(workers[engine], dict(options))
            elif name == BASELINE and self.baseline:
                python, its_bundle = self.baseline
                process = piped("The baseline", python, "baseline_worker.py", its_bundle, self.threads)
                contenders[name] = stack.enter_context(process)
            else:
                peer, setting = name.split(":")
                started = PEERS[peer](self.shop, self.precision, setting, self.threads, context)
                contenders[name] = stack.enter_context(started)
        return contenders

    def _tuned(self, peer: str) -> Path:
        return self.shop.folder / f"tuned-{peer}-{self.precision}-{self.threads}.json"


def user_turn(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode_chat([{"role": "user", "content": text}])


def lengthen(question: Question, others: Sequence[Question], tokenizer: Tokenizer, length: int) -> Question:
    """Put other tasks' prompts before a question. Repeating one text would favour prompt lookup."""
    missing = length - len(user_turn(tokenizer, question.text))
    filler = tokenizer.encode("\n\n".join(other.text for other in others if other.task != question.task))
    if missing > len(filler):
        raise click.ClickException(f"The prompts hold too little text to make one of {length} tokens.")
    text = f"{tokenizer.decode(filler[:missing])}\n\n{question.text}" if missing > 0 else question.text
    return dataclasses.replace(question, text=text)


def precision_of(bundle: Path) -> str:
    """The peers run at the bundle's precision, so that like is compared with like."""
    for variant in Bundle.open(bundle).manifest.target.variants:
        if variant.provider == "cpu":
            return variant.precision
    raise click.ClickException(f"{bundle} has no graph for the CPU. Export it with --provider cpu.")


def read_runs(path: Path) -> list[Run]:
    """The last record of each prompt and contender: a resumed run repeats the prompt at which it was cut."""
    runs = {}
    for number, record in read_jsonl(path):
        try:
            run = Run(**record | {"timing": Timing(**record["timing"])})
        except (KeyError, TypeError):
            raise click.ClickException(f"Line {number} of {path} is not a run. Delete that line.") from None
        runs[run.question, run.mode] = run
    return list(runs.values())
