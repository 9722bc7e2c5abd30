"""Writes blueprints.json: each model's trace and parts, which take transformers and Optimum to find.

python -m tools.gpu_check.record        after a change to the exporter's tracing or to its parts
"""

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from onnx import numpy_helper
from safetensors.numpy import save_file
from transformers import AutoConfig

from specdec_export.checkpoint.head import HeadCheckpoint
from specdec_export.checkpoint.head_config import load_head_config
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source
from specdec_export.trace.head import find_head
from specdec_export.trace.modules import find_parts
from specdec_export.trace.nodes import data_inputs, live_nodes
from specdec_export.trace.tracer import trace

from .blueprints import FILE
from .shapes import HEADS, MODELS


def record_all() -> dict[str, Any]:
    blueprints = {name: _model(name) for name in MODELS} | {name: _head(name) for name in HEADS}
    return dict(json.loads(json.dumps(blueprints)))


def _checkpoint(name: str, folder: Path) -> Checkpoint:
    family, fields = MODELS[name]
    AutoConfig.for_model(family, **fields).save_pretrained(folder)
    return Checkpoint(Source.find(str(folder), None, progress=False))


def _model(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = _checkpoint(name, Path(folder))
        parts = find_parts(checkpoint)
        traced = trace(checkpoint, parts, Path(folder))
    numbers = {value.name: value.name for value in traced.input}
    nodes = []
    for node in live_nodes(traced):
        numbers[node.output[0]] = str(len(numbers))
        detail = None
        if node.op_type == "Constant":
            detail = numpy_helper.to_array(node.attribute[0].t).tolist()
        elif node.domain:
            detail = node.attribute[0].s.decode()
        nodes.append([node.op_type, [numbers[x] for x in data_inputs(node)], numbers[node.output[0]], detail])
    plain_parts = {path: _plain(part) for path, part in parts.items()}
    return {"family": MODELS[name][0], "nodes": nodes, "parts": plain_parts}


def _head(name: str) -> dict[str, Any]:
    target_name, fields = HEADS[name]
    with tempfile.TemporaryDirectory() as target_folder, tempfile.TemporaryDirectory() as folder:
        target = _checkpoint(target_name, Path(target_folder))
        Path(folder, "config.json").write_text(json.dumps(fields), encoding="utf-8")
        # The exporter reads only this tensor to find the parts: it maps the head's logits to tokens.
        offsets = np.zeros(fields.get("draft_vocab_size", 1), np.int64)
        save_file({"d2t": offsets}, Path(folder, "model.safetensors"))
        source = Source.find(folder, None, progress=False)
        options = load_head_config(source, target)
        head = find_head(HeadCheckpoint(source, options, target), find_parts(target))
    drafting = [options.block, options.guesses, options.mask_token]
    return {"target": target_name, "head": _plain(head), "drafting": drafting}


def _plain(value: Any) -> Any:
    """A part as its class's name and its fields. An array, or a way to read weights, becomes True."""
    if dataclasses.is_dataclass(value):
        # The fields that are not compared come last, and only say where a checkpoint holds the weights.
        fields = [field for field in dataclasses.fields(value) if field.compare]
        return {type(value).__name__: [_plain(getattr(value, field.name)) for field in fields]}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return True if callable(value) or isinstance(value, np.ndarray) else value


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m tools.gpu_check.record", description=__doc__).parse_args()
    compact = {name: json.dumps(each, separators=(",", ":")) for name, each in record_all().items()}
    lines = (f"{json.dumps(name)}:{text}" for name, text in compact.items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
