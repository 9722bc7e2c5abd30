"""The smallest folder that opens as a bundle. Its graph is a few bytes of text, and never runs."""

from pathlib import Path

from specdec.bundle import CacheShape, Check, Manifest, ModelEntry, SamplingDefaults, Variant, write_manifest

GRAPH = "target/cpu-fp32/model.onnx"


def write(folder: Path, content: str = "weights") -> Path:
    for name in (GRAPH, "tokenizer/tokenizer.json"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, encoding="utf-8")
    variant = Variant("cpu", "fp32", "fused", GRAPH, CacheShape(2, 2, 16, "float32"), Check("passed", 1e-5))
    entry = ModelEntry("maker/model", "abc", "llama", 512, 128, "tokenizer", (variant,))
    write_manifest(folder, Manifest(entry, entry, (2,), SamplingDefaults(True, 0.7, 20)))
    return folder
