"""onnxruntime-genai as a contender."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .piped import Piped, piped
from .workshop import Workshop

# Arguments of `set_speculative_options`. It cannot combine a draft model with lookup.
SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "lookup": {"ngram_size": 3, "min_adaptive_k": 2, "ngram_chained_lookup": True},
    "draft": {"max_draft_tokens": 4},
    "draft-adaptive": {"min_adaptive_k": 2},
}


@contextmanager
def start(shop: Workshop, precision: str, setting: str, threads: int, context: int) -> Iterator[Piped]:
    """`context` has no use here: this peer sizes its cache for each request."""
    with tempfile.TemporaryDirectory(dir=shop.folder) as folder:
        config = _link_model(shop, "target", precision, threads, Path(folder))
        if setting.startswith("draft"):
            config["model"]["draft"] = _link_model(shop, "draft", precision, threads, Path(folder))["model"][
                "decoder"
            ]
        Path(folder, "genai_config.json").write_text(json.dumps(config), encoding="utf-8")
        options = json.dumps(SETTINGS[setting])
        with piped("onnxruntime-genai", shop.python, "genai_worker.py", folder, options) as contender:
            yield contender


def _link_model(shop: Workshop, role: str, precision: str, threads: int, folder: Path) -> Any:
    """Put a model under `folder`, and return its configuration as seen from there."""
    source = shop.need(shop.genai_model(role, precision))
    (folder / role).mkdir()
    for path in source.glob("model.onnx*"):
        (folder / role / path.name).hardlink_to(path)  # ONNX Runtime refuses weights behind a symbolic link
    config = json.loads((source / "genai_config.json").read_bytes())
    decoder = config["model"]["decoder"]
    decoder["filename"] = f"{role}/{decoder['filename']}"
    decoder["session_options"]["intra_op_num_threads"] = threads
    return config
