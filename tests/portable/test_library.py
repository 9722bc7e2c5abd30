"""The engine, its files and its signals."""

import json
import os
import queue
import shutil
import signal
import threading
from pathlib import Path

import psutil
import pytest

from specdec import Engine, waiting
from specdec.backend import available_memory
from specdec.backend.machine import default_threads
from specdec.bundle.staging import staged
from tools.checks import portable

GREEDY = {"temperature": 0, "max_tokens": 8}


def test_the_kernel_runs(engine):
    assert engine.kernel not in (None, "reference") and engine.reproducible


def test_every_bundle_gives_the_tokens_of_the_machine_that_prepared_it(tiny_int8_bundle, tmp_path):
    if prepared := os.environ.get("SPECDEC_TEST_PORTABLE"):
        folder = Path(prepared)
    else:
        folder = tmp_path
        portable.record(folder, {"int8": shutil.copytree(tiny_int8_bundle, folder / "int8" / "bundle")})
    expected = json.loads((folder / portable.TOKENS_FILE).read_text(encoding="utf-8"))
    assert expected and {name: portable.tokens(folder / name / "bundle") for name in expected} == expected


def test_a_bundle_is_replaced_under_a_running_engine(bundle, tiny_bundle, tmp_path):
    place = shutil.copytree(bundle, tmp_path / "bundle")
    (place / "notes.txt").write_text("mine")
    with Engine.load(place, threads=1, prefix_cache=False) as engine:
        before = engine.generate("Once", **GREEDY).token_ids
        with staged(place, force=True) as folder:
            shutil.copytree(tiny_bundle, folder, dirs_exist_ok=True)
        assert engine.generate("Once", **GREEDY).token_ids == before
    with Engine.load(place, threads=1) as engine:
        assert engine.manifest.target.variants[0].precision == "fp32"
    assert (place / "notes.txt").read_text() == "mine"


def test_a_prefix_survives_a_restart(bundle, tmp_path, caplog):
    results = []
    for _ in range(2):
        with Engine.load(
            bundle, threads=1, prefix_cache_dir=tmp_path / "präfixe", prefix_cache_size=10**7
        ) as engine:
            results.append(engine.generate(list(range(10, 300)), **GREEDY))
    assert results[0].stats.cached_tokens == 0 < results[1].stats.cached_tokens
    assert results[0].token_ids == results[1].token_ids and "cannot be saved" not in caplog.text


def test_ctrl_c_ends_a_wait():
    """A signal that another thread takes wakes no lock, which is how Windows delivers each."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    items = queue.SimpleQueue()
    rescue = threading.Timer(30, items.put, [None])
    try:
        with pytest.raises(KeyboardInterrupt):
            rescue.start()
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            waiting.take(items)
        assert rescue.is_alive()
    finally:
        rescue.cancel()
        signal.signal(signal.SIGINT, inherited)


def test_the_machine_is_measured():
    assert 1 <= default_threads() <= os.cpu_count()
    assert 1 << 28 < available_memory() <= 1.1 * psutil.virtual_memory().total
