"""Bundles of random weights, which all lie in one working folder."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import tokenizers

from specdec.bundle import Bundle, Check, File, Manifest, ModelEntry, SamplingDefaults, Variant
from specdec_export.graph.builder import GRAPH_FILE, WEIGHTS_FILE
from specdec_export.graph.lower import graph_kind, write_graph
from specdec_export.plan.builds import Build
from specdec_export.quantize.quantizer import Quantizer
from specdec_export.trace.parts import Linear, linears_of

from .blueprints import CONTEXT, SHARED, blueprint, families

Model = tuple[str, Build]
"""A blueprint's name, and the graph to make of it."""

_PAGE = 4096


def write_model(work: Path, model: Model) -> None:
    name, build = model
    large, folder = name not in families(), _folder(work, model)
    recorded, quantizer = blueprint(name, share_layers=large), Quantizer([build])
    linears = {p.name: p for part in recorded.parts.values() for p in linears_of(part)}
    for linear in linears.values():
        if build.quantized and (linear.role == "head" or build.abilities.kernel):
            inputs = np.random.default_rng(0).standard_normal((64, linear.shape[1]), np.float32)
            quantizer.observe(linear, linear.weight(), inputs)
    cache = write_graph(folder, recorded.trace, recorded.parts, build, quantizer, lambda: None)
    if large:
        for graph in folder.glob("*.onnx"):
            _part_layers(graph, on_disk=build.provider == "cpu")

    vocab_size = next(part.shape[0] for part in recorded.parts.values() if isinstance(part, Linear))
    kind, path = graph_kind(build, recorded.parts), (folder / GRAPH_FILE).relative_to(work).as_posix()
    variant = Variant(build.provider, build.precision, kind, path, cache, Check("not run"))
    entry = ModelEntry(name, None, recorded.family, vocab_size, CONTEXT, "tokenizer", (variant,))
    (folder / "entry.pickle").write_bytes(pickle.dumps(entry))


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
    entries = [pickle.loads((folder / "entry.pickle").read_bytes()) for folder in folders]
    paths = {path.relative_to(work).as_posix(): path for folder in folders for path in folder.iterdir()}
    files = {name: File(path.stat().st_size, name) for name, path in paths.items()}
    return Bundle(work, Manifest(entries[0], entries[1] if draft else None, (), SamplingDefaults(), files))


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
