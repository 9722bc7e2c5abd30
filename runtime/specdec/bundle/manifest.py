"""The manifest of a bundle: all that export and runtime share. docs/bundle.md describes the format."""

import dataclasses
import json
import math
import os
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

import msgspec

from specdec.bundle.cache_folder import default_cache_folder
from specdec.bundle.hashes import has_hash, hash_file
from specdec.bundle.vision import Encoder, VisionEntry
from specdec.errors import BundleError
from specdec.options import SamplingDefaults, TokenId

FORMAT = 3
"""The newest. A bundle has the oldest format that can describe it: see `Manifest.oldest_format`."""
MANIFEST = "specdec.json"
MAX_MANIFEST_BYTES = 4 << 20

MAX_STEP = 256
"""The widest pass. Caches and position tables reach this far past the context, for padding."""
PAGED_GRAPH = "paged.onnx"
"""A second graph that may lie beside a variant's own, over the same weights."""
PAGED_HEAD_GRAPH = "paged_head.onnx"
"""The same for a head's graph. A bundle has it only together with the target's `PAGED_GRAPH`."""
KERNEL_GRAPH = "kernel.onnx"
"""The paged graph in specdec's own CUDA operators. It lies only beside a `PAGED_GRAPH`."""
KERNEL_HEAD_GRAPH = "kernel_head.onnx"
"""The same for a head's graph. A bundle has it only together with the target's `KERNEL_GRAPH`."""
BLOCK_SIZE = 256
"""Tokens in a block of a paged cache: the least that flash attention takes for every size of head."""

ProviderName = Literal["cpu", "cuda", "tensorrt", "webgpu"]
Precision = Literal["fp32", "fp16", "bf16", "int8", "int4", "fp8"]
GraphKind = Literal["fused", "in-place", "standard", "stock"]
HeadKind = Literal["eagle3", "dflash", "mtp", "dspark", "dflash2", "peagle", "gemma4_assistant"]
TransitionsKind = Literal["vanilla", "gated", "rnn", "selector"]
Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
Version = Annotated[str, msgspec.Meta(pattern=r"\A[0-9A-Za-z.+!-]{1,64}\Z")]
_FORMAT_1_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_FORMAT_2_HEADS = ("eagle3", "dflash", "mtp")
_WIDEST_IMAGE = 4096  # tokens
_ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4}


@dataclass(frozen=True)
class File:
    size: int
    sha256: str


@dataclass(frozen=True)
class CacheLayer:
    heads: Size
    head_size: Size
    shares: int | None = None
    """An earlier layer whose buffers are this one's too. Both write the same keys and values."""


@dataclass(frozen=True)
class StateShape:
    """What each recurrent layer of a hybrid keeps for a slot: a history of its inputs, and maybe a matrix."""

    layers: Size
    channels: Size
    taps: Annotated[int, msgspec.Meta(gt=1, le=64)]
    """Of its convolution."""
    window: Annotated[int, msgspec.Meta(gt=0, le=MAX_STEP)]
    """How many positions can be taken back."""
    dtype: Literal["float32", "float16", "bfloat16"]
    """Of the history. A matrix is float32."""
    matrix: tuple[Size, Size, Size] | None = None
    """The delta rule's (value heads, value size, key size). In Mamba-2 the last is the size of the state."""
    mamba: bool = False
    """The matrix is Mamba-2's, whose operator older releases lack."""

    @property
    def history(self) -> int:
        return self.window + self.taps - 1

    @property
    def bytes_per_slot(self) -> int:
        matrix = 4 * math.prod(self.matrix) if self.matrix else 0
        return self.layers * (self.history * self.channels * _ITEM_BYTES[self.dtype] + matrix)


@dataclass(frozen=True)
class CacheShape:
    """Each layer has a key and a value of [slots, heads, capacity, head_size]."""

    layers: Size
    heads: Size
    head_size: Size
    dtype: Literal["float32", "float16", "bfloat16"]
    uneven: tuple[CacheLayer, ...] = ()
    """Every layer, if they are not all alike."""
    state: StateShape | None = None
    """A hybrid's other layers, which are not among `layers`."""
    latent_size: Size | None = None
    """In latent attention, the size of a value: the latent vector. A key is then only the rotary part."""

    @property
    def each_layer(self) -> tuple[CacheLayer, ...]:
        return self.uneven or (CacheLayer(self.heads, self.head_size),) * self.layers

    @property
    def bytes_per_token(self) -> int:
        keys = sum(layer.heads * layer.head_size for layer in self.uneven if layer.shares is None)
        keys = keys or self.layers * self.heads * self.head_size
        values = self.layers * self.latent_size if self.latent_size else keys
        return (keys + values) * _ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Check:
    """How a graph's logits compared with transformers' at export."""

    status: Literal["passed", "lossy", "not run"]
    max_difference: float | None = None
    kl: float | None = None
    top_agreement: float | None = None
    note: str | None = None


