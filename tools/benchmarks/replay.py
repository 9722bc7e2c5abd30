"""What the replays of an agent and of an editor share: real code, the servers, and the order of turns."""

import ast
import contextlib
import signal
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from tools.benchmarks.load import AUTO, COUNT, FILE
from tools.live_server import LiveServer, llama_server, specdec_server
from tools.peers.llama import SETTINGS
from tools.peers.race import precision_of
from tools.peers.workshop import VISION_TYPES, Workshop

_LOOKUP = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m"
LLAMA_SETTINGS = SETTINGS | {
    # An edit repeats long passages, so longer drafts may pay.
    "lookup-16": f"{_LOOKUP} 16",
    "lookup-48": f"{_LOOKUP} 48",
    # On a CPU, its flash attention reads a prompt faster but decodes more slowly.
    "no-flash": "-fa off",
    "no-flash-lookup-16": f"-fa off {_LOOKUP} 16",
    # /infill then keeps the suffix cached. Only some models were trained on this order.
    "suffix-first": "--spm-infill",
    # With a vision encoder in one of its two types.
    **{f"images-{kind}": f"--mmproj {{{kind}}}" for kind in VISION_TYPES},
    **{f"images-{kind}-no-flash": f"--mmproj {{{kind}}} -fa off" for kind in VISION_TYPES},
}


class Function(NamedTuple):
    path: Path
    lines: list[str]
    """Of the whole file."""
    node: ast.FunctionDef

    @property
    def body(self) -> range:
        """The indices of its lines after the signature and the docstring."""
        first = self.node.body[ast.get_docstring(self.node) is not None]
        return range(first.lineno - 1, self.node.end_lineno or 0)

    @property
    def text(self) -> str:
        return "".join(self.lines[self.node.lineno - 1 : self.node.end_lineno])


def functions() -> Iterator[Function]:
    """Short functions with an argument from Python's standard library: code that nobody wrote for a race."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = path.read_text(encoding="utf-8")
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef) and node.args.args and len(node.body) > 2:
                function = Function(path, [f"{line}\n" for line in source.split("\n")], node)
                if 300 < len(function.text) < 700:
                    yield function


@contextlib.contextmanager
def servers(
    bundle: Path,
    peers: Path | None,
    settings: Sequence[str],
    llama_flags: str,
    *,
    threads: int,
    slots: int,
    context: int,
) -> Iterator[dict[str, LiveServer]]:
    """Ours for one user, and a llama-server for each setting. `context` is in tokens a slot."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` leaves no server behind
    with contextlib.ExitStack() as stack:
        flags = ("--threads", threads, "--max-sequences", slots, "--max-context", context, "--single-user")
        started = {AUTO: stack.enter_context(specdec_server(bundle, *flags))}
        if peers:
            shop, precision = Workshop.open(peers), precision_of(bundle)
            encoders = {kind: shop.vision_gguf(kind) for kind in VISION_TYPES}
            for setting in settings:
                # Its slots keep their prefixes. Saving them to its prompt cache too would only cost it time.
                own = f"-t {threads} -np {slots} -c {slots * context} --cache-ram 0 {LLAMA_SETTINGS[setting]}"
                command = [shop.llama_bin / "llama-server", "-m", shop.need(shop.gguf("target", precision))]
                if "draft-simple" in own:
                    command += ["-md", shop.need(shop.gguf("draft", precision))]
                peer = llama_server(
                    *command, *(flag.format(**encoders) for flag in own.split()), *llama_flags.split()
                )
                started[f"llama-server, {setting}"] = stack.enter_context(peer)
        yield started


def in_turns(names: Sequence[str], turn: int) -> list[str]:
    """Another contender goes first in each turn."""
    lead = turn % len(names)
    return [*names[lead:], *names[:lead]]


def server_options(command: Callable[..., None]) -> Any:
    """The command line's part for `servers`."""
    for option in (
        click.option("--threads", type=COUNT, default=2),
        click.option("--context", type=COUNT, default=4096, help="Tokens a slot."),
        click.option("--llama-flags", default="", help="More flags for every llama-server."),
        click.option(
            "--llama-setting",
            "settings",
            type=click.Choice(list(LLAMA_SETTINGS)),
            multiple=True,
            default=("plain", "lookup", "lookup-16"),
            help="Repeatable. All run side by side, and each takes its own memory.",
        ),
        click.option("--peers", type=FILE, help="The folder of `python -m tools.peers setup`."),
        click.argument("bundle", type=FILE),
    ):
        command = option(command)
    return command
