"""An adapter as PEFT loads and runs it. That is the self-check's reference, so none of our merge is used."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import peft
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.constants import DUMMY_TARGET_MODULES
from peft.utils.other import get_pattern_key

from specdec.errors import SpecdecError
from specdec_export.checkpoint.adapter import Adapter
from specdec_export.checkpoint.adapter_config import misfit
from specdec_export.checkpoint.adapter_keys import Change

NAME = "default"
_TEXT_MODEL = re.compile(r"^base_model\.model\.|language_model\.")
"""What a key has beyond the text model's own name."""
_RULES = ("exclude_modules", "layers_pattern", "layers_to_transform", "modules_to_save")


def is_attached(adapter: Adapter, change: Change) -> bool:
    """Whether the model here has the very module that the change was trained on, so that PEFT can run it."""
    if _in_text_model(change.parameter) not in adapter.layout.names or change.is_direct:
        return False
    return not change.has_lora or _in_text_model(change.module) in adapter.layout.plain_modules


def attach_adapter(model: Any, adapter: Adapter) -> dict[Any, Callable[[], None]]:
    """Let PEFT put the adapter's layers into `model`, whose own weights need no values yet.

    PEFT's loader first initialises each layer, which may rewrite the base weight, and then loads the stored
    tensors over it. Returns a function for each layer that does so, to be called once its weight is there.
    Changes that cannot be attached are left to `peft_merge`.
    """
    changes = [change for change in adapter.changes.values() if is_attached(adapter, change)]
    tensors = {_in_text_model(key): adapter.read(key) for change in changes for key in change.keys.values()}
    with refusing(adapter):
        config = peft.LoraConfig(**_settings(adapter, changes))
        initialisation, config.init_lora_weights = config.init_lora_weights, False
        peft.inject_adapter_in_model(config, model, NAME, low_cpu_mem_usage=True)
        config.init_lora_weights = initialisation
        unloaded = set(model.parameters())
        report = peft.set_peft_model_state_dict(model, tensors, NAME, low_cpu_mem_usage=True)
    if report.unexpected_keys:
        raise misfit(
            adapter.name, f"stores {min(report.unexpected_keys)!r}, which its settings have no place for"
        )
    model.eval()
    starts: dict[Any, Callable[[], None]] = {}
    for path, layer in model.named_modules():
        if isinstance(layer, TrainableTokensLayer):
            starts[layer] = lambda: None
        if not isinstance(layer, LoraLayer):
            continue
        parameters = dict(layer.named_parameters())
        stored = {name: value for name, value in parameters.items() if value not in unloaded}
        own = {name for name in parameters if name.startswith("lora_")}
        # A layer with nothing stored keeps its first values, which change nothing unless they are random.
        if own - stored.keys() and (own & stored.keys() or initialisation is False):
            raise misfit(adapter.name, f"lacks {min(own - stored.keys())!r} of {path!r}")
        starts[layer] = partial(_initialise_and_load, adapter, config, layer, stored)
    return starts


def _initialise_and_load(adapter: Adapter, config: Any, layer: Any, stored: dict[str, Any]) -> None:
    values = {name: tensor.detach().clone() for name, tensor in stored.items()}  # OLoRA subtracts in place
    config.fan_in_fan_out = layer.fan_in_fan_out
    with refusing(adapter):
        layer.update_layer(NAME, layer.r[NAME], lora_alpha=layer.lora_alpha[NAME], config=config)
        layer.load_state_dict(values, strict=False, assign=True)


def _settings(adapter: Adapter, attached: list[Change]) -> dict[str, Any]:
    """The arguments of `LoraConfig` that attach these changes to the text model."""
    settings = {key: value for key, value in adapter.settings.items() if key != "target_parameters"}
    is_multimodal = any("language_model." in change.parameter for change in attached)
    # In a model with stacks or convolutions, PEFT would apply the rules to parameters that nothing calls.
    has_matrices_only = all(len(shape) < 3 for shape in adapter.layout.shapes.values())
    if len(attached) == len(adapter.changes) and has_matrices_only and not is_multimodal:
        return settings

    # The rules for choosing modules may have been written for another model. The tensors show the choice.
    settings = {key: value for key, value in settings.items() if key not in _RULES}
    modules = {_in_text_model(change.module): change.module for change in attached if change.has_lora}
    settings["target_modules"] = sorted(modules) or DUMMY_TARGET_MODULES
    for key in ("alpha_pattern", "rank_pattern"):
        patterns = settings.get(key, {})
        matches = {own: get_pattern_key(patterns, trained) for own, trained in modules.items()}
        settings[key] = {re.escape(own): patterns[p] for own, p in matches.items() if p in patterns}
    tokens = {_in_text_model(change.module): change.token_ids for change in attached if change.token_ids}
    settings["trainable_token_indices"] = tokens or None
    return settings


def _in_text_model(name: str) -> str:
    return _TEXT_MODEL.sub("", name)


@contextlib.contextmanager
def refusing(adapter: Adapter) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they advise on training and on PEFT's own merge
            yield
    except (SpecdecError, MemoryError):
        raise
    except Exception as error:  # whatever a wrong setting makes PEFT raise
        raise misfit(adapter.name, f"does not load in PEFT {peft.__version__}: {error!r:.300}") from error
