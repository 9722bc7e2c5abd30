"""Prefixes in a folder: what survives a restart, who can read it, and what happens to a damaged file."""

import contextlib
import os
import shutil
import stat
from unittest import mock

import pytest
from filelock import FileLock

from core.test_prefixes import cached, text
from core.test_scheduler import LOGITS
from scripted import Loop, ScriptedModel, StatefulModel
from specdec import InvalidRequest, ProviderError
from specdec.kv_cache import DiskCache
from specdec.kv_cache.disk import SUBFOLDER

PROMPT = text(100, 0)
posix = pytest.mark.skipif(os.name != "posix", reason="file modes are POSIX's")


@contextlib.contextmanager
def started(folder, model=ScriptedModel, size=1 << 20):
    with contextlib.closing(DiskCache(folder, size)) as disk:
        yield Loop(model(LOGITS, 6), disk=disk)


def after_a_restart(folder, prompt=PROMPT, model=ScriptedModel, size=1 << 20, **options):
    """The cached tokens of a request that must give its right text."""
    with started(folder, model, size) as loop:
        result = loop.generate(prompt, max_tokens=4, **options)
    assert result.token_ids == Loop(ScriptedModel(LOGITS, 6)).generate(prompt, max_tokens=4).token_ids
    return result.stats.cached_tokens


def files(folder):
    """The first block of a text first."""
    return sorted(folder.glob("*/*.block"), key=lambda file: -file.stat().st_mtime_ns)


@pytest.mark.parametrize("model", [ScriptedModel, StatefulModel])
def test_full_blocks_survive_a_restart_for_their_caller_alone(tmp_path, model):
    keys = ["a", "a", None, "", "\ud800", "a", None]
    assert [after_a_restart(tmp_path, model=model, cache_key=key) for key in keys] == [0, 96, 0, 0, 0, 96, 96]


def test_another_model_does_not_get_them(tmp_path):
    with contextlib.closing(DiskCache(tmp_path, 1 << 20)) as disk:
        loop = Loop(ScriptedModel(LOGITS, 6), ScriptedModel(LOGITS, 6), disk=disk)
        loop.generate(PROMPT, max_tokens=2, speculate="off")
        disk.flush()
        loop.generate(PROMPT, max_tokens=4, speculate="draft", draft_tokens=1)
    assert loop.draft.passes[0][0].start == 0


def test_what_was_public_is_so_again_only_once_it_is_pinned_again(tmp_path):
    for expected in (0, 96):
        with started(tmp_path) as loop:
            assert cached(loop, PROMPT, cache_key=f"before {expected}") == 0
            pin = loop.pin(PROMPT, public=True)
            loop.drain()
            assert pin.stats.cached_tokens == expected and cached(loop, PROMPT, cache_key="after") == 99


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, _: b"",
        lambda data, _: data[:-1],
        lambda data, _: data[:9] + b"?" + data[10:],
        lambda _, other: other,
    ],
    ids=["empty", "cut short", "one byte", "another block's file"],
)
def test_a_damaged_block_is_read_again_from_the_prompt_and_mended(tmp_path, damage, caplog):
    after_a_restart(tmp_path)
    first, _, third, *_ = files(tmp_path)
    third.write_bytes(damage(third.read_bytes(), first.read_bytes()))
    assert after_a_restart(tmp_path) < 96 and "damaged" in caplog.text
    assert after_a_restart(tmp_path) == 96


def test_a_hybrid_gives_its_text_whichever_file_is_damaged(tmp_path):
    after_a_restart(tmp_path / "whole", model=StatefulModel)
    for index, file in enumerate(files(tmp_path / "whole")):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(index))
        (folder / SUBFOLDER / file.name).write_bytes(b"damaged")
        after_a_restart(folder, model=StatefulModel)
        assert after_a_restart(folder, model=StatefulModel) == 96
    assert index >= 6


def test_the_size_holds_and_the_least_recently_used_text_goes_from_its_end(tmp_path):
    after_a_restart(tmp_path / "one")
    size = int(2.6 * sum(file.stat().st_size for file in files(tmp_path / "one")))
    folder = tmp_path / "many"
    for seed in (1, 2, 1, 3):
        after_a_restart(folder, text(100, seed), size=size)
        assert sum(file.stat().st_size for file in files(folder)) <= size
    assert [after_a_restart(folder, text(100, seed)) for seed in (1, 2, 3)] == [96, 48, 96]
    after_a_restart(folder, [1], size=100)  # an operator has lowered it
    assert sum(file.stat().st_size for file in files(folder)) <= 100


def test_two_engines_share_a_folder_within_one_size(tmp_path):
    with (
        contextlib.closing(DiskCache(tmp_path, 1000)) as one,
        contextlib.closing(DiskCache(tmp_path, 1000)) as two,
    ):
        for number in range(20):
            disk = (one, two)[number % 2]
            disk.write(f"{number:064}.block", memoryview(bytes(196)), used=number)
            disk.flush()
        assert len(files(tmp_path)) == 5 and one.read(f"{19:064}.block") == bytes(196)


def test_only_its_own_files_are_deleted(tmp_path):
    after_a_restart(tmp_path)
    others = [tmp_path / f"{0:064}.block", tmp_path / SUBFOLDER / "notes.block"]
    unfinished = tmp_path / SUBFOLDER / "block-abc.unfinished"
    for file in (*others, unfinished):
        file.write_text("x" * 999)
    after_a_restart(tmp_path, [1], size=1)
    assert all(file.exists() for file in others) and not unfinished.exists() and files(tmp_path) == others[1:]


