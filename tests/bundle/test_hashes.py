"""Damage that keeps a file's size is refused at load, and the weights are read once for each copy."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import pytest

import bundles
from specdec import Engine
from specdec.bundle import Bundle, hashes
from specdec.bundle.cache_folder import default_cache_folder
from specdec.bundle.staging import staged
from specdec.errors import BundleError

WEIGHTS = ["draft/cpu-fp32/model.onnx.data", "target/cpu-fp32/model.onnx.data"]


@pytest.fixture
def folder(tiny_bundle, tmp_path, monkeypatch):
    """A fresh copy in which the weights count as large."""
    smallest = min((tiny_bundle / name).stat().st_size for name in WEIGHTS)
    monkeypatch.setattr(hashes, "SMALL_FILE_BYTES", smallest - 1)
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


@pytest.fixture
def hashed(monkeypatch):
    """The paths of the files that have been hashed."""
    paths, file_digest = [], hashlib.file_digest

    def watched(file, algorithm):
        paths.append(Path(file.name))
        return file_digest(file, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", watched)
    return paths


def load(folder, cache):
    Engine.load(folder, threads=1, reproducible=False, cache_dir=cache).close()


def flip_a_bit(path):
    """In place, and with the modification time set back."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "name", [*WEIGHTS, bundles.GRAPH, "tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json"]
)
def test_one_flipped_bit_is_refused_even_after_a_sound_load(folder, tmp_path, name):
    load(folder, tmp_path / "cache")
    flip_a_bit(folder / name)
    for _ in range(2):  # a failed check must not pass for a check
        with pytest.raises(BundleError, match=f"'{name}' was altered"):
            load(folder, tmp_path / "cache")


def test_weights_are_read_once_for_each_copy_and_small_files_always(folder, tmp_path, hashed):
    def weights_read(folder):
        hashed.clear()
        load(folder, tmp_path / "cache")
        names = sorted(path.relative_to(folder).as_posix() for path in hashed)
        assert "tokenizer/tokenizer_config.json" in names
        return [name for name in names if name in WEIGHTS]

    assert weights_read(folder) == WEIGHTS
    assert weights_read(folder) == []
    assert weights_read(shutil.copytree(folder, tmp_path / "copy")) == WEIGHTS
    assert weights_read(folder.rename(tmp_path / "moved")) == []


def test_a_cache_that_cannot_be_written_still_gives_the_check(folder, tmp_path):
    (tmp_path / "file").touch()
    before = sorted(folder.rglob("*"))
    load(folder, tmp_path / "file" / "cache")
    assert sorted(folder.rglob("*")) == before
    flip_a_bit(folder / WEIGHTS[0])
    with pytest.raises(BundleError, match="was altered"):
        load(folder, tmp_path / "file" / "cache")


def test_a_bundle_that_was_written_here_is_not_read_again(tmp_path, monkeypatch, hashed):
    monkeypatch.setattr(hashes, "SMALL_FILE_BYTES", 0)
    with staged(tmp_path / "bundle") as partial:
        bundles.write(partial)
    hashed.clear()
    Bundle.open(tmp_path / "bundle").check_hashes([bundles.GRAPH], default_cache_folder())
    assert hashed == []


@pytest.mark.skipif(sys.platform != "linux", reason="the folders are Linux's")
def test_the_cache_folder_follows_the_environment(monkeypatch):
    for name in ("SPECDEC_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value, expected in [
        ("HOME", "/home/someone", "/home/someone/.cache/specdec"),
        ("XDG_CACHE_HOME", "/caches", "/caches/specdec"),
        ("SPECDEC_CACHE_DIR", "/chosen", "/chosen"),
    ]:
        monkeypatch.setenv(name, value)
        assert default_cache_folder() == Path(expected)
