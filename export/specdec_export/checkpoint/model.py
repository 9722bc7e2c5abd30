"""A model as transformers would load it, but one parameter at a time."""

import contextlib
import copy
import dataclasses
import logging
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM

from specdec.errors import BundleError
from specdec.installing import export_extra, extra_hint
from specdec_export.checkpoint.adapter import Adapter
from specdec_export.checkpoint.adapter_config import ADAPTER_CONFIG
from specdec_export.checkpoint.configuration import context_length, load_config
from specdec_export.checkpoint.integers import Integers
from specdec_export.checkpoint.keys import check_unused, find_expert_keys, find_key, packed_key, renamed_keys
from specdec_export.checkpoint.quantized.formats import find_format, stored_bytes
from specdec_export.checkpoint.source import Source
from specdec_export.checkpoint.tensors import Tensors
from specdec_export.plan.extras import has_transformers_5
from specdec_export.plan.families import STACKED_BY_INPUT

if has_transformers_5():
    from transformers.initialization import no_init_weights
else:
    from transformers.modeling_utils import no_init_weights

if TYPE_CHECKING:
    from specdec_export.checkpoint.peft_merge import PeftMerge

log = logging.getLogger("specdec.export")

# Eager attention is the reference: the faster kinds leave out Gemma 2's soft cap.
_MODEL_SETTINGS = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": False}


@contextlib.contextmanager
def without_weights(name: str) -> Iterator[dict[str, Any]]:
    """Modules that are made inside have no values. Gives the settings to make a model with."""
    try:
        with init_empty_weights(include_buffers=False), no_init_weights():
            yield _MODEL_SETTINGS | ({"experts_implementation": "eager"} if has_transformers_5() else {})
    except ImportError as error:
        raise BundleError(f"{name!r} needs a package that is missing: {error!r:.200}. Install it.") from error
    except Exception as error:  # whatever a wrong field makes a constructor raise
        raise BundleError(
            f"config.json of {name!r} describes no valid model: {error!r:.200}. Mend it."
        ) from error


def _replace(model: Any, name: str, tensor: Any) -> None:
    """Give `model` a new parameter or buffer, and leave alone any module that shared the old one."""
    path, _, kind = name.rpartition(".")
    model.get_submodule(path).load_state_dict({kind: tensor}, strict=False, assign=True)


