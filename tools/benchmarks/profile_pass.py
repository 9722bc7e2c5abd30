"""What a pass costs at each width, against the time that it takes to read the model's weights.

python -m tools.benchmarks.profile_pass BUNDLE [--draft] [--int8-cache]

Passes and reads take turns, with as many threads. A small model's weights may fit the processor's cache, so
each of a draft's turns follows one of its own kind, as its steps do in a round.
"""

import ctypes
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import click
import numpy as np

from specdec import backend
from specdec.bench.prompts import load_questions
from specdec.bench.summary import table
from specdec.bench.turns import SETTLE_SECONDS
from specdec.bundle import Bundle
from specdec.kv_cache import Scorer, SequenceInput
from specdec.model import Floats
from specdec.tokenizer import Tokenizer
from tools.peers.quality import divergence

WIDTHS = (1, 2, 4, 6, 8, 12, 16, 24)
CONTEXTS = (200, 4000)
TURNS = 9
COMPARED = 256
"""The logits of a context's last so many positions are compared between the caches."""


@contextmanager
def reader(weights: Path) -> Iterator[Callable[[], object]]:
    """A function that reads the whole file from memory with all threads, and does nothing else."""
    threads = backend.default_threads()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(threads) as pool:
        source, library = Path(__file__).with_name("read_memory.c"), f"{folder}/read_memory.so"
        flags = ["-O2", "-Wall", "-Werror", "-shared", "-fPIC", str(source), "-o", library]
        subprocess.run([sys.executable, "-m", "ziglang", "cc", *flags], check=True)
        read = ctypes.CDLL(library).read_memory
        read.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        parts = np.array_split(np.memmap(weights, np.uint8, "r"), threads)
        yield lambda: list(pool.map(lambda part: read(part.ctypes.data, part.size), parts))


def seconds(function: Callable[[], object], warm: bool) -> float:
    time.sleep(SETTLE_SECONDS)
    if warm:
        function()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def read_on(scorer: Scorer[backend.ModelRunner], text: list[int], start: int, end: int) -> Floats:
    """Bring the cache from `start` to `end`, and return the logits of the last positions."""
    first = max(start, end - COMPARED)
    scorer.prefill(0, text[start:first], start)
    logits = []
    for position in range(first, end, scorer.model.max_logits):
        tokens = text[position : min(end, position + scorer.model.max_logits)]
        scores = scorer.forward([SequenceInput(0, position, tokens, len(tokens))])
        logits += [np.array(scores.logits(index)) for index in range(len(tokens))]
    return np.stack(logits)


@click.command(help=__doc__)
@click.argument("path", metavar="BUNDLE", type=Path)
@click.option("--draft", is_flag=True, help="Profile the draft model, not the target.")
@click.option("--int8-cache", is_flag=True, help="Also time the cache in 8 bits, and give its KL.")
@click.option("--prompts", type=Path, help="The text, in Spec-Bench's form. Default: that of specdec bench.")
def main(path: Path, draft: bool, int8_cache: bool, prompts: Path | None) -> None:
    bundle, cpu = Bundle.open(path), backend.choose_provider("cpu")
    entry = bundle.manifest.draft if draft else bundle.manifest.target
    if entry is None:
        raise click.ClickException(f"{path} has no draft model. Leave --draft out.")
    files = bundle.files_of(backend.pick_variant(entry, cpu))
    weights = path / max(files, key=lambda name: files[name].size)
    words = "\n\n".join(question.text for question in load_questions(prompts))
    text = np.resize(
        Tokenizer.load(bundle.path(entry.tokenizer)).encode(words), entry.context_length
    ).tolist()

    lines, filled = [], 0
    with ExitStack() as stack:
        read = stack.enter_context(reader(weights))
        scorers: dict[str, Scorer[backend.ModelRunner]] = {}
        for name in ("cache as exported", "8-bit cache")[: 1 + int8_cache]:
            settings = backend.LoadSettings(int8_cache=bool(scorers))
            model = backend.load_decoder(bundle, entry, cpu, settings, "target")
            scorers[name] = Scorer(stack.enter_context(closing(model)))
        for context in CONTEXTS:
            past = min(context, entry.context_length - max(WIDTHS))
            logits, prefills = [], []
            for scorer in scorers.values():
                start = time.perf_counter()
                logits.append(read_on(scorer, text, filled, past))
                prefills.append(f"{(past - filled) / (time.perf_counter() - start):.0f}")
            filled = past
            passes = [[SequenceInput(0, past, text[past : past + width], width)] for width in WIDTHS]
            turns = [read]
            turns += [partial(scorer.forward, inputs) for scorer in scorers.values() for inputs in passes]
            times = np.array([[seconds(turn, draft) for turn in turns] for _ in range(TURNS)])
            ratios = np.median(times[:, 1:] / times[:, :1], axis=0).reshape(len(scorers), -1)
            reading = f"{1000 * np.median(times[:, 0]):.1f}"
            for name, row, prefill in zip(scorers, ratios, prefills, strict=True):
                lines.append([f"after {past}, {name}", reading, *(f"{r:.2f}x" for r in row), prefill])
            if int8_cache:
                kl, agreement = divergence(*logits)
                click.echo(
                    f"Up to {past} tokens, the 8-bit cache adds a KL of {kl:.2g}, and keeps the top "
                    f"token at {agreement:.1%} of {len(logits[0])} positions."
                )
    header = [f"{weights.stat().st_size / 1e9:.2f} GB", "read, ms", *map(str, WIDTHS), "prefill, tokens/s"]
    click.echo(table(header, lines, labels=1))


if __name__ == "__main__":
    main()
