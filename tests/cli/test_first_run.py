"""A checkpoint in place of a bundle. Whatever meets the stand-in hub is a process of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import psutil
import pytest

import stand_in_hub
from specdec.bundle import Bundle
from specdec.bundle.hub.download import HubId
from specdec.cli import first_run
from specdec.cli.export_record import ExportRecord, FolderSource, HubSource, exporter_lock, shipped_recipe
from specdec.errors import BundleError
from specdec.installing import extra_hint
from stand_in_hub import Repository

TARGET, DRAFT = "Qwen/Qwen3-8B", "Qwen/Qwen3-0.6B"  # a recipe's pair, whose names the tiny models take
ASK = ("Hi", "--max-tokens=4", "--provider=cpu", "--temperature=0")


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECDEC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(tiny_bundle, tmp_path, monkeypatch):
    with stand_in_hub.running() as hub:
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        for name, value in (hub.variables() | {"HF_HOME": str(tmp_path / "home")}).items():
            monkeypatch.setenv(name, value)
        hub.repositories[TARGET] = Repository(contents(tiny_bundle.parent / "target"))
        hub.repositories[DRAFT] = Repository(contents(tiny_bundle.parent / "draft"))
        yield hub


def finish(process, code=0):
    out, err = (stream.decode() for stream in process.communicate(timeout=180))
    assert process.returncode == code and "Traceback" not in err, err
    return out, err


@pytest.fixture
def exports(tiny_bundle, monkeypatch):
    """Stands in for the child process, and lists its calls. The hub's commit is `exports.commit`."""

    class Calls(list):
        commit = "a" * 40

    def export(name, arguments, *, offline):
        calls.append((arguments, offline))
        folder = Path(arguments[-1].removeprefix("--output="))
        shutil.copytree(tiny_bundle, folder, dirs_exist_ok=True)
        if hub_id := HubId.parse(name):
            record = ExportRecord((), (HubSource(hub_id, calls.commit),), None)
        else:
            record = ExportRecord((FolderSource.of(Path(arguments[0])),), (), None)
        record.write(Path(arguments[-2].removeprefix("--record=")), folder)

    def look_up(_):
        if calls.commit is None:
            raise BundleError("The hub is down.")
        return calls.commit, {"config.json"}

    calls = Calls()
    monkeypatch.setattr(first_run, "run_export", export)
    monkeypatch.setattr(HubId, "look_up", look_up)
    return calls


@pytest.fixture
def folder(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle.parent / "target", tmp_path / "my model")


def test_two_processes_share_one_export_which_then_serves_offline(hub, spawn, cache):
    pair = [spawn("generate", TARGET, *ASK) for _ in range(2)]
    (first, one), (second, other) = map(finish, pair)
    assert first == second != "\n"
    assert (one + other).count("Exporting") == 1 and "100%" in one + other
    manifest = Bundle.open(cache / f"exports/{TARGET}@main/cpu").manifest
    assert (manifest.target.source, manifest.draft.source) == (TARGET, DRAFT)  # the first is the served name
    assert manifest.target.revision == hub.repositories[TARGET].commit

    out, err = finish(spawn("generate", TARGET, *ASK, env={"HF_HUB_OFFLINE": "1"}))
    assert out == first and "Exporting" not in err

    home = cache / f"exports/{TARGET}@main"
    record = ExportRecord.read(home / "cpu.sources", home / "cpu")
    assert record.hub == tuple(HubSource(HubId(n), hub.repositories[n].commit) for n in (TARGET, DRAFT))
    assert record.recipe == shipped_recipe("qwen3-8b") is not None


