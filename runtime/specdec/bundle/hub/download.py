"""Fetching a published bundle into specdec's cache."""

import errno
from pathlib import Path

from specdec.bundle.manifest import MANIFEST, Bundle
from specdec.errors import BundleError


def download(repository: str, cache_folder: Path) -> Bundle:
    """Bring the cached copy up to date. If the hub is out of reach, the copy serves as it is."""
    from huggingface_hub import hf_hub_download, snapshot_download

    # Not the hub's own cache, whose links ONNX Runtime refuses to follow.
    folder = cache_folder / "bundles" / repository
    try:
        hf_hub_download(repository, MANIFEST, local_dir=folder)  # before gigabytes of something else
        snapshot_download(repository, local_dir=folder)
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise BundleError(
                f"Cannot keep {repository!r} in the cache: {error}. "
                "Free some space, or name another cache folder."
            ) from error
        raise BundleError(
            f"{repository!r} is not a folder here, nor a bundle on the hub ({type(error).__name__}). "
            "Check the name; for a private bundle, run `hf auth login` or set HF_TOKEN."
        ) from error
    bundle = Bundle.open(folder)
    _remove_stale_files(bundle)
    return bundle


def _remove_stale_files(bundle: Bundle) -> None:
    """A replaced bundle leaves weights that take room, and perhaps a chat template that would be read."""
    for path in bundle.folder.glob("[!.]*/**/*"):  # .cache/ holds huggingface_hub's own records
        if path.is_file() and path.relative_to(bundle.folder).as_posix() not in bundle.manifest.files:
            path.unlink(missing_ok=True)
