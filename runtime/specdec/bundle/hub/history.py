"""What a private repository would show, beside the bundle that is being pushed, if it became public."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.hf_api import RepoFile

ATTRIBUTES = ".gitattributes"
"""The hub puts this file into every repository, and keeps its list of large files there."""


def private_remainder(api: HfApi, repository: str, contents: Mapping[str, bytes | Path]) -> str | None:
    """In words, the first thing that the repository holds or once held and `contents` does not. Else None."""
    refs = api.list_repo_refs(repository)
    for ref in (*refs.branches, *refs.converts, *refs.tags):
        if ref.ref != "refs/heads/main":
            return f"the branch or tag {ref.name!r}"
    if discussion := next(iter(api.get_repo_discussions(repository)), None):
        return f"the discussion or pull request #{discussion.num}"
    known: set[tuple[str, str]] = set()
    for commit in api.list_repo_commits(repository):
        for file in api.list_repo_tree(repository, recursive=True, revision=commit.commit_id):
            if (
                not isinstance(file, RepoFile)
                or file.path == ATTRIBUTES
                or (file.path, file.blob_id) in known
            ):
                continue
            if file.path not in contents or not _is_same(file, contents[file.path]):
                return f"{file.path!r} as it was in commit {commit.commit_id[:8]}"
            known.add((file.path, file.blob_id))
    return None


def _is_same(file: RepoFile, content: bytes | Path) -> bool:
    """The hub names a large file by its SHA-256, and a small one as Git does."""
    if file.size != (len(content) if isinstance(content, bytes) else content.stat().st_size):
        return False
    digest = hashlib.sha256() if file.lfs else hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
    if isinstance(content, bytes):
        digest.update(content)
    else:
        with content.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest() == (file.lfs.sha256 if file.lfs else file.blob_id)