@posix
def test_only_the_owner_can_read_it_and_the_given_folder_keeps_its_mode(tmp_path):
    (tmp_path / SUBFOLDER).mkdir()
    for folder in (tmp_path, tmp_path / SUBFOLDER):
        folder.chmod(0o755)
    umask = os.umask(0)
    try:
        after_a_restart(tmp_path)
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


@posix
def test_a_file_or_a_link_in_its_place_is_refused(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / SUBFOLDER).symlink_to(tmp_path / "elsewhere")
    for folder in (tmp_path / "file", tmp_path, tmp_path / "a\0b"):
        with pytest.raises(InvalidRequest, match=r"prefix_cache_dir.*cannot be used.*Give a folder"):
            DiskCache(folder, 1000)


def test_a_full_disk_costs_one_warning_and_no_request(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert [after_a_restart(tmp_path)] == [0] and caplog.text.count("No space left") == 1
    assert not list(tmp_path.glob("*/block-*"))


def test_the_folder_can_be_deleted_while_it_is_in_use(tmp_path):
    with started(tmp_path) as loop:
        shutil.rmtree(tmp_path / SUBFOLDER)
        cached(loop, PROMPT)
    assert after_a_restart(tmp_path) == 96


@pytest.mark.parametrize("call", ["write", "release"])
def test_a_device_that_fails_outside_a_pass_ends_the_request_and_not_the_loop(tmp_path, call):
    after_a_restart(tmp_path)
    with started(tmp_path) as loop:
        with mock.patch.object(loop.target.storage, call, side_effect=RuntimeError("the device is lost")):
            requests = [loop.submit(PROMPT, max_tokens=1) for _ in range(loop.target.slots + 1)]
            loop.drain()
        assert all(request.outcome for request in requests)
        assert any(isinstance(request.outcome, ProviderError) for request in requests)
        assert not loop.cache.target.tables and cached(loop, PROMPT) >= 96


def test_a_file_that_cannot_be_deleted_still_counts_towards_the_size(tmp_path):
    with contextlib.closing(DiskCache(tmp_path, 400)) as disk:
        for number in range(6):
            failure = mock.patch("pathlib.Path.unlink", side_effect=PermissionError("it is open"))
            with failure if number == 3 else contextlib.nullcontext():
                disk.write(f"{number:064}.block", memoryview(bytes(196)), used=1000 * number)
                disk.flush()
    assert [int(file.stem) for file in files(tmp_path)] == [5, 4]


def test_a_disk_that_stands_still_holds_up_no_request_and_no_closing(tmp_path, monkeypatch):
    monkeypatch.setattr("specdec.kv_cache.disk._MAX_QUEUED_BYTES", 100)
    monkeypatch.setattr("specdec.kv_cache.disk._BYTES_PER_TOUCH", 0)
    disk = DiskCache(tmp_path, 1 << 20)
    monkeypatch.setattr("specdec.kv_cache.disk._LONGEST_WAIT", 0.01)
    with FileLock(tmp_path / SUBFOLDER / "lock"):  # as a process does that is stopped during a write
        assert cached(Loop(ScriptedModel(LOGITS, 6), disk=disk), PROMPT) == 0
        disk.close()
        assert not files(tmp_path)
    monkeypatch.undo()
    disk.close()
    assert 0 < len(files(tmp_path)) < 6


def test_the_writer_outlives_any_error(tmp_path):
    with contextlib.closing(DiskCache(tmp_path, 1000)) as disk:
        disk.write(f"{0:064}.block", memoryview(b"data"), used=None)
        disk.write(f"{1:064}.block", memoryview(b"data"), used=1)
    assert [int(file.stem) for file in files(tmp_path)] == [1]


def test_a_prefix_that_is_only_in_memory_is_saved_again_with_what_follows_it(tmp_path):
    with contextlib.closing(DiskCache(tmp_path, 1 << 20)) as disk:
        loop = Loop(ScriptedModel(LOGITS, 6), disk=disk)
        cached(loop, PROMPT[:50])
        disk.flush()
        shutil.rmtree(tmp_path / SUBFOLDER)
        cached(loop, PROMPT)
    assert after_a_restart(tmp_path) == 96


def test_the_files_of_a_public_prefix_stay_while_callers_use_it(tmp_path):
    for expected in (0, 96):
        with started(tmp_path, size=2000) as loop:
            pin = loop.pin(PROMPT, public=True)
            for seed in range(1, 40):
                cached(loop, PROMPT + text(40, seed), cache_key="a")
        assert pin.stats.cached_tokens == expected


def test_a_long_prefix_is_loaded_over_several_rounds_so_that_others_go_on(tmp_path):
    prompt = text(2000, 1)
    after_a_restart(tmp_path, prompt)
    assert after_a_restart(tmp_path, prompt) == 1984
    with started(tmp_path) as loop:
        other = loop.submit([1], max_tokens=99, speculate="off")
        loading = loop.submit(prompt, max_tokens=1)
        loop.step()
        assert other.chunks and 0 < loading.sequence.stats.cached_tokens <= 512
        loop.drain()
    assert loading.outcome.stats.cached_tokens == 1984


@posix
def test_a_tilde_means_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    after_a_restart("~/prefixes")
    assert len(files(tmp_path / "prefixes")) == 6
