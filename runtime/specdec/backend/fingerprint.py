"""Hashes of all that a model's bits depend on beside its input, for what is kept between loads."""

import hashlib
import json
import os
from typing import Any

from specdec.backend import machine
from specdec.backend.kernels import library_path
from specdec.backend.kernels.cuda import support
from specdec.backend.library import ort
from specdec.backend.providers import nvidia
from specdec.backend.runner import ModelRunner
from specdec.backend.settings import LoadSettings
from specdec.bundle import File
from specdec.installing import installed


def fingerprint(model: ModelRunner, files: dict[str, File], settings: LoadSettings) -> str:
    """Of the weights, the cache's type and layout, and whatever chooses the kernels on this machine."""
    facts: dict[str, Any] = {
        "weights": sorted(file.sha256 for file in files.values()),
        "cache": [model.cache_dtype, model.layout.name, model.storage.block_size],
    }
    if model.kernel == support.NAME:
        # The card and the compiler decide how our source rounds, and ONNX Runtime how its few nodes do.
        card = nvidia.gpus()[settings.device_id].capability
        facts["kernel"] = [support.source_hash(), card, installed("nvidia-cuda-nvrtc"), ort().__version__]
    else:
        facts["kernel"] = model.kernel and hashlib.sha256(library_path().read_bytes()).hexdigest()
    if not model.width_invariant:  # our kernel alone gives the same bits on every processor and thread count
        provider = model.provider
        facts |= {
            "runtime": [ort().__version__, ort().get_build_info(), installed("onnxruntime-ep-webgpu")],
            "switches": {
                key: value for key, value in os.environ.items() if key.startswith(("ORT_", "MLAS_"))
            },
            "provider": [provider.name, provider.on_host, provider.max_batch_tokens, settings.graph_capture],
            "forced": settings.forces_same_text(provider.on_host),
            "processor": machine.processor(),
            "gpu": [settings.device_id, repr(nvidia.driver())] if provider.device == "cuda" else None,
            "threads": machine.thread_count(settings.threads),
            "shape": [model.slots, settings.context_length],
        }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
