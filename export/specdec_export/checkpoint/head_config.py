"""Recognises a drafting head by its config.json, in its authors' layout or that of vLLM's `speculators`."""

import logging
import re
from dataclasses import dataclass
from typing import Any

from specdec.bundle import HeadKind
from specdec.bundle.hf_config import read_config
from specdec.errors import BundleError
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source

log = logging.getLogger("specdec.export")

_KINDS: dict[str, HeadKind] = {"eagle3": "eagle3", "dflash": "dflash", "mtp": "mtp"}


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
    causal_windows: bool = True
    """Within a block, DFlash's layers with a sliding window look only backwards."""

    @property
    def guesses(self) -> int:
        """How many one pass gives."""
        return self.block - 1 + self.scores_anchor if self.block else 1


def is_head(source: Source) -> bool:
    return _kind(read_config(source.folder / "config.json")) is not None


def load_head_config(source: Source, target: Checkpoint) -> HeadConfig:
    fields = read_config(source.folder / "config.json")
    kind = _kind(fields)
    if kind not in _KINDS:
        raise BundleError(
            f"{source.name!r} is a head of the kind {kind!r}, which specdec does not run. "
            "Give an EAGLE-3, DFlash or MTP head, or make one with `specdec-export train-head`."
        )
    try:
        config = _parse(_KINDS[kind], fields, target)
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
        "mtp", layers, (target.config.num_hidden_layers + 1,), target.vocab_size, norm_output=True
    )


def _kind(fields: dict[str, Any]) -> str | None:
    architectures = str(fields.get("architectures")).lower()
    if "speculators_model_type" in fields:
        return str(fields["speculators_model_type"])
    if "dflash_config" in fields or "dflash" in architectures:
        return "dflash"
    if "draft_vocab_size" in fields or "eagle3" in architectures:
        return "eagle3"
    return "eagle" if "eagle" in architectures else None


def _parse(kind: HeadKind, fields: dict[str, Any], target: Checkpoint) -> HeadConfig:
    if kind == "mtp":
        return mtp_config(target)
    options = fields | (fields.get("eagle_config") or {}) | (fields.get("dflash_config") or {})
    layers = {"model_type": "llama" if kind == "eagle3" else "qwen3"} | fields.get(
        "transformer_layer_config", fields
    )
    vocab_size, depth = (
        options.get("draft_vocab_size") or layers["vocab_size"],
        target.config.num_hidden_layers,
    )
    if kind == "eagle3":
        taps = options.get("eagle_aux_hidden_state_layer_ids") or (2, depth // 2, depth - 3)
        flags = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
        together, each, before_residual, output = (bool(options.get(flag)) for flag in flags)
        return HeadConfig(kind, layers, tuple(taps), vocab_size, together, each, before_residual, output)
    # DFlash's authors number a hidden state by the layer that gives it.
    taps = options.get("aux_hidden_state_layer_ids") or [layer + 1 for layer in options["target_layer_ids"]]
    return HeadConfig(
        kind,
        layers | {"model_type": "qwen3"},  # whatever the target is, the layers have Qwen3's norms
        tuple(taps),
        vocab_size,
        block=int(options["block_size"]),
        mask_token=int(options["mask_token_id"]),
        scores_anchor=bool(options.get("sample_from_anchor")),
        causal_windows=not options.get("sliding_window_non_causal"),
    )


def _check_fit(name: str, config: HeadConfig, fields: dict[str, Any], target: Checkpoint) -> None:
    made_for = ((fields.get("speculators_config") or {}).get("verifier") or {}).get("name_or_path")
    layers, depth = fields.get("transformer_layer_config", fields), target.config.num_hidden_layers
    sizes = {
        "hidden size": (fields.get("target_hidden_size") or layers["hidden_size"], target.config.hidden_size),
        "vocabulary": (layers["vocab_size"], target.vocab_size),
        "number of layers": (fields.get("num_target_layers", depth), depth),
    }
    reasons = [f"its target's {what} is {a}, not {b}" for what, (a, b) in sizes.items() if a != b]
    if config.kind != "mtp" and not all(0 <= tap <= depth for tap in config.taps):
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
