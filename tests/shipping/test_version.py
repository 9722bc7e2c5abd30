"""One version, for the package, its commands, its bundles and its changelog."""

import json
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import specdec
from specdec.bundle import MANIFEST, Bundle
from specdec.cli.main import main
from specdec_export.cli import main as export_main


def test_the_changelog_begins_with_this_version():
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text(encoding="utf-8")
    assert re.findall(r"^## (\d\S*)", changelog, re.MULTILINE)[:1] == [specdec.__version__]


@pytest.mark.parametrize("command", [main, export_main])
def test_the_commands_print_it(command):
    assert CliRunner().invoke(command, ["--version"]).stdout.endswith(f"version {specdec.__version__}\n")


def test_an_export_records_it_and_an_older_bundle_opens_without(tiny_bundle, tmp_path):
    manifest = Bundle.open(tiny_bundle).manifest
    assert (manifest.exporter_version, manifest.format) == (specdec.__version__, 1)

    older = shutil.copytree(tiny_bundle, tmp_path / "older")
    tree = json.loads((older / MANIFEST).read_bytes())
    del tree["exporter_version"]
    (older / MANIFEST).write_text(json.dumps(tree), encoding="utf-8")
    assert Bundle.open(older).manifest.exporter_version is None
