"""specdec against transformers, with models of the same shapes on the same device, in turns."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .bench import Bench, Failure, Figures, Missing, rounded
from .bundles import Model
from .rounds import PROMPT, Requests
from .script import random_text, with_errors
from .shapes import MODELS

_ACCEPTANCE = 0.7
_ASSISTANT_TOKENS = (2, 4)
"""transformers stops a draft by its confidence, which a script lacks. So it races with fixed lengths."""
_TOKENS, _TURNS = 200, 3


def against_transformers(bench: Bench, models: list[Model]) -> Figures:
    """Tokens a second for one greedy request, as the median of the turns. Both drafts are scripted alike."""
    import torch
    import transformers

    if bench.on_gpu and not torch.cuda.is_available():
        raise Missing("a build of PyTorch that can use this GPU", {})
    transformers.logging.set_verbosity_error()
    peer = _Transformers(bench, models[0][0], models[1][0])
    racers: dict[str, Callable[[], Figures]] = {"transformers, compiled with a static cache": peer.compiled}
    for count in _ASSISTANT_TOKENS:
        racers[f"transformers, assisted with {count} draft tokens"] = partial(peer.assisted, count)
    # transformers compiles and allocates first, since the engine takes most of the memory that is free.
    for racer in [*racers.values(), peer.compiled]:
        racer()

    loaded = bench.engine(models)
    requests = Requests(bench, loaded)
    racers["specdec, plain"] = partial(requests.plain, 1, _TOKENS)
    racers["specdec, speculative"] = partial(requests.measure, 1, _TOKENS, _ACCEPTANCE)
    with loaded.engine:
        turns = [{name: racer() for name, racer in racers.items()} for _ in range(_TURNS)]
    figures: Figures = {
        "transformers": transformers.__version__,
        "torch": torch.__version__,
        "scripted acceptance": _ACCEPTANCE,
    }
    for name in racers:
        speeds = [turn[name]["tokens/s"] for turn in turns]
        figures[name] = {
            "tokens/s": statistics.median(speeds),
            "each turn": speeds,
            "tokens a round": rounded(statistics.mean(turn[name]["tokens a round"] for turn in turns)),
        }
    return figures


class _Transformers:
    """A target and a draft model of transformers, with random weights."""

    def __init__(self, bench: Bench, target: str, draft: str) -> None:
        import torch

        self._on_gpu, self._tokens = bench.on_gpu, bench.scaled(_TOKENS)
        self._device = "cuda" if bench.on_gpu else "cpu"
        self._target, self._draft = self._model(target), self._model(draft)
        vocab_size = self._target.config.vocab_size
        self._prompt = torch.tensor([random_text(vocab_size, bench.scaled(PROMPT))], device=self._device)
        # The script leads from each token to the next in one cycle through the whole vocabulary.
        cycle = np.random.default_rng(0).permutation(vocab_size)
        right = np.roll(cycle, -1).tolist()
        self._successors = [
            torch.tensor(np.array(text)[cycle.argsort()], device=self._device)
            for text in (right, with_errors(right, _ACCEPTANCE, vocab_size))
        ]

    def compiled(self) -> Figures:
        from transformers import CompileConfig

        config = CompileConfig()
        if not self._on_gpu:  # A rehearsal traces the model, and leaves out the slow code generation.
            config = CompileConfig(backend="eager", mode=None)
            config._compile_all_devices = True
        speed = self._tokens_a_second(cache_implementation="static", compile_config=config)
        if not hasattr(self._target, "_compiled_call"):
            raise Failure("transformers did not compile the model", {})
        return {"tokens/s": speed, "tokens a round": 1}

    def assisted(self, draft_tokens: int) -> Figures:
        settings = self._draft.generation_config
        settings.num_assistant_tokens = draft_tokens
        settings.num_assistant_tokens_schedule = "constant"
        settings.assistant_confidence_threshold = 0.0
        rounds: list[None] = []
        hooks = [self._target.register_forward_hook(lambda *_: rounds.append(None))]
        for model, successors in zip((self._target, self._draft), self._successors, strict=True):
            hooks.append(model.register_forward_hook(partial(_choose, successors), with_kwargs=True))
        speed = self._tokens_a_second(assistant_model=self._draft)
        for hook in hooks:
            hook.remove()
        return {"tokens/s": speed, "tokens a round": self._tokens / len(rounds)}

    def _model(self, name: str) -> Any:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        family, fields = MODELS[name]
        config = AutoConfig.for_model(family, **fields, eos_token_id=None)
        dtype = torch.float16 if self._on_gpu else torch.float32
        with torch.device(self._device):
            return AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)

    def _tokens_a_second(self, **options: Any) -> float:
        """The prefill is left out, since specdec's prompt is in its cache."""
        mask = self._prompt.new_ones(self._prompt.shape)
        start = time.perf_counter()
        self._target.model(self._prompt, use_cache=False).last_hidden_state[0, -1, 0].item()
        prefill = time.perf_counter() - start
        start = time.perf_counter()
        output = self._target.generate(
            self._prompt, attention_mask=mask, max_new_tokens=self._tokens, do_sample=False, **options
        )
        made = len(output[0].tolist()) - self._prompt.shape[1]
        return rounded(made / (time.perf_counter() - start - prefill))


def _choose(successors: Any, _: object, __: object, inputs: dict[str, Any], output: Any) -> None:
    """A forward hook that makes each token's successor the model's likeliest next token."""
    logits = output.logits
    logits.scatter_(2, successors[inputs["input_ids"][:, -logits.shape[1] :]][..., None], 1000.0)
