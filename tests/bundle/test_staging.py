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


OWN_FILES = (
    "card.md",
    ".git/HEAD",
    "my-head/model.safetensors",
    "target/cpu-fp32/notes.txt",
    "target/cpu-int4/notes.txt",
)


def add_own_files(folder):
    for name in OWN_FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def has_own_files(folder):
    return all((folder / name).read_text() == name for name in OWN_FILES)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_force_replaces_only_what_the_manifest_lists(old, tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(staging, "_exchange", lambda first, second: False)
    (old / "target/cpu-int4").mkdir()
    (old / "target/cpu-int4/model.onnx").write_text("only the old bundle has it")
    bundles.write(old, "old")
    backup = shutil.copytree(old, tmp_path / ".bundle.old")
    (old / "backup").symlink_to(backup)
    old.chmod(0o700)
    with staged(old, force=True) as folder:
        bundles.write(folder, "new")
        add_own_files(old)  # while the export runs
    assert content(old) == "new" and has_own_files(old)
    assert os.listdir(old / "target/cpu-int4") == ["notes.txt"]
    assert (old / "backup").is_symlink() and content(backup) == "old"
    assert set(Bundle.open(old).manifest.files) == {bundles.GRAPH, "tokenizer/tokenizer.json"}
    assert old.stat().st_mode & 0o777 == 0o700


def test_force_cures_damage_and_keeps_every_edit_of_a_text(old, caplog):
    for edit in ("one", "two"):
        (old / "tokenizer/tokenizer.json").write_text(edit)
        (old / bundles.GRAPH).write_text("damaged")
        write(old, "new", force=True)
    write(old, "newer", force=True)
    assert content(old) == "newer" and os.listdir((old / bundles.GRAPH).parent) == ["model.onnx"]
    texts = {path.name: path.read_text() for path in (old / "tokenizer").iterdir()}
    assert texts == {
        "tokenizer.json": "newer",
        "tokenizer.json.edited": "one",
        "tokenizer.json.edited2": "two",
    }
    assert "tokenizer.json.edited2" in caplog.text


@pytest.mark.parametrize(("own", "new"), [("draft/a", "draft/a"), ("draft", "draft/a"), ("draft/a", "draft")])
def test_a_file_of_the_user_is_not_replaced_by_one_of_its_name(old, own, new):
    (old / own).parent.mkdir(exist_ok=True)
    (old / own).write_text("mine")
    with pytest.raises(BundleError, match="needs its name"), staged(old, force=True) as folder:
        (folder / new).parent.mkdir(exist_ok=True)
        (folder / new).write_text("ours")
        bundles.write(folder, "new")
    assert (content(old), (old / own).read_text()) == ("old", "mine")


@pytest.mark.parametrize("text", ["", "[]", '{"threads": 4}', '{"files": {"tokenizer/tokenizer.json": 1}}'])
def test_a_file_that_only_has_the_manifests_name_allows_no_deletion(old, text):
    (old / "specdec.json").write_text(text)
    with pytest.raises(BundleError, match="does not tell which files"):
        write(old, "new", force=True)
    assert (old / bundles.GRAPH).read_text() == "old"


@pytest.mark.parametrize("name", [".", "target/cpu-fp32", "my-head"])
def test_a_read_only_folder_stops_the_writer_before_anything_moves(old, monkeypatch, name):
    add_own_files(old)
    access = os.access  # root may write anywhere, so chmod would not do
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != old / name and access(path, mode))
    with pytest.raises(BundleError, match="is read-only"):
        write(old, "new", force=True)
    assert content(old) == "old" and has_own_files(old) and os.listdir(old.parent) == ["bundle"]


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
def test_a_writer_killed_at_each_step_loses_nothing(tmp_path, can_exchange):
    output, outcomes = tmp_path / "bundle", []
    for steps in range(30):
        shutil.rmtree(output, ignore_errors=True)
        add_own_files(bundles.write(output, "old"))
        command = [sys.executable, "-c", DYING_WRITER, output, str(steps), str(can_exchange)]
        code = subprocess.run(command, cwd=Path(bundles.__file__).parent, check=False).returncode
        if can_exchange and sys.platform == "linux":
            assert content(output) in ("old", "new")
        with pytest.raises(BundleError, match="--force"):  # even a run that is refused tidies up
            write(output, "third")
        assert os.listdir(tmp_path) == ["bundle"] and has_own_files(output)
        outcomes.append(content(output))
        if code != 9:
            break
    assert code == 0 and len(outcomes) > 3 and outcomes[-1] == "new"
    assert can_exchange or outcomes[:2] == ["old", "old"]
