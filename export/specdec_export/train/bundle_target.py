"""The target as a bundle. On a CPU it answers faster than torch does, but it shows no hidden states."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from specdec import Engine, Result
from specdec.options import MAX_LOGPROBS
from specdec_export.train.store import Record
from specdec_export.train.target import answering_memory

ROWS = 64
_RUNNING = 32
"""More requests at once would take memory, and gain little."""


class BundleTarget:
    """Implements `loop.Teacher`."""

    rows = ROWS

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def rows_at_once(self, length: int) -> int:
        return ROWS

    def answer(
        self,
        prompts: Sequence[Sequence[int]],
        temperatures: Sequence[float],
        max_tokens: int,
        go_on: Callable[[int], bool],
    ) -> list[Record]:
        """Only the answers get labels. A prompt that the engine has not reached in time gets no record."""
        streams = [
            self._engine.stream(
                prompt,
                max_tokens=max_tokens,
                temperature=temperature,
                top_k=MAX_LOGPROBS,
                seed=random.getrandbits(32),
                logprobs=MAX_LOGPROBS,
                speculate="off",  # a batch this large leaves no arithmetic to spare
                cache_key="distill",  # so that a system message is read once
            )
            for prompt, temperature in zip(prompts, temperatures, strict=True)
        ]
        answered = 0
        for stream in streams:
            for chunk in stream:
                answered += len(chunk.token_ids)
                if not go_on(answered):
                    for other in streams:
                        other.cancel()
        results = [stream.result for stream in streams]
        return [_record(*pair) for pair in zip(prompts, results, strict=True) if pair[1].token_ids]


@contextmanager
def open_bundle(folder: Path, context: int) -> Iterator[BundleTarget]:
    # With no limit, the engine would keep old answers in the memory that the training needs.
    with Engine.load(
        folder, max_context=context, max_sequences=_RUNNING, max_queue=ROWS, memory_limit=answering_memory()
    ) as engine:
        yield BundleTarget(engine)


def _record(prompt: Sequence[int], result: Result) -> Record:
    tokens = torch.tensor([*prompt, *result.token_ids[:-1]])
    top = torch.tensor([position.top for position in result.logprobs or ()], dtype=torch.float64)
    labels = torch.nn.functional.pad(top, (0, 0, 0, 0, len(prompt) - 1, 0))
    no_states = torch.zeros(len(tokens), 0)
    return Record(
        tokens=tokens,
        taps=no_states,
        features=no_states,
        label_ids=labels[..., 0].int(),
        label_logits=labels[..., 1].float(),
        shared=len(prompt) - 1,
        prompt_length=len(prompt),
    )
