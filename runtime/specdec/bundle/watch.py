"""Notices that a file was written to between the check of its hash and the end of its loading."""

import contextlib
from collections.abc import Iterable, Iterator

from specdec.bundle.hashes import identity
from specdec.bundle.manifest import MANIFEST, Bundle
from specdec.errors import BundleError


@contextlib.contextmanager
def unchanged(bundle: Bundle, names: Iterable[str]) -> Iterator[None]:
    """Raises if one of these files changes during the block, in place of any error that this caused there."""
    before = {name: _state(bundle, name) for name in names}
    try:
        yield
    finally:
        for name, state in before.items():
            if _state(bundle, name) != state:
                raise BundleError(
                    f"{name!r} changed while the bundle was loading, so it may not fit {MANIFEST}. "
                    f"Load {str(bundle.folder)!r} again when nothing writes to it."
                )


def _state(bundle: Bundle, name: str) -> tuple[int, ...] | None:
    try:
        return identity(bundle.folder / name)
    except OSError:
        return None
