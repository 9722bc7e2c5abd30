"""Reads a drafting head's config.json, in its authors' layout or that of vLLM's `speculators`."""

import logging
import math
import re
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

from specdec.bundle import HeadKind, TransitionsEntry, TransitionsKind
from specdec.bundle.hf_config import read_config
from specdec.errors import BundleError
from specdec_export.checkpoint.head_formats import SECTIONS, head_kind
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source

log = logging.getLogger("specdec.export")

Wiring = Literal["eagle3", "dflash", "mtp", "gemma4_assistant"]
"""The kinds of head that the others are variants of."""

_WIRINGS: dict[HeadKind, Wiring] = {
    "eagle3": "eagle3",
    "peagle": "eagle3",
    "dflash": "dflash",
    "dflash2": "dflash",
    "dspark": "dflash",
    "mtp": "mtp",
    "gemma4_assistant": "gemma4_assistant",
}
_TRANSITIONS_FILE = "target/transitions.npz"
_PEAGLE_BLOCK = 8
"""The depth that P-EAGLE's trainers default to, for a config.json that names none."""


class ConvolutionConfig(NamedTuple):
    """DFlash 2's convolutions over a block."""

    taps: int
    group_size: int
    """How many channels share the part of the kernel that depends on the token."""


class ClusterConfig(NamedTuple):
    """An assistant drafts only from the few clusters of its vocabulary that score highest."""

    total: int
    chosen: int


@dataclass(frozen=True)
class HeadConfig:
    kind: HeadKind
    layers: dict[str, Any]
    """The configuration of its decoder layers, as for a model of transformers."""
    taps: tuple[int, ...]
    """The target's hidden states that it reads. i is the input of layer i; with L layers, L is the output of
    the last, and L + 1 is that after the final norm."""
    vocab_size: int
    """Of its logits, which may cover only the commonest of the target's tokens."""
    projects_taps: bool = True
    """If not, it has no `fc`, and reads one hidden state as it is."""
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    norm_taps_together: bool = False
    norm_each_tap: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False
    """The hidden state that goes into the next step is the one after the final norm."""
    block: int = 0
    """The tokens of a block: the text's last, and then masks. 0 if it drafts step by step."""
    mask_token: int = 0
    scores_anchor: bool = False
    """Each position of a block predicts the token after it, and not its own."""
    causal: bool | None = None
    """Whether the tokens of a block look only backwards. None: they do in layers with a sliding window."""
    convolution: ConvolutionConfig | None = None
    transitions: TransitionsEntry | None = None
    shared_layers: tuple[str, ...] = ()
    """For an assistant: the types of the target's layers whose keys and values it reads."""
    clusters: ClusterConfig | None = None

    @property
    def wiring(self) -> Wiring:
        return _WIRINGS[self.kind]

    def is_causal(self, window: int | None) -> bool:
        """Of a layer with this sliding window."""
        return bool(window) if self.causal is None else self.causal

    @property
    def guesses(self) -> int:
        """How many one pass gives."""
        return self.block - 1 + self.scores_anchor if self.block else 1


def load_head_config(source: Source, target: Checkpoint) -> HeadConfig:
    fields = read_config(source.folder / "config.json")
    kind = head_kind(source.name, fields)
    try:
        config = _parse(kind, fields, target)
        _check_fit(source.name, config, fields, target)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BundleError(
            f"config.json of the head {source.name!r} lacks a field, or has a wrong one: {error!r:.100}. "
            "Fetch it again, or mend it."
        ) from error
    return config


def mtp_config(target: Checkpoint) -> HeadConfig:
    """A multi-token-prediction layer is one more of the target's own layers, with attention."""
    layers = target.config.to_dict() | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    if "layer_types" in layers:
        layers["layer_types"] = ["full_attention"]
    if layers.get("mlp_layer_types"):
        layers["mlp_layer_types"] = layers["mlp_layer_types"][-1:]
    return HeadConfig(
        "mtp",
        layers,
        (target.config.num_hidden_layers + 1,),
        target.vocab_size,
        norm_output=True,
        causal=True,
    )


def _parse(kind: HeadKind, fields: dict[str, Any], target: Checkpoint) -> HeadConfig:
    if kind == "mtp":
        return mtp_config(target)
    if kind == "gemma4_assistant":
        return _assistant(fields, target)
    if kind == "peagle":
        return _peagle(fields, target)
    return (_eagle if kind == "eagle3" else _dflash)(kind, fields, target)


