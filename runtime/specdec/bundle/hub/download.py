"""Fetching a published bundle into specdec's cache."""

import errno
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from specdec.bundle.manifest import MANIFEST, Bundle
from specdec.errors import BundleError

_HUB_ID = re.compile(r"(?!models/)((\w[\w.-]*)/\w[\w.-]*)(?:@(\S+))?")


@dataclass(frozen=True)
class HubId:
    """owner/name, or owner/name@revision with a branch, a tag or a commit."""

    repository: str
    revision: str | None = None

    @classmethod
    def parse(cls, name: object) -> "HubId | None":
        """None for a path, which is any name whose first part is `models` or a folder here."""
        match = _HUB_ID.fullmatch(name) if isinstance(name, str) else None
        return cls(match[1], match[3]) if match and not os.path.exists(match[2]) else None

    def __str__(self) -> str:
        return f"{self.repository}@{self.revision}" if self.revision else self.repository

    def look_up(self) -> tuple[str, set[str]]:
        """The commit that this names on the hub now, and its files."""
        from huggingface_hub import constants, model_info

        try:
            info = model_info(self.repository, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:  # the versions of huggingface_hub use different HTTP libraries
            raise BundleError(f"The hub cannot be asked about {self} ({type(error).__name__}).") from error
        return str(info.sha), {file.rfilename for file in info.siblings or ()}

    def fetched_commit(self) -> str | None:
        """The commit of this checkpoint in the hub's own cache, if any program has put it there."""
        from huggingface_hub import errors, try_to_load_from_cache

        try:
            config = try_to_load_from_cache(self.repository, "config.json", revision=self.revision)
        except errors.HFValidationError:
            return None
        return Path(config).parent.name if isinstance(config, str) else None


def download(name: str, cache_folder: Path) -> Bundle:
    """Bring the cached copy up to date. If the hub is out of reach, the copy serves as it is."""
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    repository, _, revision = name.partition("@")
    # Not the hub's own cache, whose links ONNX Runtime refuses to follow.
    folder = (
        cache_folder / "bundles" / (f"{repository}@{quote(revision, safe='')}" if revision else repository)
    )
    try:
        # The manifest comes first, before gigabytes of something else.
        hf_hub_download(repository, MANIFEST, revision=revision or None, local_dir=folder)
        snapshot_download(repository, revision=revision or None, local_dir=folder)
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise BundleError(
                f"Cannot keep {name!r} in the cache: {error}. Free some space, or name another cache folder."
            ) from error
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not offline:
            raise BundleError(
                f"{name!r} is on the hub, but is not a bundle. Make one with specdec-export from a "
                "checkpoint as transformers saves it, or with `specdec pack` from an ONNX decoder."
            ) from error
        raise BundleError(
            f"{name!r} is not a folder here, nor a bundle on the hub ({type(error).__name__}). "
            "Check the name and the network; for a private model, run `hf auth login` or set HF_TOKEN."
        ) from error
    bundle = Bundle.open(folder)
    _remove_stale_files(bundle)
    return bundle


def _remove_stale_files(bundle: Bundle) -> None:
    """A replaced bundle leaves weights that take room, and perhaps a chat template that would be read."""
    for path in bundle.folder.glob("[!.]*/**/*"):  # .cache/ holds huggingface_hub's own records
        if path.is_file() and path.relative_to(bundle.folder).as_posix() not in bundle.manifest.files:
            path.unlink(missing_ok=True)
