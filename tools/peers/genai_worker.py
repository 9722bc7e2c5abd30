"""MODEL OPTIONS: onnxruntime-genai behind a pipe, a line of JSON each way. Runs in the peers' environment."""

import json
import sys
import time
from typing import Any

import onnxruntime_genai as genai


def generate(model: Any, speculation: dict[str, Any], prompt: list[int], max_tokens: int) -> dict[str, Any]:
    params = genai.GeneratorParams(model)
    params.set_search_options(do_sample=False, max_length=len(prompt) + max_tokens)
    if speculation:
        params.set_speculative_options(**speculation)
    generator = genai.Generator(model, params)  # allocates the cache, which ours does at load: not timed
    tokens: list[int] = []
    times = [time.perf_counter()]
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
        tokens.append(int(generator.get_next_tokens()[0]))
        times.append(time.perf_counter())
    return {
        "token_ids": tokens,
        "time_to_first_token": times[1] - times[0],
        "decode_seconds": times[-1] - times[1],
    }


def serve(folder: str, options: dict[str, Any]) -> None:
    model = genai.Model(folder)
    print("{}", flush=True)
    for line in sys.stdin:
        print(json.dumps(generate(model, options, **json.loads(line))), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], json.loads(sys.argv[2]))