class Checkpoint:
    """A model's configuration and weights, with any adapter merged.

    The constructor needs only the configuration. `check_weights` fetches the weights.
    """

    recognised: object = None
    """What trace/modules.py found among its modules, kept here so that they are probed only once."""

    def __init__(self, source: Source, max_context: int | None = None, allow_pickle: bool = False) -> None:
        self.source = source
        self._allow_pickle = allow_pickle
        is_adapter = (source.folder / ADAPTER_CONFIG).is_file()
        self._adapter = Adapter(source, allow_pickle, self.empty_model) if is_adapter else None
        self.base = self._adapter.find_base() if self._adapter else source
        self._format = find_format(self.base)
        stored = self._format.quantization if self._format else None
        self.quantization = stored and dataclasses.replace(stored, adapted=self._adapter is not None)
        self.config = load_config(self.base)
        self._describe(self.empty_model())
        self.context_length = context_length(self.config, max_context)

    def _describe(self, model: Any) -> None:
        self.shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        self.buffer_names = [name for name, _ in model.named_buffers() if name in self.shapes]
        """The few small tensors that are stored, but are no parameters."""
        self.parameter_count: int = sum(parameter.numel() for parameter in model.parameters())
        paths = {module: path for path, module in model.named_modules()}
        self._embedding = paths[model.get_input_embeddings()]
        self._head = paths[model.get_output_embeddings()]
        self._obsolete_keys = tuple(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
        self.base_model_prefix: str = self._embedding.partition(".")[0]
        """The path of the module that holds everything but the LM head, such as `model`."""

    def empty_model(self) -> Any:
        """A new copy of transformers' model, whose parameters have shapes and no values."""
        with without_weights(self.base.name) as settings:
            model = AutoModelForCausalLM.from_config(copy.deepcopy(self.config), **settings)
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
        if self.quantization:
            floats = math.prod(self.shapes[f"{self._head}.weight"]) * (1 if self.tied else 2)
            return max(
                0, stored_bytes(self.base, self.quantization, self.parameter_count - floats, floats) - have
            )
        return max(0, self.parameter_count * getattr(self.config.dtype, "itemsize", 4) - have)

    @property
    def generation_folder(self) -> Path:
        """Where the sampling defaults are. An adapter may bring its own."""
        has_own = (self.source.folder / "generation_config.json").is_file()
        return self.source.folder if has_own else self.base.folder

    @property
    def tied(self) -> bool:
        """Whether the embedding and the head are one matrix. An adapter on either unties them."""
        weights = (f"{self._embedding}.weight", f"{self._head}.weight")
        adapted = self._adapter is not None and any(map(self._adapter.touches, weights))
        return bool(self.config.tie_word_embeddings) and not adapted

    def check_weights(self, others: Collection[str] = ()) -> None:
        """Fetch the weights, and check that none is missing, and none left over but those of `others`."""
        self._untie_own_head()
        used = {key for name in self.shapes for key in self._keys(name)} | {
            self._find(f"{self._head}.weight")
        }
        self._check_unused(self._tensors.files.keys() - used - set(others))

    def attach_adapter(self, model: Any) -> dict[Any, Callable[[], None]]:
        """Put PEFT's layers for any adapter into the base `model`, as `peft_loader.attach_adapter` does."""
        return self._peft.attach(model) if self._peft else {}

    @cached_property
    def _peft(self) -> "PeftMerge | None":
        if self._adapter is None:
            return None
        try:  # only now, since it takes a second to import
            with warnings.catch_warnings(action="ignore"):  # PEFT advises against transformers 4
                from specdec_export.checkpoint.peft_merge import PeftMerge
        except ImportError as error:
            raise BundleError(
                f"An adapter is checked against PEFT, which does not import ({error}). "
                + extra_hint(export_extra(), broken=["peft"])
            ) from error
        return PeftMerge(self._adapter)

    def load_reference(self) -> Any:
        """The whole model in fp32, with any adapter run by PEFT."""
        model = self._load_base()
        if self._peft:
            for name in filter(self._peft.touches, self.shapes):
                _replace(model, name, self.read_reference(name))
        for start in self.attach_adapter(model).values():
            start()
        return model

    def load(self) -> Any:
        """The whole model in fp32, with any adapter merged."""
        model = self._load_base()
        if self._adapter:
            model.config.tie_word_embeddings = self.tied
            for name in filter(self._adapter.touches, self.shapes):
                _replace(model, name, self.read(name))
        return model

    def _load_base(self) -> Any:
        """By transformers' own loader, unless it is quantised or lies inside a multimodal model."""
        if self._format or any("language_model." in key for key in self._tensors.files):
            self.check_weights()
            model = self.empty_model()
            model.load_state_dict({name: self.read_base(name) for name in self.shapes}, assign=True)
            model.tie_weights()
            return model
        self._untie_own_head()
        is_safe = any(path.suffix == ".safetensors" for path in self._tensors.files.values())
        model, report = AutoModelForCausalLM.from_pretrained(
            self.base.folder,
            config=copy.deepcopy(self.config),
            use_safetensors=is_safe,
            output_loading_info=True,
            **_MODEL_SETTINGS,
        )
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise self._missing(min(report["missing_keys"]))
        self._check_unused(report["unexpected_keys"])
        return model.eval()

    def _check_unused(self, keys: Collection[str]) -> None:
        check_unused(self.base.name, keys, self._tensors, self._obsolete_keys)
        if self._adapter:
            self._adapter.check_fit()

    def read(self, name: str, expert: int | None = None) -> Any:
        """A parameter as a float32 tensor, or one expert's slice of a parameter that stacks them."""
        tensor = self.read_base(name, expert)
        return self._adapter.merge(name, tensor, expert) if self._adapter else tensor

    def read_reference(self, name: str) -> Any:
        """A parameter for the model that `attach_adapter` gets. PEFT has merged what it cannot attach."""
        return self.adapt_reference(name, self.read_base(name))

    def adapt(self, name: str, tensor: Any) -> Any:
        """A float32 parameter of the image encoder or its projector, with any adapter merged.

        `name` is the parameter's name in the whole multimodal model, under either release of transformers.
        """
        return self._adapter.merge(name, tensor) if self._adapter else tensor

    def adapt_reference(self, name: str, tensor: Any) -> Any:
        """The same by PEFT's own merge, for a self-check."""
        return self._peft.merge(name, tensor) if self._peft else tensor

    def check_image_adapter(self, parameters: Collection[str]) -> None:
        """Refuse an adapter with tensors for images that none of the whole model's `parameters` takes."""
        if self._adapter:
            self._adapter.check_image_fit(parameters)

    def read_base(self, name: str, expert: int | None = None) -> Any:
        """The same without the adapter."""
        shape = self.shapes[name] if expert is None else self.shapes[name][1:]
        if key := self._key(name):
            tensor = self._tensors.read(key, expert)
        elif expert is None and self._expert_keys(name, 0):
            tensor = torch.empty(shape)
            for index in range(len(tensor)):
                tensor[index] = self.read_base(name, index)
        else:
            tensor = torch.cat([self._tensors.read(key) for key in self._expert_keys(name, expert or 0)])
            tensor = tensor.T if self.config.model_type in STACKED_BY_INPUT else tensor
        return self._checked(name, tensor, shape)

    def _checked(self, name: str, tensor: Any, shape: Sequence[int]) -> Any:
        if tuple(tensor.shape) != tuple(shape):
            raise BundleError(
                f"{name!r} of {self.source.name!r} has the shape {tuple(tensor.shape)}, "
                f"but config.json implies {tuple(shape)}. Save the model again, with any adapter merged."
            )
        return tensor

    def read_buffers(self) -> dict[str, Any]:
        return {name: self.read(name) for name in self.buffer_names}

    def integers(self, names: Sequence[str], expert: int | None = None) -> Integers | None:
        """These weights, one below the other, if the checkpoint stores them all in groups of integers."""
        pieces: list[Integers | None] = []
        for name in names:
            if self._adapter and self._adapter.touches(name):
                return None
            if key := self._key(name):
                pieces.append(self._tensors.integers(key, expert))
            else:
                pieces += map(self._tensors.integers, self._expert_keys(name, expert or 0))
        return Integers.join(pieces)

    def _untie_own_head(self) -> None:
        """A checkpoint that stores a head unlike its embedding was trained with that head."""
        keys = {self._find(f"{module}.weight") for module in (self._embedding, self._head)}
        if not self.config.tie_word_embeddings or len(keys - {None}) < 2:
            return
        if torch.equal(*(self._tensors.read(key) for key in keys if key)):
            return
        log.warning(
            "config.json of %r ties the LM head to the embedding, but the checkpoint stores another head. "
            "The stored head is used.",
            self.base.name,
        )
        self.config.tie_word_embeddings = False
        if self._adapter:  # it may have looked at the tied model
            self._adapter = Adapter(self.source, self._allow_pickle, self.empty_model)

    def _keys(self, name: str) -> list[str]:
        """All the keys that hold the parameter `name`."""
        if key := self._key(name):
            return [key]
        return [key for expert in range(self.shapes[name][0]) for key in self._expert_keys(name, expert)]

    def _key(self, name: str) -> str | None:
        """The key under which the weight files store the whole parameter `name`."""
        tieable = [f"{module}.weight" for module in (self._embedding, self._head)]
        aliases = tieable if name in tieable and self.config.tie_word_embeddings else [name]
        return next(filter(None, map(self._find, aliases)), None)

    def _find(self, name: str) -> str | None:
        renamed = find_key(name, self._renamed, self.base_model_prefix)
        return find_key(name, self._tensors.files, self.base_model_prefix) or self._renamed.get(renamed or "")

    @cached_property
    def _renamed(self) -> dict[str, str]:
        return renamed_keys(self.config.model_type, self._tensors.files)

    def _expert_keys(self, name: str, expert: int) -> list[str]:
        if keys := find_expert_keys(name, expert, self._tensors.files, self.base_model_prefix):
            return keys
        if keys := find_expert_keys(name, expert, self._renamed, self.base_model_prefix):
            return [self._renamed[key] for key in keys]
        raise self._missing(name)

    def _missing(self, name: str) -> BundleError:
        if packed := packed_key(self.config.model_type, name, self._tensors.files):
            return BundleError(
                f"{self.base.name!r} packs several weights into one tensor, and the export cannot split "
                f"{packed!r}. Save the model again with save_original_format=False."
            )
        return BundleError(
            f"{self.base.name!r} lacks the weight {name!r}. Give the whole checkpoint of a language model."
        )

    @property
    def tensors(self) -> Tensors:
        """All that the weight files store. This fetches them."""
        return self._tensors

    @cached_property
    def _tensors(self) -> Tensors:
        return self._open_tensors()

    def _open_tensors(self) -> Tensors:
        return Tensors(self.base, "model.safetensors", "pytorch_model.bin", self._allow_pickle, self._format)
