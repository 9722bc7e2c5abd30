"""Lets a command take an ordinary checkpoint in place of a bundle, by exporting it once into the cache."""

import contextlib
import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import filelock

from specdec.backend import PROVIDERS, LoadSettings, choose_provider
from specdec.bundle import MANIFEST, Bundle
from specdec.bundle.hub.download import HubId
from specdec.cli.export_process import can_export, run_export
from specdec.errors import BundleError
from specdec.settings import EngineSettings

log = logging.getLogger(__name__)

_CONFIGS = ("config.json", "adapter_config.json")
# A change to any other file of a checkpoint's folder, such as a training log, needs no new export.
_MODEL_FILES = (
    "*config.json",
    "*.safetensors*",
    "*token*",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
)
_INSTALL = "pip install 'specdec-onnx[export]' (or [export-latest], for the newest architectures)"


@dataclass(frozen=True)
class CachedExport:
    """The place in the cache of one checkpoint's bundle. A newer export replaces the older one."""

    parent: Path
    providers: tuple[str, ...]

    @property
    def folder(self) -> Path:
        return self.parent / "+".join(self.providers)

    @property
    def stamp(self) -> Path:
        """Records the state of the local folder that the bundle was made from."""
        return self.folder.with_suffix(".stamp")

    def open(self) -> Bundle | None:
        """None if the bundle is missing or damaged."""
        try:
            return Bundle.open(self.folder)
        except BundleError:
            return None

    def commit(self) -> str | None:
        bundle = self.open()
        return bundle.manifest.target.revision if bundle else None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Of two processes that want the same export, the second waits for the first."""
        lock = filelock.FileLock(self.folder.with_suffix(".lock"))
        try:
            self.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            log.warning("Another process is exporting this model. Waiting for it.")
            lock.acquire()
        except OSError as error:
            raise BundleError(f"Cannot write to the cache: {error}. Name another --cache-dir.") from error
        try:
            yield
        finally:
            lock.release()

    def write(self, name: str, arguments: list[str], *, offline: bool) -> None:
        log.info("Exporting %s for %s. Later runs reuse the bundle.", name, " and ".join(self.providers))
        if self.open() is None:  # the exporter would not replace a folder that has lost its manifest
            shutil.rmtree(self.folder, ignore_errors=True)
        flags = [f"--provider={provider}" for provider in self.providers]
        run_export(name, [*arguments, *flags, "--force", f"--output={self.folder}"], offline=offline)


def find_bundle(name: str, load: dict[str, Any]) -> str:
    """The folder of the export of the checkpoint `name`. Anything else is left for the engine to open."""
    if hub_id := HubId.parse(name):
        return _from_hub(hub_id, load)
    has_config = any(os.path.isfile(os.path.join(name, config)) for config in _CONFIGS)
    if has_config and not os.path.exists(os.path.join(name, MANIFEST)):
        return _from_folder(name, load)
    return name


def _from_hub(model: HubId, load: dict[str, Any]) -> str:
    cached = _cached_export(f"{model.repository}@{quote(model.revision or 'main', safe='')}", load)
    exported = cached.commit()
    if exported and exported == model.revision:  # a commit never changes
        return _reuse(cached)
    offline = False
    try:
        commit, files = model.look_up()
    except BundleError as error:
        if exported:
            log.warning("%s The earlier export, of commit %.8s, serves as it is.", error, exported)
            return _reuse(cached)
        if not (fetched := model.fetched_commit()):
            return str(model)  # the engine finds a downloaded bundle, or says what is wrong
        commit, offline = fetched, True
    else:
        if MANIFEST in files or files.isdisjoint(_CONFIGS):
            return str(model)
    if exported == commit:
        return _reuse(cached)
    if exported and not can_export():
        log.warning(
            "%s has changed on the hub, but the export of commit %.8s serves. For a new one: %s.",
            model,
            exported,
            _INSTALL,
        )
        return _reuse(cached)
    _check_can_export(str(model), cached)
    with cached.locked():
        if cached.commit() != commit:
            revision = [f"--revision={model.revision}"] if model.revision else []
            cached.write(str(model), [model.repository, *revision, "--recipe=auto"], offline=offline)
    return str(cached.folder)


def _from_folder(name: str, load: dict[str, Any]) -> str:
    """A folder's export takes no recipe and stays offline, since only a hub id allows the network."""
    source = Path(name).resolve()
    cached = _cached_export(f"{source.name:.80}-{hashlib.sha256(bytes(source)).hexdigest()[:12]}", load)
    files = sorted({path for pattern in _MODEL_FILES for path in source.glob(pattern) if path.is_file()})
    state = ascii([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])

    def is_current() -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return cached.stamp.read_bytes() == state.encode() and cached.open() is not None
        return False

    if is_current():
        return _reuse(cached)
    _check_can_export(name, cached)
    with cached.locked():
        if not is_current():
            cached.stamp.unlink(missing_ok=True)
            cached.write(name, [str(source)], offline=True)
            cached.stamp.write_bytes(state.encode())
    return str(cached.folder)


def _cached_export(key: str, load: dict[str, Any]) -> CachedExport:
    EngineSettings(**load)  # refuses a bad flag before the long wait
    provider = load.get("provider", "auto")
    if provider == "auto":
        provider = "cpu" if PROVIDERS["cuda"].why_unavailable() else "cuda"
    providers = tuple(dict.fromkeys([provider, load.get("draft_provider", provider)]))
    cache = LoadSettings(cache_dir=load.get("cache_dir")).cache_folder.absolute()
    return CachedExport(cache / "exports" / key, providers)


def _check_can_export(name: str, cached: CachedExport) -> None:
    for provider in cached.providers:
        choose_provider(provider)
    if not can_export():
        raise BundleError(f"{name!r} is a checkpoint, which must be exported first. For that: {_INSTALL}.")


def _reuse(cached: CachedExport) -> str:
    bundle = cached.open()
    drafters = list(bundle.manifest.by_role.items())[1:] if bundle else []
    draft = next((f"the {role} {model.source}" for role, model in drafters), "no draft")
    log.info("Using the export in %s, with %s. Delete that folder to export again.", cached.folder, draft)
    return str(cached.folder)
