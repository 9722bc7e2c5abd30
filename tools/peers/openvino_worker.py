"""OpenVINO GenAI behind a pipe, a line of JSON each way. Runs in an environment of its own."""

import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai


class Clock(genai.StreamerBase):  # type: ignore[misc]
    """Notes when tokens arrive."""

    def __init__(self) -> None:
        super().__init__()
        self.times = [time.perf_counter()]

    def write(self, _: object) -> Any:
        self.times.append(time.perf_counter())
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        """The last token's time is known already."""


def generate(pipeline: Any, options: dict[str, Any], prompt: list[int], max_tokens: int) -> dict[str, Any]:
    config = pipeline.get_generation_config()
    config.update_generation_config(max_new_tokens=max_tokens, do_sample=False, **options)
    clock = Clock()
    result = pipeline.generate(openvino.Tensor(np.array([prompt], np.int64)), config, clock)
    return {
        "token_ids": list(result.tokens[0]),
        "time_to_first_token": clock.times[1] - clock.times[0],
        "decode_seconds": clock.times[-1] - clock.times[1],
    }


def serve(target: str, draft: str | None, properties: dict[str, Any], options: dict[str, Any]) -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False  # as ours is off
    speculation: dict[str, Any] = {}
    if draft:
        speculation["draft_model"] = genai.draft_model(draft, "CPU", **properties)
    elif "max_ngram_size" in options:
        speculation["prompt_lookup"] = True
    pipeline = genai.LLMPipeline(target, "CPU", scheduler_config=scheduler, **speculation, **properties)
    print("{}", flush=True)
    for line in sys.stdin:
        print(json.dumps(generate(pipeline, options, **json.loads(line))), flush=True)


if __name__ == "__main__":
    serve(**json.loads(sys.argv[1]))
