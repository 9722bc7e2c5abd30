"""`specdec doctor`."""

import dataclasses
import json
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from specdec.cli.common import PREFIX_CACHE_OPTIONS, find_bundle
from specdec.cli.flags import ENGINE_FLAGS, gather
from specdec.cli.terminal import inert
from specdec.errors import SpecdecError

if TYPE_CHECKING:
    from specdec.doctor import Finding

_COLOURS = {"ok": "green", "note": None, "warning": "yellow", "failure": "red"}
_INDENT = 27


@click.command()
@click.argument("bundle", required=False)
@gather("load", ENGINE_FLAGS, without=(*PREFIX_CACHE_OPTIONS, "max_queue"))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(bundle: str | None, load: dict[str, Any], as_json: bool) -> None:
    """Check this machine, and a bundle on it.

    Looks at versions and providers, then at the bundle's files, its logits, its speed, and whether
    speculation leaves the text unchanged. Exits with 1 if a check fails.
    """
    findings = []
    for finding in _examine(bundle, load):
        findings.append(finding)
        if not as_json:
            status = click.style(f"{finding.status:<8}", fg=_COLOURS[finding.status])
            summary = textwrap.indent(inert(finding.summary), " " * _INDENT).lstrip()
            click.echo(f"{status}{finding.check:<{_INDENT - 8}}{summary}")
    healthy = all(finding.status != "failure" for finding in findings)
    if as_json:
        click.echo(json.dumps({"ok": healthy, "findings": [dataclasses.asdict(f) for f in findings]}))
    if not healthy:
        raise SystemExit(1)


def _examine(name: str | None, load: dict[str, Any]) -> Iterator["Finding"]:
    """If a checkpoint cannot be exported, the machine is still checked, since it may be the cause."""
    from specdec.doctor import Finding, examine

    try:
        bundle = None if name is None else find_bundle(name, load)
    except SpecdecError as error:
        yield from (finding for finding in examine(None, **load) if finding.check != "error")
        yield Finding("error", "failure", str(error), {"type": type(error).__name__})
    else:
        yield from examine(bundle, **load)
