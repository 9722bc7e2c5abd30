"""Publishing a bundle in one commit, so that a repository holds the old bundle or the new and never a mix."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, errors, get_token

from specdec.bundle.hub.history import ATTRIBUTES, private_remainder
from specdec.bundle.hub.publication import Publication
from specdec.bundle.licenses import CARD
from specdec.bundle.manifest import MANIFEST
from specdec.bundle.strays import listed_files
from specdec.errors import BundleError

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


@dataclass(frozen=True)
class Published:
    url: str
    commit: str
    private: bool


def upload(
    publication: Publication, repository: str, card: str, *, private: bool | None = None, force: bool = False
) -> Published:
    """Make `repository` hold the bundle and its card, in place of an earlier bundle. Its other files stay.

    With `private` None, a new repository is private and an existing one stays as it is.
    """
    if not get_token():
        raise BundleError(f"Pushing needs a token for the hub. {_LOG_IN}")
    api = HfApi(library_name="specdec")
    with _explained(repository):
        existing = _look_up(api, repository)
    present = {file.rfilename for file in existing.siblings or ()} - {ATTRIBUTES} if existing else set()
    _check_place(repository, present, force)
    contents = {CARD: card.encode(), **publication.contents}
    ours = _earlier_bundle(api, repository, existing.sha) if existing and MANIFEST in present else set()
    if taken := sorted((present - ours - {CARD}) & contents.keys()):
        raise BundleError(
            f"{taken[0]!r} in {repository!r} is no part of the bundle there, and this one needs its name. "
            "Rename it, or name another repository."
        )
    was_private = bool(existing.private) if existing else True
    private = was_private if private is None else private
    if existing and was_private and not private:
        _check_history(api, repository, contents)
    with _explained(repository):
        if existing is None:
            api.create_repo(repository, private=True)
        if private and not was_private:
            api.update_repo_settings(repository, private=True)
        commit = api.create_commit(
            repository,
            [
                *(CommitOperationAdd(name, content) for name, content in contents.items()),
                *(CommitOperationDelete(name) for name in sorted((present & ours) - contents.keys())),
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


def _earlier_bundle(api: HfApi, repository: str, commit: str | None) -> set[str]:
    """The files that an earlier push wrote."""
    with _explained(repository), tempfile.TemporaryDirectory() as folder:
        listed = listed_files(
            Path(api.hf_hub_download(repository, MANIFEST, revision=commit, local_dir=folder))
        )
    if listed is None:
        raise BundleError(
            f"The {MANIFEST} in {repository!r} is damaged, so it does not tell which files are the bundle's. "
            "Name a new or empty repository."
        )
    return listed


def _check_history(api: HfApi, repository: str, contents: Mapping[str, bytes | Path]) -> None:
    with _explained(repository):
        remainder = private_remainder(api, repository, contents)
    if remainder:
        raise BundleError(
            f"Making {repository!r} public would also publish {remainder}. Push to a new repository. "
            "To publish the whole history, make this one public in its settings on the hub."
        )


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
