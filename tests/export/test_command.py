"""`specdec-export`: its flags and recipes, and what is left when it cannot finish."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
import pytest
from click.testing import CliRunner

from specdec.backend import PROVIDERS
from specdec.bundle import Bundle
from specdec.engine import warmup
from specdec.errors import BundleError
from specdec_export import api, export_bundle, pipeline
from specdec_export.cli import main
from specdec_export.graph.builder import Graph
from specdec_export.plan.precisions import plan_builds
from specdec_export.plan.recipe import read_recipe

RECIPES = sorted((Path(__file__).parents[2] / "export/specdec_export/recipes").glob("*.toml"))
QUICK = {"providers": "cpu", "max_context": 32, "force": True}

# Runs the command, and waits for good when it begins to write the graph.
STALLED = """
import sys
from specdec_export import cli
from specdec_export.graph.builder import Graph
Graph.op = lambda *_, **__: (print("stalled", flush=True), sys.stdin.read())
cli.main()
"""


@pytest.fixture
def target(tiny_bundle: Path) -> Path:
    return tiny_bundle.parent / "target"


@pytest.fixture
def old(tiny_bundle: Path, tmp_path: Path) -> Path:
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


def assert_untouched(bundle: Path) -> None:
    opened = Bundle.open(bundle)
    assert opened.manifest.draft is not None and opened.altered_files() == []


def test_flags_overrule_a_recipe(tiny_bundle: Path, tmp_path: Path) -> None:
    for name in ("target", "draft"):
        shutil.copytree(tiny_bundle.parent / name, tmp_path / name)
    recipe = tmp_path / "pair.toml"
    recipe.write_text(
        'target = "target"\ndraft = "draft"\nprovider = "cpu"\nprecision = "int4"\nmax_context = 32\n'
    )
    result = CliRunner().invoke(
        main, ["--recipe", str(recipe), "--precision", "fp32", "-o", str(tmp_path / "out")]
    )
    assert (result.exit_code, result.stdout) == (0, "")
    assert "100%" in result.stderr and "matches transformers" in result.stderr
    models = Bundle.open(tmp_path / "out").manifest.models
    assert [(m.source, m.variants[0].precision, m.context_length) for m in models] == [
        ("target", "fp32", 32),
        ("draft", "int4", 32),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_recipe_as_people_save_it(encoding: str, tmp_path: Path) -> None:
    (tmp_path / "r.toml").write_bytes(
        '\r\ntarget = "a/b"\r\n\r\ndraft-precision = ["int4"]\r\n'.encode(encoding)
    )
    assert read_recipe(tmp_path / "r.toml") == {"target": "a/b", "draft_precision": ["int4"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("target = a/b", "not TOML"),
        ('taget = "a/b"', "unknown key 'taget'"),
        ("allow_pickle = true", "unknown key"),
        ("target = 3", "text in quotes"),
        ('max_context = "long"', "whole number"),
    ],
)
def test_a_bad_recipe_names_its_fault(text: str, message: str, tmp_path: Path) -> None:
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(BundleError, match=message):
        read_recipe(tmp_path / "r.toml")


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_the_recipes_are_sound_and_say_whether_they_were_run(path: Path) -> None:
    recipe = read_recipe(path)
    assert "/" in recipe["target"] and "\nrun = " in path.read_text()
    plan_builds(*(recipe.get(key, ()) for key in ("providers", "precision", "draft_precision")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a TARGET"),
        (["./nowhere\x1b[2J"], "no folder"),
        (["--recipe", "nowhere.toml"], "Cannot read"),
        ([".", "--provider", "metal"], "--provider"),
        ([".", "--draft-precision", "int4"], "no draft"),
        ([".", "--revision", "main"], "has no revisions"),
        ([".", "--max-context", "0"], "16 or more"),
    ],
)
def test_an_error_is_one_line(arguments: list[str], message: str, tmp_path: Path) -> None:
    result = CliRunner().invoke(main, [*arguments, "-o", str(tmp_path / "out")])
    assert result.exit_code != 0 and message in result.stderr
    assert len(result.stderr.splitlines()) == 1 and "\x1b" not in result.stderr


def test_nothing_is_replaced_unasked(target: Path, old: Path) -> None:
    with pytest.raises(BundleError, match="--force"):
        export_bundle(target, old)
    assert_untouched(old)
    with pytest.raises(BundleError, match="holds the target's checkpoint"):
        export_bundle(target, target, force=True)


def test_too_little_disk_is_found_before_any_work(
    target: Path, old: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    usage = shutil.disk_usage(old)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(pipeline, "_export_model", lambda *_: pytest.fail("the work began"))
    with pytest.raises(BundleError, match="disk space"):
        export_bundle(target, old, **QUICK)


def test_the_download_counts_against_the_disk(
    target: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    snapshot = shutil.copytree(target, tmp_path / "commit", ignore=shutil.ignore_patterns("*.safetensors"))
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: snapshot)
    with pytest.raises(BundleError, match=r"The download needs .* HF_HOME"):
        export_bundle("owner/model", tmp_path / "bundle")


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), BundleError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failure_midway_leaves_only_the_old_bundle(
    failure: BaseException,
    raised: type[BaseException],
    target: Path,
    old: Path,
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    def fail(*_: Any) -> None:
        raise failure

    monkeypatch.setattr(Graph, "save", fail)
    with pytest.raises(raised):
        export_bundle(target, old, **QUICK)
    assert_untouched(old)
    assert os.listdir(old.parent) == ["bundle"]


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_a_second_export_is_refused_and_a_killed_one_is_cleared_away(target: Path, old: Path) -> None:
    command = [sys.executable, "-c", STALLED, str(target), "-o", str(old), "--force", "--max-context", "32"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as first:
        try:
            assert first.stdout.readline() == "stalled\n"
            with pytest.raises(BundleError, match="Another process"):
                export_bundle(target, old, **QUICK)
        finally:
            first.send_signal(signal.SIGKILL)
    assert_untouched(old)
    assert len(os.listdir(old.parent)) > 1
    export_bundle(target, old, **QUICK)
    assert Bundle.open(old).manifest.draft is None
    assert os.listdir(old.parent) == ["bundle"]


def test_engines_are_built_where_tensorrt_loads(
    target: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    loads = type(PROVIDERS["cpu"])("tensorrt", (), "cuda", ())
    warmed = []
    monkeypatch.setattr(api, "PROVIDERS", {"tensorrt": loads})
    monkeypatch.setattr(
        warmup, "warm_up", lambda path, **load: warmed.append((Bundle.open(path).folder, load))
    )
    export_bundle(target, tmp_path / "out", providers="tensorrt", max_context=32)
    assert warmed == [((tmp_path / "out").resolve(), {"provider": "tensorrt"})]
