"""Reads a drafting head's config.json, in its authors' layout or that of vLLM's `speculators`."""

import logging
import math
import re
from dataclasses import dataclass
from typing import Any

from specdec.bundle import HeadKind
from specdec.bundle.hf_config import read_config
from specdec.errors import BundleError
from specdec_export.checkpoint.head_formats import SECTIONS, head_kind
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source

log = logging.getLogger("specdec.export")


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
    """DFlash's tokens in a pass: the text's last, and then masks."""
    mask_token: int = 0
    scores_anchor: bool = False
    """Each position of a block predicts the token after it, and not its own."""
    causal: bool | None = None
    """Whether the tokens of a block look only backwards. None: they do in layers with a sliding window."""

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
        causal = False if options.get("sliding_window_non_causal") else None
    else:
        embedding_scale = _positive(options, "input_embedding_scale") or _embedding_scale(target)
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
        scores_anchor=bool(options.get("sample_from_anchor")),
        causal=causal,
    )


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
    layers, depth = fields.get("transformer_layer_config", fields), target.config.num_hidden_layers
    sizes = {
        "hidden size": (fields.get("target_hidden_size") or layers["hidden_size"], target.config.hidden_size),
        "vocabulary": (layers["vocab_size"], target.vocab_size),
        "number of layers": (_options(fields).get("num_target_layers", depth), depth),
    }
    reasons = [f"its target's {what} is {a}, not {b}" for what, (a, b) in sizes.items() if a != b]
    if config.kind != "mtp" and config.projects_taps and not all(0 <= tap <= depth for tap in config.taps):
        reasons.append(f"it reads the layers {list(config.taps)} of {depth}")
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


def _same_model(first: str, second: str) -> bool:
    """Mirrors and quantised copies keep a model's name inside their own."""
    a, b = (re.sub(r"[\W_]", "", name.rstrip("/").rpartition("/")[2]).lower() for name in (first, second))
    return a in b or b in a
