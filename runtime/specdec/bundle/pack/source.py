"""A folder written by `optimum-cli export onnx` or by onnxruntime-genai's builder."""

import logging
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, cast, get_args

from specdec.bundle.context import UNSTATED_CONTEXT, rotary_switch, stated_context
from specdec.bundle.hf_config import read_config
from specdec.bundle.manifest import CacheShape, Precision, ProviderName, is_plain_path
from specdec.bundle.outline import Outline, read_outline
from specdec.errors import BundleError

logger = logging.getLogger("specdec.bundle.pack")

_PLAIN_INPUTS = {"input_ids", "attention_mask", "position_ids"}
_LONGROPE_TYPES = ("phi3", "phimoe", "phi3small")
_LONGROPE_EARLIEST_SWITCH = 4096
_ATTENTION_CAP = "attn_logit_softcapping"
_LOGIT_CAP = "final_logit_softcapping"
_PRECISIONS: dict[str, Precision] = {"float32": "fp32", "float16": "fp16"}
_CURE = "Export it with `optimum-cli export onnx --task text-generation-with-past`, or use specdec-export."


@dataclass(frozen=True)
class Source:
    folder: Path
    """Where the configuration and the tokenizer lie."""
    graph: Path
    weights: tuple[str, ...]
    """Files of external data, relative to the graph's folder."""
    architecture: str
    provider: ProviderName
    precision: Precision
    cache: CacheShape
    vocab_size: int
    context_length: int

    @property
    def size(self) -> int:
        return sum((self.graph.parent / name).stat().st_size for name in (self.graph.name, *self.weights))


def read_source(path: Path) -> Source:
    """`path` is the folder, or one .onnx file in it or in its onnx/."""
    folder = path.parent if path.is_file() else path
    if not folder.is_dir():
        raise BundleError(f"{str(path)!r} is not a folder. Give the folder that holds the .onnx file.")
    if not (folder / "config.json").is_file() and folder.resolve().name == "onnx":  # the hub's layout
        folder, path = folder.resolve().parent, path.absolute()
    genai = _section(read_config(folder / "genai_config.json"), "model")
    decoder, config = _section(genai, "decoder"), read_config(folder / "config.json")
    settings = config | _section(config, "text_config") | genai
    if not settings:
        raise BundleError(f"{str(folder)!r} has no config.json or genai_config.json. {_CURE}")
    if config.get("is_encoder_decoder") or "encoder" in genai:
        raise BundleError(f"{str(folder)!r} is an encoder-decoder model. Only decoders can be packed.")
    if settings.get("use_bidirectional_attention") in (True, "all"):
        raise BundleError(f"{str(folder)!r} does not generate text from left to right. Give a decoder.")

    graph = path if path.is_file() else _find_graph(folder, decoder.get("filename"))
    outline = read_outline(graph)
    cache = _cache_shape(graph, outline, decoder)
    _check_caps(graph, outline, settings)
    bits = [bits for bits, _ in outline.quantised_bits.most_common(1)]
    return Source(
        folder=folder,
        graph=graph,
        weights=_weight_files(graph, outline),
        architecture=str(settings.get("model_type") or settings.get("type") or "unknown"),
        provider=_provider(decoder),
        precision=("int8" if bits[0] > 4 else "int4") if bits else _PRECISIONS[cache.dtype],
        cache=cache,
        vocab_size=_size(
            "vocabulary size", graph, outline.outputs["logits"].shape[2], settings.get("vocab_size")
        ),
        context_length=_context_length(graph, outline, settings, has_config=bool(config)),
    )


def _check_caps(graph: Path, outline: Outline, settings: dict[str, Any]) -> None:
    """Optimum traces PyTorch's fused attention, which leaves out the cap on the scores."""
    kind = str(settings.get("model_type"))
    has_cap = {_ATTENTION_CAP: outline.caps_attention, _LOGIT_CAP: outline.caps_logits}
    if kind.startswith("gemma3"):  # its configuration has the field, but its attention never reads it
        del has_cap[_ATTENTION_CAP]
    for name, is_there in has_cap.items():
        if settings.get(name, kind == "gemma2") and not is_there:  # Gemma 2 has both by default
            raise BundleError(
                f"{str(graph)!r} lacks the soft cap that its config.json asks for ({name}), "
                "so it would compute another model. Export the checkpoint with specdec-export."
            )


