"""OpenVINO GenAI as a contender."""

import json
from contextlib import AbstractContextManager
from typing import Any

from .piped import Piped, piped
from .workshop import Workshop

# Fields of its GenerationConfig. It cannot combine a draft model with lookup.
SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "lookup": {"num_assistant_tokens": 3, "max_ngram_size": 3},
    "draft": {"num_assistant_tokens": 3},
    "draft-short": {"num_assistant_tokens": 2},
    "draft-long": {"num_assistant_tokens": 5},
}
# On a processor with AVX-512, its defaults of bf16 and groups of 32 are slower. With AVX2 the two tie.
PROPERTIES = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 64}


def start(
    shop: Workshop, precision: str, setting: str, threads: int, context: int
) -> AbstractContextManager[Piped]:
    """`context` has no use here: this peer grows its cache as it needs."""
    request = {
        "target": str(shop.need(shop.openvino_model("target", precision))),
        "draft": str(shop.need(shop.openvino_model("draft", precision))) if "draft" in setting else None,
        "properties": PROPERTIES | {"INFERENCE_NUM_THREADS": threads},
        "options": SETTINGS[setting],
    }
    return piped("OpenVINO GenAI", shop.need(shop.openvino_python), "openvino_worker.py", json.dumps(request))
