"""Copy existing decoders into a bundle and describe them in its manifest."""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from specdec.bundle import hf_config
from specdec.bundle.licenses import Credit, carry_license
from specdec.bundle.manifest import Check, Manifest, ModelEntry, ProviderName, Variant, write_manifest
from specdec.bundle.pack.source import Source, read_source
from specdec.bundle.staging import staged
from specdec.errors import BundleError
from specdec.tokenizer import Tokenizer
from specdec.version import __version__

logger = logging.getLogger("specdec.bundle.pack")

Role = Literal["target", "draft"]
_UNCHECKED = Check("not run", note="packed as it was, with no checkpoint to compare with")


def pack(
    target: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    draft: str | os.PathLike[str] | None = None,
    providers: Sequence[ProviderName] = (),
    force: bool = False,
) -> Manifest:
    """Write the bundle `output`. With no `providers`, each graph serves the one it was built for."""
    sources = [read_source(Path(path)) for path in (target, draft) if path is not None]
    if any(source.graph.resolve().is_relative_to(os.path.realpath(output)) for source in sources):
        raise BundleError(f"{os.fspath(output)!r} holds a model that is being packed. Name another folder.")
    tokenizers = [Tokenizer.load(source.folder) for source in sources]
    end_tokens = hf_config.end_tokens(sources[0].folder, tokenizers[0])
    sampling = hf_config.sampling_defaults(sources[0].folder)

    with staged(output, force=force, needs_bytes=sum(source.size for source in sources)) as folder:
        hf_config.copy_tokenizer(sources[0].folder, folder / "tokenizer")
        target_entry = _place(sources[0], folder, "target", "tokenizer", providers, move=False)
        draft_entry = None
        if draft is not None:
            tokenizer = "tokenizer"
            if not tokenizers[0].agrees_with(tokenizers[1]):
                logger.warning(
                    "The draft has another tokenizer. The text stays exact, "
                    "but fewer draft tokens will be accepted."
                )
                tokenizer = "draft-tokenizer"
                hf_config.copy_tokenizer(sources[1].folder, folder / tokenizer)
            draft_entry = _place(sources[1], folder, "draft", tokenizer, providers, move=False)
        for role, source in zip(("target", "draft"), sources, strict=False):
            carry_license(source.folder, folder, Credit(role, source.folder.resolve().name, None))
        manifest = Manifest(target_entry, draft_entry, end_tokens, sampling, exporter_version=__version__)
        return write_manifest(folder, manifest)


def pack_model(
    source: Path,
    bundle: Path,
    role: Role,
    *,
    tokenizer: str = "tokenizer",
    providers: Sequence[ProviderName] = (),
    move: bool = False,
) -> ModelEntry:
    """Put one decoder into a bundle under way. The caller adds the tokenizer and the manifest."""
    return _place(read_source(source), bundle, role, tokenizer, providers, move)


def _place(
    source: Source, bundle: Path, role: Role, tokenizer: str, providers: Sequence[ProviderName], move: bool
) -> ModelEntry:
    home = f"{role}/stock-{source.precision}"
    graph = "model.onnx" if "model.onnx" not in source.weights else "graph.onnx"
    for name, new_name in [(source.graph.name, graph), *((name, name) for name in source.weights)]:
        destination = bundle / home / new_name
        destination.parent.mkdir(parents=True, exist_ok=True)
        (shutil.move if move else shutil.copyfile)(source.graph.parent / name, destination)
    variants = tuple(
        Variant(provider, source.precision, "stock", f"{home}/{graph}", source.cache, _UNCHECKED)
        for provider in dict.fromkeys(providers or [source.provider])
    )
    return ModelEntry(
        source=source.folder.resolve().name,
        revision=None,
        architecture=source.architecture,
        vocab_size=source.vocab_size,
        context_length=source.context_length,
        tokenizer=tokenizer,
        variants=variants,
    )
