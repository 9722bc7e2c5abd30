"""What a pass of the target costs at each width, against the time that it takes to read its weights.

python tools/profile_pass.py BUNDLE

Passes and reads take turns, with as many threads and on the same mapped file.
"""

import ctypes
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from specdec import backend
from specdec.bench.summary import table
from specdec.bench.turns import SETTLE_SECONDS
from specdec.bundle import Bundle
from specdec.kv_cache import Scorer, SequenceInput

WIDTHS = (1, 2, 4, 8, 12, 16)
CONTEXTS = (200, 4000)
TURNS = 15
TOKENS = [101 + 7 * i for i in range(max(WIDTHS))]
"""All different, since equal tokens would wake the same experts."""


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


def seconds(function: Callable[[], object]) -> float:
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main(path: str) -> None:
    bundle = Bundle.open(path)
    target, cpu = bundle.manifest.target, backend.choose_provider("cpu")
    files = bundle.files_of(backend.pick_variant(target, cpu))
    weights = Path(path, max(files, key=lambda name: files[name].size))
    model = backend.load_decoder(bundle, target, cpu, backend.LoadSettings(), "target")
    scorer = Scorer(model)
    lines, filled = [], 0
    with closing(model), reader(weights) as read:
        for context in CONTEXTS:
            past = min(context, target.context_length - max(WIDTHS))
            scorer.prefill(0, [1] * (past - filled), filled)
            filled = past
            turns = [read]
            turns += [
                partial(scorer.forward, [SequenceInput(0, past, TOKENS[:width], width)]) for width in WIDTHS
            ]
            times = np.array([[seconds(turn) for turn in turns] for _ in range(TURNS)])
            lines.append([f"ms after {past} tokens", *(f"{1000 * t:.1f}" for t in np.median(times, axis=0))])
            lines.append(
                ["against the read", *(f"{r:.2f}x" for r in np.median(times / times[:, :1], axis=0))]
            )
    print(table([f"{weights.stat().st_size / 1e9:.2f} GB", "read", *map(str, WIDTHS)], lines, labels=1))


if __name__ == "__main__":
    main(sys.argv[1])