@dataclass(frozen=True)
class Variant:
    """One graph of a model, made for one provider."""

    provider: ProviderName
    precision: Precision
    kind: GraphKind
    graph: str
    """The .onnx file. It has a folder to itself and its weights."""
    cache: CacheShape
    check: Check
    newer_nodes: bool = False
    """The CPU kernel's nodes have inputs or attributes that a release of format 2 would pass over: for a
    checkpoint's own integers, or for experts in groups, under sparsemixer or without a gate."""

    @property
    def format(self) -> int:
        """The oldest that can describe it."""
        if self.newer_nodes or self.cache.latent_size or (self.cache.state and self.cache.state.mamba):
            return 3
        return 2 if self.kind == "in-place" or self.cache.uneven or self.cache.state else 1


@dataclass(frozen=True)
class ModelEntry:
    source: str
    revision: str | None
    architecture: str
    vocab_size: Size
    context_length: Size
    tokenizer: str
    """A folder in the layout of `save_pretrained`. A draft that shares the target's names the same one."""
    variants: tuple[Variant, ...]
    reference: str | None = None
    """An .npz of transformers' scores on a short text, for `specdec doctor`."""
    expert_share: float | None = None
    """In a mixture of experts, the share of them that one token chooses. It shapes the planner's costs."""
    vision: VisionEntry | None = None
    """Set if it takes images."""

    @property
    def graphs(self) -> tuple[Variant | Encoder, ...]:
        return self.variants + (self.vision.encoders if self.vision else ())


@dataclass(frozen=True)
class Acceptance:
    """How often a head's first draft token was the target's greedy token, on the self-check's text."""

    rate: float
    chance: float
    """The rate of the same draft tokens in a shuffled order."""
    positions: int


@dataclass(frozen=True)
class TransitionsEntry:
    """How a block's draft tokens depend on their predecessors: see backend/transitions.py."""

    kind: TransitionsKind
    """One of DSpark's three Markov heads, or DFlash 2's selector."""
    file: str
    rank: Annotated[int, msgspec.Meta(gt=0, le=1 << 14)]
    candidates: Size | None = None
    """How many of a position's likeliest tokens it was trained to choose among. None: all."""

    @property
    def width(self) -> int:
        """Of the graph's `transition_inputs`. 0 if the graph has none."""
        return self.rank * {"vanilla": 0, "rnn": 3}.get(self.kind, 1)


@dataclass(frozen=True)
class HeadEntry:
    """A drafter that reads the target's hidden states. Each of its graphs lies beside the target's."""

    model: ModelEntry
    """Its `vocab_size` is the width of its logits, which may cover only some of the target's tokens."""
    kind: HeadKind
    size: Size
    """Of the vector that the target gives it for each position."""
    block: Annotated[int, msgspec.Meta(ge=0, le=64)] = 0
    """The tokens of one block, the first of which is the text's last. 0: it drafts step by step."""
    guesses: Annotated[int, msgspec.Meta(gt=0, le=64)] = 1
    """How many a pass gives: those of a block's last positions."""
    mask_token: TokenId = 0
    acceptance: Acceptance | None = None
    """None in a bundle from before it was measured."""
    transitions: TransitionsEntry | None = None


