"""Lets a command take an ordinary checkpoint in place of a bundle, by exporting it once into the cache."""

import hashlib
import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from specdec.backend import PROVIDERS, LoadSettings, choose_provider
from specdec.bundle import MANIFEST, Bundle
from specdec.bundle.hub.download import HubId
from specdec.bundle.strays import listed_files
from specdec.cli.export_process import can_export, run_export
from specdec.cli.export_record import ExportRecord, exporter_lock, waiting_for
from specdec.errors import BundleError
from specdec.installing import export_extra, extra_hint
from specdec.settings import EngineSettings

log = logging.getLogger(__name__)

_CONFIGS = ("config.json", "adapter_config.json")


@dataclass(frozen=True)
class CachedExport:
    """The place in the cache of one checkpoint's bundle. A newer export replaces the older one."""

    parent: Path
    providers: tuple[str, ...]

    @property
    def folder(self) -> Path:
        return self.parent / "+".join(self.providers)

    @property
    def record_file(self) -> Path:
        return self.folder.with_suffix(".sources")

    def open(self) -> Bundle | None:
        """None if the bundle is missing or damaged."""
        try:
            return Bundle.open(self.folder)
        except BundleError:
            return None

    def record(self) -> ExportRecord | None:
        """None if there is no whole bundle, or nothing says what it was made from."""
        return ExportRecord.read(self.record_file, self.folder) if self.open() else None

    def why_outdated(self, online: bool) -> str | None:
        """None if the bundle is there, and all its sources are as they were."""
        record = self.record()
        if record is None:
            return "nothing says what it was made from"
        source = record.changed_source(online)
        return f"{source} has changed" if source else None

    def write(self, name: str, arguments: list[str], reason: str, *, offline: bool) -> None:
        """Export, unless another process does so first. `reason` says why the last export does not serve."""
        for provider in self.providers:
            choose_provider(provider)
        if not can_export():
            cure = extra_hint(export_extra())
            if self.open() is None:
                raise BundleError(f"{name!r} is a checkpoint, which must be exported first. {cure}")
            raise BundleError(
                f"The export of {name!r} must be made again, since {reason}. "
                f"To run the old one as it is, name its folder, {str(self.folder)!r}. {cure}"
            )
        with waiting_for(self.folder.with_suffix(".lock")):
            with waiting_for(exporter_lock(self.record_file)):  # for the exporter of a run that was killed
                if self.why_outdated(online=not offline) is None:
                    return
                # The exporter replaces only what a manifest lists. This folder is in our own cache.
                if listed_files(self.folder / MANIFEST) is None:
                    shutil.rmtree(self.folder, ignore_errors=True)
                elif self.open():
                    log.info("The last export no longer serves, since %s.", reason)
            log.info("Exporting %s for %s. Later runs reuse the bundle.", name, " and ".join(self.providers))
            flags = [f"--provider={provider}" for provider in self.providers]
            flags += ["--force", f"--record={self.record_file}", f"--output={self.folder}"]
            run_export(name, [*arguments, *flags], offline=offline)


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
    reason = cached.why_outdated(online=True)
    if reason is None:
        return _reuse(cached)
    offline = False
    try:
        _, files = model.look_up()
    except BundleError as error:
        if not model.fetched_commit():
            if cached.open() is None:
                return str(model)  # the engine finds a downloaded bundle, or says what is wrong
            raise BundleError(
                f"{error} Its export must be made again, since {reason}. "
                f"To run the old one as it is, name its folder, {str(cached.folder)!r}."
            ) from error
        offline = True
    else:
        if MANIFEST in files or files.isdisjoint(_CONFIGS):
            return str(model)
    revision = [f"--revision={model.revision}"] if model.revision else []
    cached.write(str(model), [model.repository, *revision, "--recipe=auto"], reason, offline=offline)
    return str(cached.folder)


def _from_folder(name: str, load: dict[str, Any]) -> str:
    """A folder's export takes no recipe and stays offline, since only a hub id allows the network."""
    source = Path(name).resolve()
    cached = _cached_export(f"{source.name:.80}-{hashlib.sha256(bytes(source)).hexdigest()[:12]}", load)
    reason = cached.why_outdated(online=False)
    if reason is None:
        return _reuse(cached)
    cached.write(name, [str(source)], reason, offline=True)
    return str(cached.folder)


def _cached_export(key: str, load: dict[str, Any]) -> CachedExport:
    EngineSettings(**load)  # refuses a bad flag before the long wait
    provider = load.get("provider", "auto")
    if provider == "auto":
        provider = "cpu" if PROVIDERS["cuda"].why_unavailable() else "cuda"
    providers = tuple(dict.fromkeys([provider, load.get("draft_provider", provider)]))
    cache = LoadSettings(cache_dir=load.get("cache_dir")).cache_folder.absolute()
    return CachedExport(cache / "exports" / key, providers)


def _reuse(cached: CachedExport) -> str:
    bundle = cached.open()
    drafters = list(bundle.manifest.by_role.items())[1:] if bundle else []
    draft = next((f"the {role} {model.source}" for role, model in drafters), "no draft")
    log.info("Using the export in %s, with %s. Delete that folder to export again.", cached.folder, draft)
    return str(cached.folder)
