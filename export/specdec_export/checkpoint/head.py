"""A drafting head's weights: in a checkpoint of their own, or among the target's."""

import copy
import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel

from specdec.errors import BundleError
from specdec_export.checkpoint.assistant_model import AssistantModel
from specdec_export.checkpoint.configuration import make_config
from specdec_export.checkpoint.head_config import HeadConfig, Wiring, mtp_config
from specdec_export.checkpoint.head_model import HeadModel
from specdec_export.checkpoint.keys import find_expert_keys, find_key, some
from specdec_export.checkpoint.model import Checkpoint, without_weights
from specdec_export.checkpoint.source import Source
from specdec_export.checkpoint.tensors import Tensors

_EMBEDDING, _LM_HEAD = "head.embed_tokens.weight", "head.lm_head.weight"
_STORED_AS: dict[Wiring, tuple[tuple[str, str], ...]] = {
    "eagle3": ((r"^hidden_norm", "layers.0.hidden_norm"), (r"^(layers\.0\.|(?=hidden_norm))", "midlayer.")),
    "dflash": ((r"^(candidate_selector\.\w+_codebook)\.weight", r"\1"),),
    "gemma4_assistant": ((r"^lm_head", "lm_head"), (r"^lm_head", "model.embed_tokens")),
    "mtp": (
        (r"^hidden_norm", "mtp.pre_fc_norm_hidden"),  # Qwen
        (r"^embedding_norm", "mtp.pre_fc_norm_embedding"),
        (r"^", "mtp."),
        (r"^hidden_norm", "{last}.hnorm"),  # GLM and DeepSeek
        (r"^embedding_norm", "{last}.enorm"),
        (r"^fc", "{last}.eh_proj"),
        (r"^norm", "{last}.shared_head.norm"),
        (r"^lm_head", "{last}.shared_head.head"),
        (r"^(layers\.0\.|(?=embed_tokens))", "{last}."),
        (r"^hidden_norm", "mtp_layers.0.hidden_layernorm"),  # speculators
        (r"^embedding_norm", "mtp_layers.0.token_layernorm"),
        (r"^fc", "mtp_layers.0.input_proj"),
        (r"^norm", "mtp_layers.0.final_layernorm"),
        (r"^layers", "mtp_layers"),
    ),
}
"""For each kind of head, how checkpoints spell our names. `last` is the layer after the target's last."""
_WITHOUT_EFFECT = re.compile(r"^(model\.)?(verifier_|confidence_head\.|embed_tokens\.|d2t$|t2d$)|\.inv_freq$")
"""Stored tensors on which a head's logits do not depend. The planner learns what DSpark's confidence head
would tell it, and an assistant reads the target's embedding."""


