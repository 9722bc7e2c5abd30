"""Publishing a bundle in one commit, so that a repository holds the old bundle or the new and never a mix."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, errors, get_token

from specdec.bundle.licenses import CARD
from specdec.bundle.manifest import MANIFEST, Bundle
from specdec.errors import BundleError

logger = logging.getLogger(__name__)

_ATTRIBUTES = ".gitattributes"
"""The hub puts this file into every repository, and keeps its list of large files there."""
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


@dataclass(frozen=True)
class Published:
    url: str
    commit: str
    private: bool


def upload(
    bundle: Bundle, repository: str, card: str, *, private: bool | None = None, force: bool = False
) -> Published:
    """Make `repository` hold the bundle and its card, and nothing else.

    With `private` None, a new repository is private and an existing one stays as it is.
    """
    if not get_token():
        raise BundleError(f"Pushing needs a token for the hub. {_LOG_IN}")
    api = HfApi(library_name="specdec")
    with _explained(repository):
        existing = _look_up(api, repository)
    present = {file.rfilename for file in existing.siblings or ()} - {_ATTRIBUTES} if existing else set()
    _check_place(repository, present, force)
    logger.info("Checking the hashes of %d files.", len(bundle.manifest.files))
    if altered := bundle.altered_files():
        raise BundleError(
            f"{altered[0]!r} differs from its hash in {MANIFEST}. Copy or export the bundle again."
        )

    # Only what the manifest lists is sent, so a stray file in the folder is never published.
    contents: dict[str, bytes | str] = {CARD: card.encode()}
    contents |= {name: str(bundle.path(name)) for name in (MANIFEST, *bundle.manifest.files)}
    was_private = bool(existing.private) if existing else True
    private = was_private if private is None else private
    with _explained(repository):
        if existing is None:
            api.create_repo(repository, private=True)
        if private and not was_private:
            api.update_repo_settings(repository, private=True)
        commit = api.create_commit(
            repository,
            [
                *(CommitOperationAdd(name, content) for name, content in contents.items()),
                *(CommitOperationDelete(name) for name in sorted(present - contents.keys())),
            ],
            commit_message="Replace the bundle" if MANIFEST in present else "Add the bundle",
            parent_commit=existing.sha if existing else None,  # fails if someone else has pushed meanwhile
        )
        if was_private and not private:  # last, so that a failed push shows nothing to the public
            api.update_repo_settings(repository, private=False)
    return Published(f"{api.endpoint}/{repository}", commit.oid, private)


def _look_up(api: HfApi, repository: str) -> ModelInfo | None:
    try:
        return api.model_info(repository)
    except errors.RepositoryNotFoundError:
        return None


def _check_place(repository: str, present: set[str], force: bool) -> None:
    if MANIFEST not in present and present - {CARD}:
        raise BundleError(
            f"{repository!r} holds files and is not a bundle, so it is left alone. "
            "Name a new or empty repository."
        )
    if present and not force:
        what = "a bundle" if MANIFEST in present else "a model card"
        raise BundleError(f"{repository!r} already holds {what}. Pass --force to replace it.")


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each major release of huggingface_hub has another HTTP client's errors
        cause = _first_cause(error)
        status = getattr(getattr(cause, "response", None), "status_code", None)
        reason = " ".join(str(getattr(cause, "server_message", None) or cause).split())[:300].rstrip(".")
        if status == 401:
            message = f"The hub does not accept the token. {_LOG_IN}"
        elif status == 403:
            message = (
                f"The hub forbids writing to {repository!r} ({reason}). Check the owner's name. {_LOG_IN}"
            )
        elif status in (409, 412):
            message = (
                f"{repository!r} was made or changed by someone else meanwhile. Look at it, and push again."
            )
        elif isinstance(error, ValueError) and CARD in str(error):
            message = f"The hub refuses the model card ({reason}). Give --license or --card."
        else:
            message = (
                f"Cannot push to {repository!r} ({reason}). "
                "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, and push again."
            )
        raise BundleError(message) from error


def _first_cause(error: BaseException) -> BaseException:
    """The hub's own answer, or else the system's error, under the layers that wrap it."""
    while getattr(error, "response", None) is None and (inner := error.__cause__ or error.__context__):
        error = inner
    return error
