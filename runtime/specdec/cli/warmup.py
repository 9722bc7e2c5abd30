"""`specdec warmup`."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import click

from specdec.cli.common import engine_options, find_bundle
from specdec.cli.terminal import note


@click.command()
@click.argument("bundle")
@engine_options
def warmup(bundle: str, load: dict[str, Any]) -> None:
    """Build TensorRT engines ahead of the first request.

    Give the options that you will serve with: an engine is built for one context length.
    """
    from specdec.engine.warmup import warm_up

    bundle = find_bundle(bundle, load)
    with _running_clock("Warming up"):
        line = warm_up(bundle, **load)
    note(line)


@contextlib.contextmanager
def _running_clock(title: str) -> Iterator[None]:
    """TensorRT does not report how far a build has come, so a terminal is shown the time so far."""
    from tqdm import tqdm

    done = threading.Event()
    with tqdm(desc=title, bar_format="{desc}: {elapsed}", leave=False, disable=None) as bar:

        def tick() -> None:
            while not done.wait(1):
                bar.refresh()

        thread = threading.Thread(target=tick, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
