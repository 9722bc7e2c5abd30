from functools import partial
from pathlib import Path

import pytest

import tiny
from backend.support import build_null_driver, exporting
from once import made_once

EVERYWHERE = ["cpu", "cuda", "tensorrt", "webgpu"]


@pytest.fixture(scope="session")
def full_bundle(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The tiny pair for every provider: fp32, but fp16 for CUDA. TensorRT has format 1's standard graph."""
    return _with_standard_graph(
        tmp_path_factory, "full", providers=EVERYWHERE, precision=["fp32", "cuda=fp16"]
    )


@pytest.fixture(scope="session")
def half_bundle(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return _with_standard_graph(
        tmp_path_factory, "half", providers=EVERYWHERE[1:], precision="fp16", draft=False
    )


def _with_standard_graph(tmp_path_factory: pytest.TempPathFactory, name: str, **options: object) -> Path:
    with exporting("tensorrt", kind="standard", ragged=False):
        return made_once(tmp_path_factory, name, partial(tiny.bundle, **options)) / "bundle"


@pytest.fixture(scope="session")
def in_place_bundle(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tiny.shared_bundle(tmp_path_factory, providers="tensorrt")


@pytest.fixture(scope="session")
def null_driver(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return build_null_driver(tmp_path_factory.mktemp("null-driver"), tmp_path_factory.mktemp("null-sources"))


_QUIRKS = {"head_dim": 32, "sliding_window": 12, "query_pre_attn_scalar": 20}
_GPU_CASES = [
    *(("llama", precision, {"tie_word_embeddings": True}) for precision in ("fp16", "bf16", "int8", "int4")),
    *(
        (family, "fp16", {})
        for family in ("mistral", "qwen2", "smollm3", "granite", "olmo2", "gpt2", "gpt_neox")
    ),
    *(
        (family, precision, _QUIRKS)
        for family in ("qwen3", "gemma2", "gemma3_text")
        for precision in ("fp16", "bf16")
    ),
    ("phi3", "fp16", {"partial_rotary_factor": 0.5, "hidden_size": 128}),
    ("gpt2", "bf16", {}),
    ("gpt2", "int4", {"vocab_size": 515}),
    ("gpt_neox", "bf16", {}),
]


@pytest.fixture(scope="session")
def gpu_bundles(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Path]:
    """CUDA graphs of every family, and of every precision."""
    from specdec_export import export_bundle

    def export(family: str, precision: str, fields: dict[str, object], folder: Path) -> None:
        source = tiny.checkpoint(folder / "source", family, **fields)
        export_bundle(source, folder / "bundle", providers="cuda", precision=precision)

    bundles = {}
    for family, precision, fields in _GPU_CASES:
        folder = made_once(
            tmp_path_factory, f"gpu-{family}-{precision}", partial(export, family, precision, fields)
        )
        bundles[f"{family} {precision}"] = folder / "bundle"
    return bundles
