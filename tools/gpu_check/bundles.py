"""Bundles of random weights, which all lie in one working folder."""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
import onnx
import tokenizers

from specdec.bundle import Bundle, Check, File, HeadEntry, Manifest, ModelEntry, SamplingDefaults, Variant
from specdec_export.graph.builder import GRAPH_FILE, HEAD_FILE, WEIGHTS_FILE
from specdec_export.graph.lower import graph_kind, head_cache, write_graph
from specdec_export.plan.builds import Build
from specdec_export.quantize.quantizer import Quantizer
from specdec_export.trace.parts import Linear, linears_of

from .blueprints import SHARED, blueprint, families, has_experts

Model = tuple[str, Build]
"""A blueprint's name, and the graph to make of it."""

_PAGE = 4096


def write_model(work: Path, model: Model) -> None:
    """Write whatever graphs the exporter makes of this model, its head's included."""
    name, build = model
    folder = _folder(work, model)
    share_layers = name not in families() and not has_experts(name)
    recorded = blueprint(name, share_layers=share_layers)
    head, quantizer = recorded.head, Quantizer([build])
    all_parts = [*recorded.parts.values(), *(head.own_parts.values() if head else ())]
    linears = {linear.name: linear for part in all_parts for linear in linears_of(part)}
    for linear in linears.values():
        if build.quantized and (linear.role == "head" or build.abilities.kernel):
            inputs = np.random.default_rng(0).standard_normal((64, linear.shape[1]), np.float32)
            quantizer.observe(linear, linear.weight(), inputs)
    cache = write_graph(folder, recorded.trace, recorded.parts, build, quantizer, lambda: None, head)
    if share_layers:
        for graph in folder.glob("*.onnx"):
            _part_layers(graph, on_disk=build.provider == "cpu")

    vocab_size = next(part.shape[0] for part in recorded.parts.values() if isinstance(part, Linear))
    home, kind = folder.relative_to(work).as_posix(), graph_kind(build, recorded.parts)
    variant = Variant(build.provider, build.precision, kind, f"{home}/{GRAPH_FILE}", cache, Check("not run"))
    context = recorded.context_length
    entry = ModelEntry(name, None, recorded.family, vocab_size, context, "tokenizer", (variant,))
    head_entry = None
    if head:
        beside = dataclasses.replace(variant, graph=f"{home}/{HEAD_FILE}", cache=head_cache(head, build))
        head_model = dataclasses.replace(entry, vocab_size=head.lm_head.shape[0], variants=(beside,))
        head_entry = HeadEntry(head_model, head.wiring, head.size, *recorded.drafting)
    (folder / "entries.pickle").write_bytes(pickle.dumps((entry, head_entry)))


def write_tokenizer(work: Path, vocab_size: int) -> None:
    """Byte-level, with a made-up word for every further id, so that decoding costs what it usually does."""
    words = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words += [f"Ġw{index}" for index in range(len(words), vocab_size)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    (work / "tokenizer").mkdir()
    tokenizer.save(str(work / "tokenizer" / "tokenizer.json"))


def bundle(work: Path, target: Model, draft: Model | None = None) -> Bundle:
    """Of models that have been written. A file's name stands in for its hash."""
    folders = [_folder(work, model) for model in (target, draft) if model]
    (entry, head), *drafts = [pickle.loads((folder / "entries.pickle").read_bytes()) for folder in folders]
    paths = {path.relative_to(work).as_posix(): path for folder in folders for path in folder.iterdir()}
    files = {name: File(path.stat().st_size, name) for name, path in paths.items()}
    manifest = Manifest(entry, drafts[0][0] if drafts else None, (), SamplingDefaults(), files, head=head)
    return Bundle(work, manifest)


def _folder(work: Path, model: Model) -> Path:
    name, build = model
    return work / name / f"{build.name}-{build.float_type}"


def _part_layers(path: Path, *, on_disk: bool) -> None:
    """Give each layer weights of its own, or a processor's cache would serve all but the first.

    A GPU loads each tensor into its own memory, even from the same place in the file. The CPU maps the file.
    """
    model = onnx.load(path, load_external_data=False)
    shared = {t.name: t for t in model.graph.initializer if t.name.startswith(SHARED) and t.external_data}
    seen = set()
    with path.with_name(WEIGHTS_FILE).open("r+b") as weights:
        for node in model.graph.node:
            for index, name in enumerate(node.input):
                if name in seen:
                    copy = model.graph.initializer.add()
                    copy.CopyFrom(shared[name])
                    node.input[index] = copy.name = f"{name}.{len(model.graph.initializer)}"
                    if on_disk:
                        _, offset, length = copy.external_data
                        weights.seek(int(offset.value))
                        content = weights.read(int(length.value))
                        weights.write(bytes(-weights.seek(0, 2) % _PAGE))
                        offset.value = str(weights.tell())
                        weights.write(content)
                elif name in shared:
                    seen.add(name)
    path.write_bytes(model.SerializeToString())
