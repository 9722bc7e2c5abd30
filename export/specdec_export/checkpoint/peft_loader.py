"""An adapter as PEFT loads and runs it. That is the self-check's reference, so none of our merge is used."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import peft
from peft.tuners.lora import LoraLayer

from specdec.errors import BundleError, SpecdecError
from specdec_export.checkpoint.adapter import Adapter
from specdec_export.checkpoint.adapter_config import ADAPTER_CONFIG

_NAME = "default"


def attach_adapter(model: Any, adapter: Adapter) -> dict[Any, Callable[[], None]]:
    """Let PEFT put the adapter's layers into `model`, whose own weights need no values yet.

    PEFT's loader first initialises each layer, which may rewrite the base weight, and then loads the stored
    tensors over it. Returns a function for each layer that does so, to be called once its weight is there.
    """
    with _refusing(adapter):
        config = peft.LoraConfig(**adapter.settings)
        initialisation, config.init_lora_weights = config.init_lora_weights, False
        peft.inject_adapter_in_model(config, model, _NAME, low_cpu_mem_usage=True)
        config.init_lora_weights = initialisation
        unloaded = set(model.parameters())
        report = peft.set_peft_model_state_dict(model, adapter.state_dict(), _NAME, low_cpu_mem_usage=True)
    if report.unexpected_keys:
        raise _misfit(
            adapter, f"stores {min(report.unexpected_keys)!r}, which its settings have no place for"
        )
    model.eval()
    starts: dict[Any, Callable[[], None]] = {}
    for path, layer in model.named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        parameters = dict(layer.named_parameters())
        stored = {name: value for name, value in parameters.items() if value not in unloaded}
        own = {name for name in parameters if name.startswith("lora_")}
        # A layer with nothing stored keeps its first values, which change nothing unless they are random.
        if own - stored.keys() and (own & stored.keys() or initialisation is False):
            raise _misfit(adapter, f"lacks {min(own - stored.keys())!r} of {path!r}")
        starts[layer] = partial(_initialise_and_load, adapter, config, layer, stored)
    return starts


def _initialise_and_load(adapter: Adapter, config: Any, layer: Any, stored: dict[str, Any]) -> None:
    values = {name: tensor.detach().clone() for name, tensor in stored.items()}  # OLoRA subtracts in place
    config.fan_in_fan_out = layer.fan_in_fan_out
    with _refusing(adapter):
        layer.update_layer(_NAME, layer.r[_NAME], lora_alpha=layer.lora_alpha[_NAME], config=config)
        layer.load_state_dict(values, strict=False, assign=True)


def _misfit(adapter: Adapter, reason: str) -> BundleError:
    return BundleError(f"The adapter {adapter.name!r} {reason}. Save it again, or mend its {ADAPTER_CONFIG}.")


@contextlib.contextmanager
def _refusing(adapter: Adapter) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they advise on training and on PEFT's own merge
            yield
    except (SpecdecError, MemoryError):
        raise
    except Exception as error:  # whatever a wrong setting makes PEFT raise
        raise _misfit(adapter, f"does not load in PEFT {peft.__version__}: {error!r:.300}") from error
