"""Jobs as in null_jobs.py, which drive an engine with its default settings, on built-in operators.

The null driver gives no logits, so the models follow a script of tools/gpu_check.
"""

import json
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from null_jobs import counted, counter

from specdec import Engine
from specdec.bundle import Bundle
from specdec.kv_cache import ModelCache
from tools.gpu_check.internals import ScriptedEngine
from tools.gpu_check.script import random_text

PROMPT = 300


def _load(bundle, **options):
    loaded = ScriptedEngine(Bundle.open(bundle), **{"cuda_kernel": False} | options)
    # The lowest ids end a text.
    loaded.script.target = loaded.script.drafter = [[3 + token for token in random_text(400, 512)]]
    return loaded


def serve(bundle, requests, **options):
    """Answers so many prompts at once, and counts what CUDA was asked for after the load."""
    loaded = _load(bundle)
    batch_sizes = {model: [] for model in loaded.models}
    for model in loaded.models:

        def forward(batch, background=False, model=model, inner=model.forward):
            batch_sizes[model].append(len(batch.slots))
            return inner(batch, background)

        model.forward = forward
    prompts = [random_text(400, 20 + 90 * seed, seed) for seed in range(requests)]
    with loaded.engine as engine:
        results, counts = counted(
            lambda: engine.generate_batch(prompts, max_tokens=40, temperature=0, **options)
        )
        return {
            "provider": engine.provider,
            "slots": engine.max_sequences,
            "layouts": [type(model.layout).__name__ for model in loaded.models],
            "largest batches": [max(sizes) for sizes in batch_sizes.values()],
            "passes": sum(map(len, batch_sizes.values())),
            "accepted": [result.stats.accepted for result in results],
            "counts": counts,
        }


def chains(bundle, draft_tokens):
    """For each chain of draft steps in one greedy request: its length, and what CUDA was asked for."""
    loaded = _load(bundle)
    forward_greedily = ModelCache.forward_greedily
    reports = []

    def counting(cache, inputs, steps, extras=None):
        before = loaded.usage()
        scores, counts = counted(lambda: forward_greedily(cache, inputs, steps, extras))
        _, *metered = np.subtract(loaded.usage(), before).tolist()
        reports.append({"steps": steps, "inputs and candidates": metered, **counts})
        return scores

    ModelCache.forward_greedily = counting
    with loaded.engine as engine:
        engine.generate(
            random_text(400, 20), max_tokens=30, temperature=0, speculate="head", draft_tokens=draft_tokens
        )
    ModelCache.forward_greedily = forward_greedily
    return reports


def capturing_thread(bundle):
    """Whether the thread that captured is alive after the loading thread has ended, and after `close`."""

    def ends(thread_id, seconds):
        deadline = time.monotonic() + seconds  # `join` returns a little before the system's thread ends
        while Path(f"/proc/self/task/{thread_id}").exists() and time.monotonic() < deadline:
            time.sleep(0.001)
        return not Path(f"/proc/self/task/{thread_id}").exists()

    with ThreadPoolExecutor(1) as thread:
        loaded = thread.submit(_load, bundle).result()
        loader = thread.submit(threading.get_native_id).result()
    capturer = counter("capturing_thread")
    report = {"loader ended": ends(loader, 30), "capturer ended": ends(capturer, 0)}
    with loaded.engine as engine:
        _, report["counts"] = counted(
            lambda: engine.generate([5], max_tokens=3, temperature=0, speculate="off")
        )
    return report | {"capturer ended with the engine": ends(capturer, 30)}


def restart(bundle, folder):
    """Two engines in turn answer one prompt. No kernel fills the first one's cache, so this job does."""
    prompt = random_text(400, PROMPT)
    reports = []
    for is_first in (True, False):
        loaded = _load(bundle, prefix_cache_dir=folder, prefix_cache_size=1 << 30, max_sequences=1)
        storage = loaded.models[0].storage
        blocks = range(1, 1 + storage.num_blocks)
        content = np.random.default_rng(0).bytes(len(storage.read(0, 0, 1)))
        for block in blocks if is_first else ():
            storage.write(0, 0, block, memoryview(content))
        with loaded.engine as engine:
            result = engine.generate(prompt, max_tokens=1, temperature=0, speculate="off")
            held = [bytes(storage.read(0, 0, block)) for block in blocks]
        # A pass leaves the keys at the start of a block alone, but writes the hidden states at its end.
        filled = [zlib.crc32(data) for data in held if data.startswith(content[:1024])]
        reports.append({"reused": result.stats.cached_tokens, "filled blocks": filled})
    return reports


def auto(bundle):
    """The provider that is taken by default."""
    with Engine.load(bundle) as engine:
        return engine.provider


if __name__ == "__main__":
    print(json.dumps([globals()[job.pop("job")](**job) for job in json.loads(sys.argv[1])]))