@dataclass(frozen=True)
class Manifest:
    target: ModelEntry
    draft: ModelEntry | None
    end_tokens: tuple[TokenId, ...]
    sampling: SamplingDefaults
    files: dict[str, File] = field(default_factory=dict)
    format: int = 1
    head: HeadEntry | None = None
    """A bundle has a draft model or a head, or neither."""
    exporter_version: Version | None = None
    """The release that exported or packed it. None in a bundle from before 0.2.0."""

    @property
    def oldest_format(self) -> int:
        """An older release passes over the fields that it does not know, so the number must keep it away.

        Format 2 adds in-place graphs, uneven caches, states and heads. Format 3 adds generation settings,
        further kinds of head, images, newer nodes on the CPU, Mamba-2 and latent attention.
        """
        if any(model.vision for model in self.models):
            return 3
        settings = vars(self.sampling)
        if any(value is not None for name, value in settings.items() if name not in _FORMAT_1_SAMPLING):
            return 3
        formats = [variant.format for model in self.models for variant in model.variants]
        if self.head:
            formats.append(2 if self.head.kind in _FORMAT_2_HEADS else 3)
        return max(formats, default=1)

    @property
    def models(self) -> tuple[ModelEntry, ...]:
        return tuple(self.by_role.values())

    @property
    def by_role(self) -> dict[str, ModelEntry]:
        models = {"target": self.target, "draft": self.draft, "head": self.head and self.head.model}
        return {role: model for role, model in models.items() if model}


@dataclass(frozen=True)
class Bundle:
    """A folder whose manifest is sound, and whose files are all there at their full size."""

    folder: Path
    manifest: Manifest
    sealed: bool = False
    """The manifest was read from the folder. One that is made in memory has no hashes to check."""

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "Bundle":
        folder = Path(folder)
        try:
            if not (folder / MANIFEST).is_file():
                problem = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
                raise BundleError(
                    f"{str(folder)!r} {problem}. Give a folder made by specdec-export or `specdec pack`."
                )
            with (folder / MANIFEST).open("rb") as file:
                bundle = cls(folder.resolve(), parse_manifest(file.read(MAX_MANIFEST_BYTES + 1)), sealed=True)
            bundle._check_files()
        except (OSError, ValueError, RuntimeError) as error:  # unreadable, a NUL in a name, a loop of links
            raise BundleError(
                f"Cannot read {str(folder)!r}: {error}. Check the path and its rights."
            ) from error
        return bundle

    def path(self, name: str) -> Path:
        """Where a name from the manifest lies. Never outside the bundle, not even through a link."""
        path = (self.folder / name).resolve()
        if not path.is_relative_to(self.folder):
            raise BundleError(
                f"{name!r} leads out of the bundle. Copy the bundle with real files, not links: "
                "`cp -RL` does, and so does `hf download --local-dir`."
            )
        return path

    def files_of(self, variant: Variant | Encoder) -> dict[str, File]:
        """The graph and the weights of a variant, or of a vision encoder."""
        folder = PurePosixPath(variant.graph).parent
        return {n: f for n, f in self.manifest.files.items() if PurePosixPath(n).is_relative_to(folder)}

    def common_files(self) -> set[str]:
        """The files that belong to no graph: tokenizers, templates, references and licences."""
        graphs = [graph for model in self.manifest.models for graph in model.graphs]
        return set(self.manifest.files).difference(*map(self.files_of, graphs))

    def check_hashes(self, names: Iterable[str], cache_folder: Path) -> None:
        """Refuse an altered file. A large one is read only if `cache_folder` has no record of this copy."""
        for name in sorted(names) if self.sealed else ():
            try:
                intact = has_hash(self.path(name), self.manifest.files[name].sha256, cache_folder)
            except OSError as error:
                raise BundleError(f"Cannot read {name!r}: {error}. Check its rights and the disk.") from error
            if not intact:
                raise BundleError(
                    f"{name!r} was altered or damaged: its SHA-256 is not the one in {MANIFEST}. "
                    f"Replace {str(self.folder)!r} with a new copy, download or export."
                )

    def altered_files(self) -> list[str]:
        """The files whose hash is not the manifest's. Reads the whole bundle, and trusts no record."""
        return [name for name, file in self.manifest.files.items() if describe(self.path(name)) != file]

    def _check_files(self) -> None:
        for name, file in self.manifest.files.items():
            path = self.path(name)
            if not path.is_file():
                raise BundleError(f"{name!r} is missing from the bundle. Copy or export the bundle again.")
            if (size := path.stat().st_size) != file.size:
                raise BundleError(
                    f"{name!r} has {size} bytes, not {file.size}: it was cut or altered. "
                    "Copy or export the bundle again."
                )
        for model in self.manifest.models:  # the tokenizer reads what it finds, listed or not
            for path in self.path(model.tokenizer).rglob("*"):
                self.path(path.relative_to(self.folder).as_posix())


def describe(path: Path, cache_folder: Path | None = None) -> File:
    return File(path.stat().st_size, hash_file(path, cache_folder))


