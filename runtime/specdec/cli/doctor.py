"""`specdec doctor`."""

import dataclasses
import json
import textwrap
from typing import Any

import click

from specdec.cli.common import ENGINE_FLAGS, gather
from specdec.cli.terminal import inert

_COLOURS = {"ok": "green", "note": None, "warning": "yellow", "failure": "red"}
_INDENT = 27


@click.command()
@click.argument("bundle", required=False)
@gather("load", ENGINE_FLAGS, without=("prefix_cache",))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(bundle: str | None, load: dict[str, Any], as_json: bool) -> None:
    """Check this machine, and a bundle on it.

    Looks at versions and providers, then at the bundle's files, its logits, its speed, and whether
    speculation leaves the text unchanged. Exits with 1 if a check fails.
    """
    from specdec.doctor import examine

    findings = []
    for finding in examine(bundle, **load):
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
