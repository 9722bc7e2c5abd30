"""python -m tools.cuda_kernels [--sweep] -o report.json"""

import argparse
import itertools
import json
import sys
from pathlib import Path
from typing import Any

from specdec.backend.kernels.cuda import compiler
from specdec.backend.providers import nvidia
from specdec.bundle.cache_folder import default_cache_folder

from .decoder import LAYER, MODELS, Decoder, Pass, Schedules
from .rig import Rig
from .sweep import Sweep

_PASTS = (4000, 256)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.cuda_kernels", description="See docs/cuda-kernel.md."
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="the report, as JSON")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["8B", "1B"])
    parser.add_argument("--bits", nargs="+", type=int, choices=(16, 8, 4), default=[16, 8, 4])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 16, 32, 64, 128, 256], metavar="N")
    parser.add_argument("--sweep", action="store_true", help="also try every schedule, and time the best")
    parser.add_argument("--cache-dir", type=Path, default=default_cache_folder(), help="for compiled kernels")
    arguments = parser.parse_args()
    if not all(1 <= tokens <= 256 for tokens in arguments.tokens):
        parser.error("a pass has 1 to 256 tokens")
    if reason := "no NVIDIA driver was found." if nvidia.driver() is None else compiler.why_unavailable():
        sys.exit(f"The kernels cannot run here: {reason}")

    report: dict[str, Any] = {"gpu": nvidia.gpus()[0].name}
    is_invariant = True
    for model, bits in itertools.product(arguments.models, arguments.bits):
        rig = Rig(arguments.cache_dir)
        decoder = Decoder(rig, MODELS[model], bits)
        for tokens in arguments.tokens:
            name = f"{model}, {bits} bits, {tokens} tokens"
            row = report[name] = {
                "weights, MB": decoder.weight_bytes // 10**6,
                "planned": _profile(decoder, tokens, {}),
            }
            if arguments.sweep:
                sweep = Sweep(decoder, Pass(tokens, _PASTS[-1]))
                sweep.linear_layers()
                for past in _PASTS:
                    sweep.attention(past)
                row |= {"best": _profile(decoder, tokens, sweep.best), "trials": sweep.times}
                row["other bits"] = sweep.differing
                is_invariant &= not sweep.differing
            arguments.output.write_text(json.dumps(report) + "\n", encoding="utf-8")
            print(name, *(f"{key} {row[key]['ms']}" for key in ("planned", "best") if key in row), flush=True)
        rig.close()
    if not is_invariant:
        sys.exit("Some schedules gave other bits. The report lists them.")


def _profile(decoder: Decoder, tokens: int, schedules: Schedules) -> dict[str, Any]:
    """A whole pass after each length of context, and what each node adds to a layer after the shorter."""
    rig, layers = decoder.rig, decoder.sizes.layers
    whole = {past: rig.microseconds(decoder.whole(Pass(tokens, past), schedules), 5) for past in _PASTS}
    step = Pass(tokens, _PASTS[-1])
    layer = rig.microseconds(decoder.layers(step, schedules, layers)) / layers
    without = {
        node: rig.microseconds(decoder.layers(step, schedules, layers, node)) / layers for node in LAYER
    }
    return {
        "ms": {past: round(time / 1000, 3) for past, time in whole.items()},
        "layer, microseconds": round(layer, 1),
        "added by each node": {node: round(layer - time, 1) for node, time in without.items()},
        "after the layers": round(whole[step.past] - layers * layer, 1),
        "reduction of the logits": round(rig.microseconds(decoder.node("reduce", 0, step, {}) * 10) / 10, 1),
    }


if __name__ == "__main__":
    main()