def test_a_bundle_on_the_hub_is_not_exported(hub, spawn, tiny_bundle, cache):
    hub.repositories["acme/ready"] = Repository(contents(tiny_bundle) | {"config.json": b"{}"})
    hub.repositories["acme/gguf"] = Repository({"model.gguf": b""})
    finish(spawn("generate", "acme/ready@v1", *ASK))
    assert Bundle.open(cache / "bundles/acme/ready@v1")
    assert "is on the hub, but is not a bundle" in finish(spawn("generate", "acme/gguf", *ASK), 1)[1]
    assert not (cache / "exports").exists()


def test_a_dry_run_fetches_no_weight(hub, tmp_path):
    command = [sys.executable, "-m", "specdec_export", "--recipe=qwen3-8b", "--dry-run"]
    out, _ = finish(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
    size = sum(len(repository.files["model.safetensors"]) for repository in hub.repositories.values())
    assert f"download  {size / 1e6:.1f} MB" in out
    fetched = {path.name for path in (tmp_path / "home").rglob("*")}
    assert "config.json" in fetched and "model.safetensors" not in fetched


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_child_too(number, spawn, folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\n"
        "if 'specdec_export' in sys.orig_argv: print('stalled', file=sys.stderr, flush=True); time.sleep(60)"
    )
    parent = spawn("generate", folder, *ASK, env={"PYTHONPATH": str(tmp_path)})
    next(line for line in parent.stderr if b"stalled" in line)
    (child,) = psutil.Process(parent.pid).children()
    for process in (parent, child) if number == signal.SIGINT else (parent,):  # a terminal signals both
        process.send_signal(number)
    assert parent.wait(30) == 128 + number
    assert not child.is_running()


def test_a_new_commit_is_exported_again_if_it_can_be(cli, exports, monkeypatch):
    for commit, count in (("a" * 40, 1), ("a" * 40, 1), ("b" * 40, 2)):
        exports.commit = commit
        cli("generate", "acme/model", *ASK)
        assert len(exports) == count
    exports.commit = None
    assert "Warning: The hub is down." in cli("generate", "acme/model", *ASK).stderr
    exports.commit = "c" * 40
    monkeypatch.setattr(first_run, "can_export", lambda: False)
    error = cli("generate", "acme/model", *ASK, code=1).stderr
    assert "acme/model on the hub has changed" in error and "name its folder" in error
    assert extra_hint("export") in cli("generate", "acme/other", *ASK, code=1).stderr
    assert len(exports) == 2


def test_a_pinned_commit_needs_the_hub_only_once(cli, exports, monkeypatch):
    name = f"acme/model@{exports.commit}"
    cli("generate", name, *ASK)
    assert f"--revision={exports.commit}" in exports[0][0]
    monkeypatch.setattr(HubId, "look_up", lambda _: pytest.fail("the hub was asked"))
    cli("generate", name, *ASK)


def test_a_folder_is_exported_offline_and_again_when_it_changes(cli, exports, folder, cache, monkeypatch):
    cli("generate", folder, *ASK)
    (folder / "train.log").write_text("no part of the model")
    cli("chat", folder, "--provider=cpu", stdin="")
    ((arguments, offline),) = exports
    assert offline and "--recipe=auto" not in arguments

    os.utime(folder / "model.safetensors", (1, 1))
    cli("warmup", folder, "--provider=cpu")
    next(cache.rglob("specdec.json")).unlink()  # a damaged export is made again
    cli("generate", folder, *ASK)
    assert len(exports) == 3

    monkeypatch.setattr(first_run, "can_export", lambda: False)
    cli("generate", folder, *ASK)
    os.utime(folder / "config.json", (1, 1))
    assert extra_hint("export") in cli("generate", folder, *ASK, code=1).stderr
    findings = json.loads(cli("doctor", folder, "--json", "--provider=cpu", code=1).stdout)["findings"]
    assert len(findings) > 1 and extra_hint("export") in findings[-1]["summary"]


def test_a_record_follows_a_draft_and_a_recipe(exports, monkeypatch):
    pinned, draft = HubSource(HubId(TARGET, "f" * 40), "f" * 40), HubSource(HubId(DRAFT), exports.commit)
    record = ExportRecord((), (pinned, draft), shipped_recipe("qwen3-8b"))
    assert record.changed_source(online=True) is None
    exports.commit = "b" * 40
    assert record.changed_source(online=True) == f"{DRAFT} on the hub"
    for fetched, changed in ((None, False), (draft.commit, False), ("c" * 40, True)):
        monkeypatch.setattr(HubId, "fetched_commit", lambda _, fetched=fetched: fetched)
        assert bool(record.changed_source(online=False)) == changed
    assert ExportRecord((), (), ("qwen3-8b", "older")).changed_source(online=True) == "the recipe qwen3-8b"


def test_an_export_with_no_record_of_its_own_is_made_again(cli, exports, folder, cache):
    cli("generate", folder, *ASK)
    next(cache.rglob("cpu.sources")).unlink()
    cli("generate", folder, *ASK)
    with next(cache.rglob("specdec.json")).open("a") as manifest:
        manifest.write("\n")
    cli("generate", folder, *ASK)
    assert len(exports) == 3


def test_an_adapters_export_follows_its_base_model(cli, folder, tmp_path, monkeypatch):
    import numpy as np
    from safetensors.numpy import load_file, save_file

    from specdec_export.cli import main

    def export_here(_, arguments, *, offline):
        main([*arguments, "--precision=fp32", "--max-context=32"], standalone_mode=False)

    monkeypatch.setattr(first_run, "run_export", export_here)
    adapter, stem = tmp_path / "adapter", "base_model.model.model.layers.0.self_attn.q_proj"
    adapter.mkdir()
    factors = {
        f"{stem}.lora_A.weight": np.ones((8, 64), "f"),
        f"{stem}.lora_B.weight": np.zeros((64, 8), "f"),
    }
    save_file(factors, adapter / "adapter_model.safetensors")
    link = tmp_path / "current"
    link.symlink_to(folder)
    first_version = shutil.copytree(folder, tmp_path / "first version")
    config = {"peft_type": "LORA", "base_model_name_or_path": str(link)}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    before = cli("generate", adapter, *ASK).stdout
    assert "Exporting" not in cli("generate", adapter, *ASK).stderr

    file = folder / "model.safetensors"
    stat, weights = file.stat(), {name: weight.copy() for name, weight in load_file(file).items()}
    save_file(weights | {"lm_head.weight": -weights["lm_head.weight"]}, file, {"format": "pt"})
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # as `cp -p` and tar leave it
    assert cli("generate", adapter, *ASK).stdout != before

    link.unlink()
    link.symlink_to(first_version)
    assert cli("generate", adapter, *ASK).stdout == before


def test_a_record_follows_a_relative_name(exports, tmp_path, monkeypatch):
    for name in ("here/base", "there/base", "there/acme/base"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    local = ExportRecord((FolderSource.of(Path("base")),), (), None)
    remote = ExportRecord((), (HubSource(HubId("acme/base"), exports.commit),), None)
    assert not any(record.changed_source(online=True) for record in (local, remote))
    monkeypatch.chdir(tmp_path / "there")
    assert all(record.changed_source(online=True) for record in (local, remote))


def test_the_exporter_of_a_killed_run_is_waited_for(cli, exports, spawn, folder, cache):
    cli("generate", folder, *ASK)
    record = next(cache.rglob("cpu.sources"))
    finished = record.rename(record.with_name("later"))
    with filelock.FileLock(exporter_lock(record)):  # an exporter that has outlived its command
        second = spawn("generate", folder, *ASK)
        next(line for line in second.stderr if b"Waiting" in line)
        finished.rename(record)
    assert "Exporting" not in finish(second)[1]


def test_a_bad_flag_is_refused_before_the_export(cli, exports, folder):
    assert "threads" in cli("generate", folder, "Hi", "--threads=0", code=1).stderr
    assert not exports
