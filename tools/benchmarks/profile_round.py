"""Where a round's time goes: the target, the draft, and the Python around them.

python -m tools.benchmarks.profile_round [BUNDLE]

With no bundle it measures host time alone, on small random models with 150,000 tokens.
"""

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from specdec import Engine
from specdec.backend.library import ort
from specdec.bench.presets import GREEDY, SEEDED, TOP_K, TOP_P
from specdec.core import loop
from specdec.core.round import Round
from specdec.options import Prompt, RequestOptions

PROMPT = [{"role": "user", "content": "Explain how a lock on a canal lifts a boat, step by step."}]
SAMPLING = {"greedy": GREEDY, "top-k": TOP_K, "top-p": TOP_P, "top-p, seeded": SEEDED}


class Stopwatch:
    """Times each round, and each run of ONNX Runtime inside it."""

    def __init__(self) -> None:
        self.rounds: list[Counter[str]] = []
        self._current: Any = Counter()
        session, step = ort().InferenceSession, loop.step
        session.run_with_iobinding = self._timed_run(session.run_with_iobinding)

        def timed_step(round_: Round) -> None:
            self._current, start = Counter(), time.perf_counter()
            step(round_)
            self._current["host"] = time.perf_counter() - start - self._current.total()
            self.rounds.append(self._current)

        loop.step = timed_step

    def _timed_run(self, run: Callable[..., None]) -> Callable[..., None]:
        def timed(session: Any, *arguments: Any) -> None:
            start = time.perf_counter()
            run(session, *arguments)
            self._current[session] += time.perf_counter() - start

        return timed

    def report(self, engine: Engine, prompt: Prompt, name: str, options: RequestOptions) -> None:
        # This binds every shape. With no cache_key, the timed request cannot look this answer up.
        engine.generate(prompt, **options)
        self.rounds.clear()
        result = engine.generate(prompt, **options)
        rounds: list[Any] = self.rounds[2:-2]  # not the two prefills, nor the short drafts at the end
        shares: dict[str, list[float]] = {"target": [], "draft": [], "host": []}
        for times in rounds:
            host = times.pop("host")
            *draft, target = times.values()  # the target runs last
            for share, seconds in zip(shares.values(), (target, sum(draft), host), strict=True):
                share.append(1000 * seconds)
        medians = ", ".join(f"{part} {statistics.median(ms):.3f}" for part, ms in shares.items())
        tokens = len(result.token_ids) / result.stats.rounds
        print(f"{name:28} median ms: {medians}; {tokens:.2f} tokens a round")


def random_bundle(folder: Path) -> Path:
    """A pair whose distributions are as peaked as a language model's, so that top-p keeps a few tokens."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    from specdec_export import export_bundle

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=150_000, initializer_range=0.6, **sizes))
    model.save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder / "model")
    source = folder / "model"
    export_bundle(source, folder / "bundle", draft=source, providers="cpu", precision="int8")
    return folder / "bundle"


@click.command(help=__doc__)
@click.argument("path", metavar="[BUNDLE]", required=False)
def main(path: str | None) -> None:
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder, Engine.load(path or random_bundle(Path(folder))) as engine:
        four: RequestOptions = {"max_tokens": 96 if path else 1000, "draft_tokens": 4}
        for name, sampling in SAMPLING.items():
            stopwatch.report(engine, PROMPT, f"4 draft tokens, {name}", four | sampling)
        if path:
            stopwatch.report(engine, PROMPT, "planner, greedy", GREEDY | {"max_tokens": 96})


if __name__ == "__main__":
    main()