class HeadCheckpoint(Checkpoint):
    """Its parameters are those of `empty_model`. An embedding or LM head that it lacks is the target's."""

    def __init__(self, source: Source, options: HeadConfig, target: Checkpoint) -> None:
        self.source = self.base = source
        self.options, self.target = options, target
        self._allow_pickle, self._adapter = target._allow_pickle, None
        self._format, self.quantization = target._format if self._is_inside else None, None
        self.context_length = target.context_length
        fields = options.layers | {"tie_word_embeddings": False, "pad_token_id": None}
        self.config = make_config(source.name, fields)
        self._describe(self.empty_model())

    @classmethod
    def inside(cls, target: Checkpoint) -> "HeadCheckpoint | None":
        """The target's own multi-token-prediction layer, if its weight files have one."""
        keys, last = target._tensors.files, f"model.layers.{target.config.num_hidden_layers}"
        if not any(find_key(f"{name}.weight", keys, "model") for name in ("mtp.fc", f"{last}.eh_proj")):
            return None
        return cls(target.base, mtp_config(target), target)

    def empty_model(self) -> Any:
        with without_weights(self.base.name) as settings:
            decoder = AutoModel.from_config(copy.deepcopy(self.config), **settings)
            kind = AssistantModel if self.options.shared_layers else HeadModel
            return kind(decoder, self.options, self.target.config.hidden_size).eval()

    @property
    def used_keys(self) -> set[str]:
        own = (name for name in self.shapes if name not in (_EMBEDDING, _LM_HEAD))
        optional = (self._find(name) for name in (_EMBEDDING, _LM_HEAD, "head.d2t", "head.t2d"))
        return {key for name in own for key in self._keys(name)} | set(filter(None, optional))

    def check_weights(self, others: Collection[str] = ()) -> None:
        unused = {
            key for key in self._tensors.files.keys() - self.used_keys if not _WITHOUT_EFFECT.search(key)
        }
        if unused and not self._is_inside:
            raise BundleError(
                f"The head {self.base.name!r} stores tensors that its config.json gives no place in a head "
                f"of the kind {self.options.kind!r}: {some(unused)}. Without them it would not run as it was "
                "trained. Take another head, or mend its config.json."
            )

    def tapped_modules(self) -> tuple[str, ...]:
        """The paths of the target's modules whose inputs it reads."""
        target, prefix = self.target, self.target.base_model_prefix
        children = dict(target.empty_model().get_submodule(prefix).named_children())
        layers = next(f"{prefix}.{n}" for n, m in children.items() if isinstance(m, torch.nn.ModuleList))
        final_norm = next(n for n in children if n.endswith(("norm", "ln_f")) and "per_layer" not in n)
        readers = [f"{layers}.{index}" for index in range(target.config.num_hidden_layers)]
        readers += [f"{prefix}.{final_norm}", target._head]
        return tuple(readers[tap] for tap in self.options.taps)

    def shared_attention(self) -> tuple[str, ...]:
        """The paths of the target's attention modules whose keys and values it reads."""
        config, paths = self.target.config, []
        for kind in self.options.shared_layers:
            with_own_keys = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
            last = max(index for index, other in enumerate(with_own_keys) if other == kind)
            paths.append(f"{self.target.base_model_prefix}.layers.{last}.self_attn")
        return tuple(paths)

    @cached_property
    def shares_embedding(self) -> bool:
        return self._is_shared(_EMBEDDING)

    @cached_property
    def shares_lm_head(self) -> bool:
        return self.vocab_size == self.target.vocab_size and self._is_shared(_LM_HEAD)

    def target_ids(self) -> NDArray[np.int32] | None:
        """The target's token for each of the head's logits. None if the two have one vocabulary."""
        if self.vocab_size == self.target.vocab_size:
            return None
        if not (key := self._find("head.d2t")):
            raise self._missing("d2t")
        offsets = self._tensors.raw(key).numpy()
        ids = offsets + np.arange(offsets.size)
        if (
            ids.shape != (self.vocab_size,)
            or ids.min() < 0
            or ids.max() >= self.target.vocab_size
            or len(set(ids)) < len(ids)
        ):
            raise BundleError(
                f"d2t of {self.base.name!r} does not map into the target's vocabulary. Fetch it again."
            )
        return np.asarray(ids, np.int32)

    def read_base(self, name: str, expert: int | None = None) -> Any:
        if name.endswith(".token_ordering") and (key := self._find(name)):  # integers, but not quantised ones
            return self._checked(name, self._tensors.raw(key).long(), self.shapes[name])
        if name not in (_EMBEDDING, _LM_HEAD) or self._find(name):
            return super().read_base(name, expert)
        tensor = self._of_target(name)
        ids = self.target_ids() if name == _LM_HEAD else None
        tensor = tensor if ids is None else tensor[ids]
        if tuple(tensor.shape) != self.shapes[name]:
            raise self._missing(name.removeprefix("head."))
        return tensor

    def _is_shared(self, name: str) -> bool:
        """Many heads carry a copy of the target's, which the bundle need not hold twice."""
        return not self._find(name) or bool(torch.equal(self.read(name), self._of_target(name)))

    def _of_target(self, name: str) -> Any:
        return self.target.read(
            f"{self.target._embedding if name == _EMBEDDING else self.target._head}.weight"
        )

    def _find(self, name: str) -> str | None:
        found = (find_key(key, self._tensors.files, "model") for key in self._spellings(name))
        return next(filter(None, found), None)

    def _expert_keys(self, name: str, expert: int) -> list[str]:
        for key in self._spellings(name):
            if keys := find_expert_keys(key, expert, self._tensors.files, "model"):
                return keys
        raise self._missing(name.removeprefix("head."))

    def _spellings(self, name: str) -> list[str]:
        if name == _EMBEDDING and self.options.shared_layers:  # an assistant's own table is its LM head
            return []
        own, last = name.removeprefix("head."), f"model.layers.{self.target.config.num_hidden_layers}"
        renames = _STORED_AS[self.options.wiring]
        spellings = [re.sub(a, b.format(last=last), own, count=1) for a, b in renames if re.match(a, own)]
        return spellings if self._is_inside else [*spellings, own, f"model.{own}"]

    @property
    def _is_inside(self) -> bool:
        return self.base is self.target.base

    @cached_property
    def _tensors(self) -> Tensors:
        return self.target._tensors if self._is_inside else self._open_tensors()
