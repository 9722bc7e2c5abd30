"""Where a checkpoint's files are: in a folder, or on the hub. Weights are fetched only when asked for."""

import errno
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from specdec.bundle.licenses import CARD, LICENSE_FILES
from specdec.errors import BundleError

_SMALL_FILES = (
    "*config.json",
    "*.index.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    CARD,
    *LICENSE_FILES,
)


@dataclass(frozen=True)
class Source:
    """A checkpoint's folder: the user's own, or a snapshot in the hub's cache."""

    name: str
    """A hub id, or a folder's own name: the manifest records it, and must not reveal a local path."""
    folder: Path
    revision: str | None = None
    """The commit on the hub. None for a folder."""
    progress: bool = False
    asked_revision: str | None = None
    """The branch, tag or commit that was asked for. None stands for the main branch."""
    asked_path: Path | None = field(default=None, compare=False)
    """A folder as it was named. That may be relative or a link, and so lead elsewhere later."""

    @classmethod
    def find(
        cls, name: str | os.PathLike[str], revision: str | None = None, *, progress: bool = False
    ) -> "Source":
        """Locate a checkpoint, and fetch its configuration, tokenizer and licence."""
        text = os.fspath(name)
        if os.path.isdir(text):
            if revision:
                raise BundleError(f"{text!r} is a folder, which has no revisions. Leave the revision out.")
            folder = Path(text).resolve()
            return cls(folder.name, folder, asked_path=Path(text))
        if os.path.exists(text):
            raise BundleError(f"{text!r} is a file. Name the checkpoint's folder, the one with config.json.")
        if not isinstance(name, str) or text.startswith((".", "~")) or os.path.isabs(text) or not text:
            raise BundleError(f"There is no folder {text!r}. Check the path, or give a hub id (owner/name).")
        folder = _download(text, revision, _SMALL_FILES, progress=False)
        return cls(text, folder, folder.name, progress, revision)

    def fetch(self, names: Sequence[str]) -> bool:
        """Download any of these files that are missing. False if the checkpoint lacks one."""
        if self.revision and not self._has(names):
            _download(self.name, self.revision, names, self.progress)
        return self._has(names)

    def _has(self, names: Sequence[str]) -> bool:
        return all((self.folder / name).is_file() for name in names)


def _download(name: str, revision: str | None, patterns: Sequence[str], progress: bool) -> Path:
    from huggingface_hub import errors, snapshot_download, utils

    silence = not progress and not utils.are_progress_bars_disabled()  # type: ignore[attr-defined]
    try:
        if silence:
            utils.disable_progress_bars()  # type: ignore[attr-defined]
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except errors.GatedRepoError as error:
        raise BundleError(
            f"{name!r} is gated. Accept its terms on its hub page, then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise BundleError(
            f"{name!r} has no revision {revision!r}. Give a branch, a tag or a commit."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise BundleError(
            f"{name!r} is neither a folder nor a model on the hub. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN."
        ) from error
    except (OSError, RuntimeError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise BundleError(
                f"The disk filled up while {name!r} was fetched. Free some, or move HF_HOME."
            ) from error
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise BundleError(
            f"{name!r} is not a folder, and cannot be fetched from the hub ({reason}). "
            "Check the name, the network and HF_HUB_OFFLINE."
        ) from error
    finally:
        if silence:
            utils.enable_progress_bars()  # type: ignore[attr-defined]