def write_manifest(folder: Path, manifest: Manifest) -> Manifest:
    """Seal a folder: list every file in it, and write the manifest."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / MANIFEST)
    cache_folder = default_cache_folder()  # the records spare the first load from hashing the weights again
    files = {path.relative_to(folder).as_posix(): describe(path, cache_folder) for path in paths}
    sealed = dataclasses.replace(manifest, files=files, format=manifest.oldest_format)
    (folder / MANIFEST).write_text(json.dumps(dataclasses.asdict(sealed), indent=2) + "\n", encoding="utf-8")
    return sealed


def parse_manifest(data: bytes) -> Manifest:
    if len(data) > MAX_MANIFEST_BYTES:
        raise _damaged(f"it is over {MAX_MANIFEST_BYTES >> 20} MB")
    try:
        tree = json.loads(data, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise _damaged(f"it is not JSON ({error})") from error
    version = tree.get("format") if isinstance(tree, dict) else None
    if type(version) is not int or version < 1:
        raise _damaged("it has no format version")
    if version > FORMAT:
        raise BundleError(
            f"The bundle has format {version}; this release reads up to {FORMAT}. Upgrade specdec."
        )
    try:
        manifest = msgspec.convert(tree, Manifest)  # unknown keys are passed over
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _damaged(textwrap.shorten(str(error), 300)) from error
    for name in manifest.files:
        _check_name(name)
    for model in manifest.models:
        _check_model(model, manifest.files)
    if manifest.head:
        _check_head(manifest.head, manifest)
    return manifest


def _check_head(head: HeadEntry, manifest: Manifest) -> None:
    if manifest.draft or head.guesses > max(head.block, 1) or head.mask_token >= manifest.target.vocab_size:
        raise _damaged("its head does not fit the rest")
    if head.transitions and (not head.block or head.transitions.file not in manifest.files):
        raise _damaged("its head's transitions do not fit the rest")
    homes = {(v.provider, v.kind, PurePosixPath(v.graph).parent) for v in manifest.target.variants}
    for variant in head.model.variants:
        home = (variant.provider, "fused", PurePosixPath(variant.graph).parent)
        if home not in homes or variant.kind != "fused" or variant.provider not in ("cpu", "cuda"):
            raise _damaged(f"the head {variant.graph!r} lies beside no graph that can have one")


def _check_model(model: ModelEntry, files: dict[str, File]) -> None:
    _check_name(model.tokenizer)
    if not model.variants:
        raise _damaged(f"{model.source!r} has no graph")
    named = [each.graph for each in model.graphs] + [f"{model.tokenizer}/tokenizer.json"]
    for name in named + ([model.reference] if model.reference else []):
        if name not in files:
            raise _damaged(f"{name!r} is not among its files")
    for variant in model.variants:
        _check_cache(variant)
    if model.vision and model.vision.whole_images and model.vision.processor.widest_run > _WIDEST_IMAGE:
        raise _damaged(f"an image of {model.source!r} is too wide for one pass")


def _check_cache(variant: Variant) -> None:
    if variant.cache.state and (variant.kind != "fused" or variant.provider not in ("cpu", "cuda")):
        raise _damaged(f"{variant.graph!r} is no graph that can have a recurrent state")
    layers = variant.cache.uneven
    is_fused_for_cpu = (variant.kind, variant.provider) == ("fused", "cpu")
    if variant.cache.latent_size and (layers or variant.cache.heads > 1 or not is_fused_for_cpu):
        raise _damaged(f"{variant.graph!r} is no graph that can have a latent cache")
    if layers and (len(layers) != variant.cache.layers or variant.kind == "stock"):
        raise _damaged(f"the layers of its cache do not fit {variant.graph!r}")
    for index, layer in enumerate(layers):
        if layer.shares is not None and not (
            0 <= layer.shares < index and layers[layer.shares] == CacheLayer(layer.heads, layer.head_size)
        ):
            raise _damaged(f"layer {index} of a cache shares with no earlier layer of its shape")


def is_plain_path(name: str) -> bool:
    """Whether `name` is relative and only descends, on every system."""
    return name.isprintable() and not {"", ".", ".."} & set(name.split("/")) and not set(name) & set("\\:")


def _check_name(name: str) -> None:
    if not is_plain_path(name):
        raise _damaged(f"{name!r} is not a plain path inside the bundle")


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number:.40} is not a finite number")
    return value


def _damaged(reason: str) -> BundleError:
    return BundleError(f"{MANIFEST} is damaged: {reason}. Copy or export the bundle again.")
