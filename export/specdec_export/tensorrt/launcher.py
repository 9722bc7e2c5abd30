"""A graph of one node, through which ONNX Runtime runs an engine that TensorRT has already built.

ONNX Runtime 1.32 parses a graph into a weakly typed network, and in one of those TensorRT refuses to update a
cache in place. So the engine is built with TensorRT's own interface, and ONNX Runtime only launches it.
"""

from pathlib import Path

import onnx
from onnx import helper

from specdec_export.graph import CONTRIB, GRAPH_FILE, opsets_of

LAUNCHER_FILE = "launcher.onnx"
ENGINE_FILE = "model.engine"
"""ONNX Runtime looks for it beside the launcher."""


def write_launcher(folder: Path) -> None:
    """For the graph that has been saved in `folder`, with the same inputs and outputs."""
    model = onnx.load(folder / GRAPH_FILE, load_external_data=False)
    inputs, outputs = model.graph.input, model.graph.output
    node = helper.make_node(
        "EPContext",
        [value.name for value in inputs],
        [value.name for value in outputs],
        "engine",
        domain=CONTRIB,
        embed_mode=0,
        ep_cache_context=ENGINE_FILE,
    )
    launcher = helper.make_model(
        helper.make_graph([node], "launcher", inputs, outputs),
        opset_imports=opsets_of([node]),
        ir_version=model.ir_version,
        producer_name=model.producer_name,
    )
    (folder / LAUNCHER_FILE).write_bytes(launcher.SerializeToString())
