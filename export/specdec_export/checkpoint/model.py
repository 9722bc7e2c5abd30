"""A model as transformers would load it, but one parameter at a time."""

import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM
from transformers.modeling_utils import no_init_weights

from specdec.errors import BundleError
from specdec_export.checkpoint.adapter import ADAPTER_CONFIG, Adapter
from specdec_export.checkpoint.configuration import context_length, load_config
from specdec_export.checkpoint.source import Source
from specdec_export.checkpoint.tensors import Tensors


class Checkpoint:
    """A model's configuration and weights, with any adapter merged.

    The constructor needs only the configuration. `check_weights` fetches the weights.
    """

    def __init__(self, source: Source, max_context: int | None = None, allow_pickle: bool = False) -> None:
        self.source = source
        self._allow_pickle = allow_pickle
        self._adapter = Adapter(source, allow_pickle) if (source.folder / ADAPTER_CONFIG).is_file() else None
        self.base = self._adapter.find_base() if self._adapter else source
        self.config = load_config(self.base)
        model = self.empty_model()
        self.context_length = context_length(self.config, max_context)
        self.shapes = {name: tuple(p.shape) for name, p in model.named_parameters(remove_duplicate=False)}
        self.parameter_count: int = sum(parameter.numel() for parameter in model.parameters())
        paths = {module: path for path, module in model.named_modules()}
        self._embedding = paths[model.get_input_embeddings()]
        self._head = paths[model.get_output_embeddings()]
        self.base_model_prefix: str = self._embedding.partition(".")[0]
        """The path of the module that holds everything but the LM head, such as `model`."""

    def empty_model(self) -> Any:
        """A new copy of transformers' model, whose parameters have shapes and no values."""
        try:
            with init_empty_weights(include_buffers=False), no_init_weights():
                # Eager attention is the reference: the faster kinds leave out Gemma 2's soft cap.
                model = AutoModelForCausalLM.from_config(
                    copy.deepcopy(self.config),
                    dtype=torch.float32,
                    attn_implementation="eager",
                    trust_remote_code=False,
                )
        except Exception as error:  # whatever a wrong field makes a constructor raise
            raise BundleError(
                f"config.json of {self.base.name!r} describes no valid model: {error!r:.200}. Mend it."
            ) from error
        model.tie_weights()
        return model.eval()

    @property
    def vocab_size(self) -> int:
        return int(self.shapes[f"{self._head}.weight"][0])

    @property
    def download_bytes(self) -> int:
        """About how much of the weights has yet to be fetched."""
        if self.base.revision is None:
            return 0
        have = sum(path.stat().st_size for path in self.base.folder.iterdir() if path.is_file())
        return max(0, self.parameter_count * getattr(self.config.dtype, "itemsize", 4) - have)

    @property
    def generation_folder(self) -> Path:
        """Where the end tokens and the sampling defaults are. An adapter may bring its own."""
        has_own = (self.source.folder / "generation_config.json").is_file()
        return self.source.folder if has_own else self.base.folder

    @property
    def tied(self) -> bool:
        """Whether the embedding and the head are one matrix. An adapter on either unties them."""
        adapted = self._adapter is not None and any(map(self._adapter.touches, (self._embedding, self._head)))
        return bool(self.config.tie_word_embeddings) and not adapted

    def check_weights(self) -> None:
        """Fetch the weights, and check that none is missing."""
        for name in self.shapes:
            self._key(name)
        if self._adapter:
            self._adapter.check_fit(set(self.shapes))

    def load(self) -> Any:
        """The whole model in fp32, by transformers' own loader."""
        is_safe = any(path.suffix == ".safetensors" for path in self._tensors.files.values())
        model, report = AutoModelForCausalLM.from_pretrained(
            self.base.folder,
            config=copy.deepcopy(self.config),
            dtype=torch.float32,
            use_safetensors=is_safe,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise self._missing(report["missing_keys"][0])
        if self._adapter:
            self._adapter.check_fit(set(self.shapes))
            model.config.tie_word_embeddings = self.tied
            for name in self.shapes:
                path, _, kind = name.rpartition(".")
                if self._adapter.touches(path):
                    setattr(model.get_submodule(path), kind, torch.nn.Parameter(self.read(name)))
        return model.eval()

    def read(self, name: str) -> Any:
        """A parameter as a float32 tensor."""
        tensor = self._tensors.read(self._key(name))
        if self._adapter:
            tensor = self._adapter.merge(name, tensor)
        if tuple(tensor.shape) != self.shapes[name]:
            raise BundleError(
                f"{name!r} of {self.source.name!r} has the shape {tuple(tensor.shape)}, "
                f"but config.json implies {self.shapes[name]}. Save the model again, with any adapter merged."
            )
        return tensor

    def _key(self, name: str) -> str:
        """The key under which the weight files store the parameter `name`."""
        tieable = [f"{module}.weight" for module in (self._embedding, self._head)]
        for alias in tieable if name in tieable and self.config.tie_word_embeddings else [name]:
            bare = alias.removeprefix(f"{self.base_model_prefix}.")  # as GPT-2 is stored
            for key in (alias, bare, f"language_model.{alias}", f"model.language_model.{bare}"):
                if key in self._tensors.files:
                    return key
        raise self._missing(name)

    def _missing(self, name: str) -> BundleError:
        return BundleError(
            f"{self.base.name!r} lacks the weight {name!r}. Give the whole checkpoint of a language model."
        )

    @cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self.base, "model.safetensors", "pytorch_model.bin", self._allow_pickle)
