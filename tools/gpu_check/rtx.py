"""Our TensorRT graph as an engine on TensorRT-RTX, which has TensorRT's interface and is far smaller.

This shows whether the graph, its bindings and its cache work. It says nothing of TensorRT 10's speed.
"""

import importlib
import sys
from types import SimpleNamespace
from typing import Any

from specdec.errors import SpecdecError

from . import logits, passes
from .bench import Bench, Failure, Figures, Missing
from .bundles import Model
from .internals import allow_tensorrt_without_its_libraries, build_tensorrt_engine


def as_an_engine(bench: Bench, models: list[Model]) -> Figures:
    """The engine's logits against the CPU provider's, and its passes. With no GPU it is only built."""
    figures: Figures = {}
    # SM89 is one of the library's named targets, and builds with no card.
    _stand_in_for_tensorrt(("CURRENT", None) if bench.on_gpu else ("SM89",), figures)
    if not bench.on_gpu:
        build_tensorrt_engine(bench.bundle(models[0]), bench.work / "rtx.engine", logits.LENGTH)
        raise Missing("a GPU: the engine was built, but not run", figures)
    allow_tensorrt_without_its_libraries()
    try:
        figures["logits"] = logits.against_the_cpu(bench, models, "tensorrt")
        figures["passes"] = passes.by_size(bench, models, provider="tensorrt")
    except (Failure, SpecdecError) as error:
        if "does not support this compute capability" in str(error):
            raise Missing(
                "an RTX card: the engine was built, but this one does not load it", figures
            ) from error
        raise Failure(str(error), figures | getattr(error, "figures", {})) from error
    return figures


def _stand_in_for_tensorrt(targets: tuple[str | None, ...], figures: Figures) -> None:
    """Make `import tensorrt` give TensorRT-RTX, building for the first of `targets` that it accepts.

    A target is a name in `ComputeCapability`, or None for the library's default. `figures` gets the outcome.
    """
    rtx: Any = importlib.import_module("tensorrt_rtx")
    figures["TensorRT-RTX"] = rtx.__version__

    class Builder(rtx.Builder):  # type: ignore[misc]
        def build_serialized_network(self, network: Any, config: Any) -> Any:
            for target in targets:
                config.num_compute_capabilities = 1 if target else 0
                if target and not config.set_compute_capability(getattr(rtx.ComputeCapability, target), 0):
                    built = None
                else:
                    built = super().build_serialized_network(network, config)
                outcome = "refused" if built is None else f"{built.nbytes} bytes"
                figures[f"engine for {target or 'the default targets'}"] = outcome
                if built is not None:
                    return built
            return None

    # The runtime asks for TensorRT 10.15 or newer, and TensorRT-RTX numbers its releases from 1.
    module: Any = SimpleNamespace(**vars(rtx) | {"Builder": Builder, "__version__": "10.15"})
    sys.modules["tensorrt"] = module