def _options(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {name: value for key in SECTIONS for name, value in (fields.get(key) or {}).items()}


def _eagle(kind: HeadKind, fields: dict[str, Any], target: Checkpoint) -> HeadConfig:
    options, depth = _options(fields), target.config.num_hidden_layers
    layers = {"model_type": "llama"} | fields.get("transformer_layer_config", fields)
    projects_taps = bool(options.get("use_aux_hidden_state", True))
    return HeadConfig(
        kind,
        layers,
        _eagle_taps(fields, depth) if projects_taps else (depth + 1,),
        options.get("draft_vocab_size") or layers["vocab_size"],
        projects_taps=projects_taps,
        norm_taps_together=bool(options.get("norm_before_fc")),
        norm_each_tap=bool(options.get("fc_norm")),
        norm_before_residual=bool(options.get("norm_before_residual")),
        norm_output=bool(options.get("norm_output")),
        causal=True,
    )


def _peagle(fields: dict[str, Any], target: Checkpoint) -> HeadConfig:
    options = _options(fields)
    is_specforge = "speculators_model_type" not in fields and "ptd_token_id" not in fields
    if is_specforge and "norm_before_residual" not in options:  # it is a setting of the training there
        raise KeyError("norm_before_residual")
    methods = (fields.get("speculators_config") or {}).get("proposal_methods") or [{}]
    return replace(
        _eagle("peagle", fields, target),
        block=int(methods[0].get("speculative_tokens", _PEAGLE_BLOCK)),
        mask_token=int(options["ptd_token_id" if "ptd_token_id" in options else "mask_token_id"]),
        scores_anchor=True,
    )


def _eagle_taps(fields: dict[str, Any], depth: int) -> tuple[int, ...]:
    """Some trainers number a hidden state by the layer that gives it, and others by the one that reads it."""
    name = "eagle_aux_hidden_state_layer_ids"
    if listed := (fields.get("eagle_config") or {}).get(name):
        # SpecForge and NVIDIA both write this field. As in SGLang, a list from 1 on is taken as SpecForge's.
        return _outputs_of(listed) if listed[0] == 1 else tuple(listed)
    if listed := fields.get(name):
        return tuple(listed)
    if listed := fields.get("target_layer_ids"):  # DeepSpec
        return _outputs_of(listed)
    return 2, depth // 2, depth - 3


def _dflash(kind: HeadKind, fields: dict[str, Any], target: Checkpoint) -> HeadConfig:
    options, is_speculators = _options(fields), "speculators_model_type" in fields
    # Whatever the target is, the layers are Qwen3's, which have a window only with `use_sliding_window`.
    layers = fields.get("transformer_layer_config", fields) | {"model_type": "qwen3"}
    if "sliding_attention" in (layers.get("layer_types") or ()):
        layers["use_sliding_window"] = True
    if is_speculators:  # it copies the target's table into a plain embedding
        embedding_scale = 1.0
        causal = False if options.get("sliding_window_non_causal", kind == "dflash2") else None
    else:
        # The first DFlash calls the target's embedding module. Its successors read the bare table.
        usual_scale = _embedding_scale(target) if kind == "dflash" else 1.0
        embedding_scale = _positive(options, "input_embedding_scale") or usual_scale
        causal = options.get("causal") if options.get("is_causal") is None else options["is_causal"]
    return HeadConfig(
        kind,
        layers,
        tuple(options.get("aux_hidden_state_layer_ids") or _outputs_of(options["target_layer_ids"])),
        options.get("draft_vocab_size") or layers["vocab_size"],
        embedding_scale=embedding_scale,
        logit_scale=_positive(options, "output_multiplier") or 1.0,
        logit_cap=_positive(options, "final_logit_softcapping"),
        block=int(options["block_size"]),
        mask_token=int(options["mask_token_id"]),
        scores_anchor=bool(options.get("sample_from_anchor", kind == "dspark")),
        causal=causal,
        convolution=_convolution(options, layers["hidden_size"]) if kind == "dflash2" else None,
        transitions=_transitions(kind, options),
    )


def _convolution(options: dict[str, Any], hidden_size: int) -> ConvolutionConfig:
    config = ConvolutionConfig(_count(options, "conv_kernel_size"), _count(options, "conv_group_size"))
    if hidden_size % config.group_size:
        raise ValueError("conv_group_size")
    return config


def _transitions(kind: HeadKind, options: dict[str, Any]) -> TransitionsEntry | None:
    if kind == "dflash2":
        sizes = _count(options, "selector_rank"), _count(options, "selector_top_k")
        return TransitionsEntry("selector", _TRANSITIONS_FILE, *sizes)
    if kind != "dspark" or not options.get("markov_rank"):
        return None
    markov = options.get("markov_head_type", "vanilla")
    if markov not in get_args(TransitionsKind) or markov == "selector":
        raise ValueError(f"markov_head_type {markov}")
    return TransitionsEntry(markov, _TRANSITIONS_FILE, _count(options, "markov_rank"))


def _assistant(fields: dict[str, Any], target: Checkpoint) -> HeadConfig:
    layers = {"model_type": fields["model_type"].replace("assistant", "text")} | fields["text_config"]
    layers["num_kv_shared_layers"] = layers["num_hidden_layers"]
    clusters = None
    if fields.get("use_ordered_embeddings"):
        clusters = ClusterConfig(
            _count(fields, "num_centroids"), _count(fields, "centroid_intermediate_top_k")
        )
        if layers["vocab_size"] % clusters.total or clusters.chosen > clusters.total:
            raise ValueError("num_centroids or centroid_intermediate_top_k")
    return HeadConfig(
        "gemma4_assistant",
        layers,
        (target.config.num_hidden_layers + 1,),
        layers["vocab_size"],
        projects_taps=False,
        embedding_scale=_embedding_scale(target),
        causal=True,
        shared_layers=tuple(dict.fromkeys(layers["layer_types"])),
        clusters=clusters,
    )


def _count(options: dict[str, Any], name: str) -> int:
    if type(options[name]) is not int or options[name] < 1:
        raise ValueError(name)
    return int(options[name])


def _outputs_of(layers: list[int]) -> tuple[int, ...]:
    return tuple(layer + 1 for layer in layers)


def _embedding_scale(target: Checkpoint) -> float:
    """Gemma's embedding module multiplies its table by the root of the hidden size."""
    return float(getattr(target.empty_model().get_input_embeddings(), "embed_scale", 1))


def _positive(options: dict[str, Any], name: str) -> float | None:
    """None if the option is left out or off."""
    if options.get(name) and not 0 < options[name] < math.inf:
        raise ValueError(name)
    return float(options[name]) if options.get(name) else None


def _check_fit(name: str, config: HeadConfig, fields: dict[str, Any], target: Checkpoint) -> None:
    made_for = ((fields.get("speculators_config") or {}).get("verifier") or {}).get("name_or_path")
    layers = fields.get("transformer_layer_config") or fields.get("text_config") or fields
    depth = target.config.num_hidden_layers
    hidden_size = (
        fields.get("target_hidden_size") or fields.get("backbone_hidden_size") or layers["hidden_size"]
    )
    sizes = {
        "hidden size": (hidden_size, target.config.hidden_size),
        "vocabulary": (layers["vocab_size"], target.vocab_size),
        "number of layers": (_options(fields).get("num_target_layers", depth), depth),
    }
    reasons = [f"its target's {what} is {a}, not {b}" for what, (a, b) in sizes.items() if a != b]
    if config.kind != "mtp" and config.projects_taps and not all(0 <= tap <= depth for tap in config.taps):
        reasons.append(f"it reads the layers {list(config.taps)} of {depth}")
    if config.shared_layers and not _shares_rotation(config, target):
        reasons.append("it reads the keys of a Gemma 4 with its own rope_parameters")
    if not 0 <= config.mask_token < target.vocab_size or not 0 <= config.block <= 64 or config.guesses < 1:
        raise ValueError("mask_token_id or block_size")
    names = {target.source.name, target.base.name}
    if made_for and not reasons and not any(_same_model(made_for, own) for own in names):
        if target.base.revision is None:  # a folder can have any name
            log.warning("The head %r was made for %r. It drafts badly for any other model.", name, made_for)
            return
        reasons.append("if that is a fine-tune which it should serve, set the verifier in its config.json")
    if reasons:
        raise BundleError(
            f"The head {name!r} was made for {repr(made_for) if made_for else 'another model'}, not for "
            f"{target.source.name!r}: {reasons[0]}. Take a head for this target, or make one with "
            "`specdec-export train-head`."
        )


def _shares_rotation(config: HeadConfig, target: Checkpoint) -> bool:
    """Whether the target has each type of layer that an assistant reads, and rotates it in the same way."""
    if not target.config.model_type.startswith("gemma4"):
        return False
    own, theirs = config.layers["rope_parameters"], target.config.rope_parameters
    return all(
        kind in target.config.layer_types and own[kind] == theirs[kind] for kind in config.shared_layers
    )


def _same_model(first: str, second: str) -> bool:
    """Mirrors and quantised copies keep a model's name inside their own."""
    a, b = (re.sub(r"[\W_]", "", name.rstrip("/").rpartition("/")[2]).lower() for name in (first, second))
    return a in b or b in a
