"""What a model's graphs will weigh, and the memory that writing them takes, from shapes alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, prod

from specdec.bundle import MAX_STEP, GraphKind
from specdec_export.check.compare import checking_bytes
from specdec_export.check.reference import CHECKED_POSITIONS
from specdec_export.checkpoint.streaming import MAMBA_CHUNK
from specdec_export.graph.lower import graph_kind
from specdec_export.job import Job
from specdec_export.plan.builds import Build
from specdec_export.plan.extras import has_transformers_5
from specdec_export.quantize.blocks import BLOCK
from specdec_export.quantize.conditioning import OUTLIERS
from specdec_export.trace.modules import find_parts
from specdec_export.trace.parts import (
    Attention,
    Embedding,
    Experts,
    Linear,
    Mamba,
    Part,
    Recurrent,
    WithMatrix,
    linears_of,
)
from specdec_export.trace.reader import ModuleReader

_LIBRARIES_BYTES = 600_000_000  # torch, transformers and ONNX Runtime, once imported


@dataclass(frozen=True)
class GraphEstimate:
    build: Build
    kind: GraphKind
    file_bytes: int
    token_bytes: int
    """The KV cache of one token."""
    state_bytes: int
    """The recurrent layers' state of one sequence."""


@dataclass(frozen=True)
class Estimate:
    graphs: tuple[GraphEstimate, ...]
    memory_bytes: int
    """The peak of the export."""


def estimate(job: Job) -> Estimate:
    if job.why_not_fused:
        return _stock(job)
    parts = find_parts(job.checkpoint)
    listed = list(parts.values())
    if job.head:  # only its weights would tell whether it shares the LM head, so that is counted
        head = ModuleReader(job.head)
        listed += [head.linear([path], "other", None) for path in _matrices(job.head.shapes)]
    graphs = tuple(
        GraphEstimate(
            build,
            graph_kind(build, parts),
            int(sum(_part_bytes(part, build) for part in listed) + _rotary_bytes(job, listed, build)),
            _token_bytes(listed, build),
            sum(4 * _state_size(part) for part in listed if isinstance(part, Recurrent)),
        )
        for build in job.builds
    )
    return Estimate(graphs, _export_memory(job, listed, graphs))


def _matrices(shapes: dict[str, tuple[int, ...]]) -> list[str]:
    """The paths of a head's linear layers."""
    return [
        name.removesuffix(".weight")
        for name, shape in shapes.items()
        if len(shape) == 2 and "embed" not in name
    ]


def _stock(job: Job) -> Estimate:
    """Optimum holds three and a half copies of the weights in fp32, and leaves the embedding in floats."""
    checkpoint, config = job.checkpoint, job.checkpoint.config
    count, width = checkpoint.parameter_count, getattr(config, "hidden_size", 0)
    embedding, heads = checkpoint.vocab_size * width, getattr(config, "num_attention_heads", 1)
    kv_width = width * (getattr(config, "num_key_value_heads", None) or heads) // heads
    token_bytes = 2 * 4 * kv_width * getattr(config, "num_hidden_layers", 0)
    linear = count - embedding * (not checkpoint.tied)
    graphs = []
    for build in job.fallback.builds:
        size = linear * (build.bits + 1) // 8 + 4 * embedding if build.quantized else 4 * count
        graphs.append(GraphEstimate(build, "stock", size, token_bytes, 0))
    return Estimate(tuple(graphs), 14 * count + 10**9)


def _export_memory(job: Job, parts: list[Part], graphs: tuple[GraphEstimate, ...]) -> int:
    """The stages run one after another, so the largest counts. docs/export.md compares it with real runs."""
    matrices = [linear for part in parts for linear in _all_linears(part)]
    matrix = 4 * max(prod(linear.shape) for linear in matrices)
    table = 4 * max(prod(part.shape) for part in parts if isinstance(part, Embedding))
    # transformers runs all the experts of a layer as one module, so they are in memory together.
    experts = 4 * max((_weight_count(part) for part in parts if isinstance(part, Experts)), default=0)
    logits = 4 * CHECKED_POSITIONS * job.checkpoint.vocab_size
    reference = 1.5 * max(matrix, table, experts) + 2 * logits + _scan_bytes(job, parts)
    writing = max(3 * matrix, 2 * table, experts) + logits
    # The self-check loads a whole graph, on the CPU if there is no GPU.
    loaded = [checking_bytes(g.build.provider, g.build.precision, g.file_bytes) for g in graphs]
    checking = max(loaded) + 2 * logits
    return int(_LIBRARIES_BYTES + max(reference, writing, checking))


def _scan_bytes(job: Job, parts: list[Part]) -> int:
    """transformers 4 computes a Mamba-2 layer's products by broadcasting, for all tokens at once."""
    if has_transformers_5():
        return 0
    tokens = CHECKED_POSITIONS * (
        2 if any(build.quantized for build in job.builds) else 1
    )  # with calibration
    layers = [part for part in parts if isinstance(part, Mamba)]
    sizes = [layer.value_heads * layer.key_size * (MAMBA_CHUNK + layer.value_size) for layer in layers]
    return 4 * tokens * max(sizes, default=0)


def _all_linears(part: Part) -> Iterator[Linear]:
    yield from linears_of(part)
    if isinstance(part, Attention) and part.latent:
        yield part.latent.expansion
    if isinstance(part, Experts):
        yield part.router
        for expert in part.experts:
            yield from linears_of(expert)


def _weight_count(part: Part) -> int:
    return sum(prod(linear.shape) for linear in _all_linears(part))


def _float_bytes(build: Build) -> int:
    return 4 if build.float_type == "float32" else 2


def _part_bytes(part: Part, build: Build) -> float:
    if isinstance(part, Embedding):
        width = 2 if build.abilities.kernel and build.quantized else _float_bytes(build)
        return 0 if part.tied_to else prod(part.shape) * width
    return sum(_linear_bytes(linear, build) for linear in _all_linears(part))


def _linear_bytes(linear: Linear, build: Build) -> float:
    count, is_head = prod(linear.shape), linear.role == "head"
    if (
        not build.quantized
        or linear.role in ("router", "expansion")
        or (is_head and build.keeps_lm_head_in_floats)
    ):
        return count * (2 if build.abilities.kernel and build.quantized else _float_bytes(build))
    if not build.abilities.kernel:
        return count * (build.bits / 8 + 2 / BLOCK)
    bits = 8 if is_head and not build.is_draft else build.bits
    scale_bytes = 2 / 128
    if build.source and build.keeps_values and not is_head:  # a scale and a zero point for each block
        scale_bytes = 3 / gcd(build.source.group, linear.shape[1], build.abilities.blocks[0])
    return count * (bits / 8 + scale_bytes) + linear.shape[0] * 2 * OUTLIERS  # codes, scales and outliers


def _rotary_bytes(job: Job, parts: list[Part], build: Build) -> int:
    sizes = {p.rotary.name: p.rotary.size for p in parts if isinstance(p, Attention) and p.rotary}
    width = 4 if build.dtype == "float32" else 2
    return width * sum(sizes.values()) * (job.checkpoint.context_length + MAX_STEP)


def _token_bytes(parts: list[Part], build: Build) -> int:
    layers = [part for part in parts if isinstance(part, Attention) and part.shares is None]
    width = 2 if build.quantized else _float_bytes(build)
    return sum(width * layer.kv_heads * (layer.head_size + layer.value_size) for layer in layers)


def _state_size(part: Recurrent) -> int:
    matrices = part.value_heads * part.key_size * part.value_size if isinstance(part, WithMatrix) else 0
    return matrices + prod(part.convolution.shape)
