"""A bundle appears whole or not at all."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bundles
from specdec.bundle import Bundle, staging
from specdec.bundle.staging import staged
from specdec.errors import BundleError


@pytest.fixture
def old(tmp_path):
    return bundles.write(tmp_path / "bundle", "old")


def content(folder):
    assert Bundle.open(folder).altered_files() == []
    return (folder / bundles.GRAPH).read_text()


def write(output, text, **options):
    with staged(output, **options) as folder:
        bundles.write(folder, text)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_only_force_replaces_a_bundle(old, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(staging, "_exchange", lambda first, second: False)
    with pytest.raises(BundleError, match="--force"):
        write(old, "new")
    assert content(old) == "old"
    write(old, "new", force=True)
    assert content(old) == "new" and os.listdir(old.parent) == ["bundle"]


def test_new_folders_empty_folders_and_links(tmp_path, old):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(old)
    for name in ("empty", "a/b/c", "link"):
        write(tmp_path / name, name, force=name == "link")
        assert content(tmp_path / name) == name
    assert content(old) == "link"


@pytest.mark.parametrize("name", ["thesis", "thesis/chapter.txt", "thesis/chapter.txt/below"])
def test_what_is_not_a_bundle_is_never_replaced(tmp_path, name):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/chapter.txt").write_text("mine")
    with pytest.raises(BundleError, match=r"not a bundle|Cannot write"):
        write(tmp_path / name, "new", force=True)
    assert (tmp_path / "thesis/chapter.txt").read_text() == "mine"


def test_a_folder_that_appears_meanwhile_is_left_alone(tmp_path):
    with pytest.raises(BundleError, match="not a bundle"), staged(tmp_path / "out", force=True) as folder:
        bundles.write(folder)
        (tmp_path / "out").write_text("mine")
    assert (tmp_path / "out").read_text() == "mine"


@pytest.mark.parametrize(
    ("error", "seen", "reason"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), BundleError, "Free some space"),
        (KeyboardInterrupt(), KeyboardInterrupt, None),
        (None, BundleError, "has no specdec.json"),
    ],
)
def test_a_failed_writer_leaves_only_the_old_bundle(old, error, seen, reason):
    with pytest.raises(seen, match=reason), staged(old, force=True) as folder:
        (folder / "half").write_text("written")
        if error is not None:
            raise error
    assert content(old) == "old" and os.listdir(old.parent) == ["bundle"]


def test_space_is_checked_before_the_work(old):
    with pytest.raises(BundleError, match="GB free"):
        write(old, "new", force=True, needs_bytes=2 * shutil.disk_usage(old).total)
    assert content(old) == "old"


def test_a_second_writer_is_turned_away_and_harms_nothing(old):
    with staged(old, force=True) as folder:
        bundles.write(folder, "first")
        for _ in range(2):
            with pytest.raises(BundleError, match="Another process"):
                write(old, "second", force=True)
    assert content(old) == "first"


DYING_WRITER = """
import os, sys
import bundles
from specdec.bundle import staging

output, steps, can_exchange = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True"
if not can_exchange:
    staging._exchange = lambda first, second: False

def die(event, arguments):
    global steps
    if event in ("os.rename", "os.remove", "shutil.rmtree") and (steps := steps - 1) < 0:
        os._exit(9)  # as a kill does: no handler runs

with staging.staged(output, force=True) as folder:
    bundles.write(folder, "new")
    sys.addaudithook(die)
"""


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_writer_killed_at_each_step_loses_no_bundle(tmp_path, can_exchange):
    output, outcomes = tmp_path / "bundle", []
    for steps in range(30):
        bundles.write(output, "old")
        command = [sys.executable, "-c", DYING_WRITER, output, str(steps), str(can_exchange)]
        code = subprocess.run(command, cwd=Path(bundles.__file__).parent, check=False).returncode
        if can_exchange and sys.platform == "linux":
            assert content(output) in ("old", "new")
        with pytest.raises(BundleError, match="--force"):  # even a run that is refused tidies up
            write(output, "third")
        assert os.listdir(tmp_path) == ["bundle"]
        outcomes.append(content(output))
        if code != 9:
            break
    assert code == 0 and len(outcomes) > 3 and outcomes[-1] == "new"
    assert can_exchange or outcomes[:2] == ["old", "old"]