def _context_length(graph: Path, outline: Outline, settings: dict[str, Any], has_config: bool) -> int:
    """The stated length, but no more than one set of rotary frequencies serves."""
    stated = [size for size in (settings.get("context_length"), stated_context(settings)) if size]
    context = _size("context length", graph, *stated or [UNSTATED_CONTEXT])
    # genai's builder gives a LongRoPE graph both sets, as a rule behind an If, and does not note the switch.
    chooses = any(operator == "If" for _, operator in outline.operators)
    is_long_phi = settings.get("type") in _LONGROPE_TYPES and context > _LONGROPE_EARLIEST_SWITCH
    if not has_config and (chooses or is_long_phi):
        raise BundleError(
            f"{str(graph)!r} may change its rotary frequencies in a long text, and genai_config.json does "
            "not say where. Copy the checkpoint's config.json into its folder."
        )
    switch = rotary_switch(settings)
    if switch is None or switch >= context:
        return context
    logger.warning(
        "%r changes its rotary frequencies past %d tokens, and a cache cannot follow that. "
        "The context ends there.",
        str(graph),
        switch,
    )
    return switch


def _section(config: dict[str, Any], name: str) -> dict[str, Any]:
    section = config.get(name)
    return section if isinstance(section, dict) else {}


def _find_graph(folder: Path, named: Any) -> Path:
    if isinstance(named, str) and is_plain_path(named):
        return folder / named
    found = sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))
    found = [path for path in found if path.name == "model.onnx"] or found
    if not found:
        raise BundleError(f"{str(folder)!r} has no .onnx file. For a checkpoint, use specdec-export.")
    if len(found) > 1:
        names = ", ".join(repr(path.name) for path in found[:8])
        raise BundleError(f"{str(folder)!r} has several graphs ({names}). Give the path of one of them.")
    return found[0]


def _cache_shape(graph: Path, outline: Outline, decoder: dict[str, Any]) -> CacheShape:
    def refusal(reason: str) -> BundleError:
        return BundleError(f"{str(graph)!r} {reason}. {_CURE}")

    layers = 0
    while f"past_key_values.{layers}.key" in outline.inputs:
        layers += 1
    names = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    pasts, presents = {f"past_key_values.{name}" for name in names}, {f"present.{name}" for name in names}
    if strange := sorted(outline.inputs.keys() - pasts - _PLAIN_INPUTS):
        if any(word in name for name in strange for word in ("conv", "ssm", "recurrent")):
            raise BundleError(
                f"{str(graph)!r} has a recurrent state, which cannot be cut back after a rejected token. "
                "Use a model with attention layers only."
            )
        raise refusal(f"has the input {strange[0]!r:.60}, which specdec does not feed")
    if not layers:
        raise refusal("has no KV-cache inputs")
    missing = ({"input_ids", "attention_mask"} | pasts) - outline.inputs.keys()
    if missing := missing | ({"logits"} | presents) - outline.outputs.keys():
        raise refusal(f"lacks {min(missing)!r}")

    if outline.overwrites_window:
        raise refusal("overwrites its cache past the sliding window, so a rejected token cannot be undone")
    logits = outline.outputs["logits"].shape
    if len(logits) != 3 or logits[1] == 1:
        raise refusal("gives logits for the last position only, so it cannot verify draft tokens")
    port, *others = {outline.inputs[name] for name in pasts}
    if others or len(port.shape) != 4 or port.shape[2] is not None:
        raise refusal("has a cache that is not [batch, heads, any length, head size] alike in every layer")
    if port.dtype not in _PRECISIONS:
        raise refusal(f"keeps its cache in {port.dtype}, and only float32 and float16 can be packed")
    heads = _size("number of heads", graph, port.shape[1], decoder.get("num_key_value_heads"))
    head_size = _size("head size", graph, port.shape[3], decoder.get("head_size"))
    return CacheShape(layers, heads, head_size, cast(Any, port.dtype))


def _size(name: str, graph: Path, *candidates: Any) -> int:
    for size in candidates:
        if type(size) is int and 0 < size < 1 << 31:
            return size
    raise BundleError(f"Neither {str(graph)!r} nor its configuration gives a usable {name}. {_CURE}")


def _weight_files(graph: Path, outline: Outline) -> tuple[str, ...]:
    for name, size in outline.weight_files.items():
        if not is_plain_path(name.removeprefix("./")):
            raise BundleError(f"{str(graph)!r} names weights outside its folder ({name!r:.80}). {_CURE}")
        path = graph.parent / name
        if not path.is_file() or path.stat().st_size < size:
            raise BundleError(f"The weights {str(path)!r} are missing or cut short. Copy them again.")
    return tuple(sorted({PurePosixPath(name).as_posix() for name in outline.weight_files}))


def _provider(decoder: dict[str, Any]) -> ProviderName:
    """genai's builder writes a graph for one provider, and names it unless it is the CPU."""
    options = _section(decoder, "session_options").get("provider_options")
    entries = options if isinstance(options, list) else []
    names = [str(name).lower() for entry in entries if isinstance(entry, dict) for name in entry]
    return cast(ProviderName, next((name for name in names if name in get_args(ProviderName)), "cpu"))
