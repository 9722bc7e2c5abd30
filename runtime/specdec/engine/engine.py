"""The public face. `generate` is `stream`, collected."""

import asyncio
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, Unpack

from specdec.bundle import Manifest
from specdec.core.prefix_cache import Ledger
from specdec.core.round import Round
from specdec.core.scheduler import Scheduler
from specdec.core.sequence import Event, Sequence
from specdec.engine.loading import EngineSettings, Models, load_models, open_bundle
from specdec.engine.streams import AsyncStream, Listener, Stream
from specdec.engine.validation import RequestValidator
from specdec.errors import InvalidRequest, SpecdecError
from specdec.options import Prompt, RequestOptions
from specdec.results import Result
from specdec.speculation.calibration import calibrate
from specdec.speculation.drafters.draft_model import ModelDrafter
from specdec.speculation.drafters.forced import GrammarDrafter
from specdec.speculation.drafters.lookup import LookupDrafter
from specdec.speculation.drafters.retokenized import RetokenizedDrafter
from specdec.speculation.planner import Planner
from specdec.speculation.proposal import CostlyDrafter
from specdec.speculation.proposer import Proposer
from specdec.text import Tokenizer


class Engine:
    """A loaded bundle. Make one with `Engine.load`; any number of threads and tasks may share it."""

    def __init__(self, models: Models, tokenizer: Tokenizer, settings: EngineSettings) -> None:
        target = models.target
        self.manifest: Manifest = models.bundle.manifest
        self.tokenizer = tokenizer
        self.provider: str = models.provider
        self.context_length: int = target.context_length
        self.reproducible: bool = target.reproducible
        """Greedy and seeded texts do not depend on speculation, on other requests, or on timing."""
        self.kernel: str | None = target.kernel
        """The variant of specdec's CPU kernel that runs the target. None: ONNX Runtime's own operators."""
        self.max_sequences: int = target.slots
        self.max_queue = settings.max_queue
        self._validator = RequestValidator(self.manifest, tokenizer, self.context_length)

        planner = Planner(target.padded, target.max_width)
        calibrate(planner, target, models.draft, time.perf_counter)
        model_drafter = _model_drafter(models, tokenizer, settings.prefix_cache)
        proposer = Proposer(planner, [GrammarDrafter(), LookupDrafter()], model_drafter, time.perf_counter)
        beside = ThreadPoolExecutor(1, "specdec-target") if models.side_by_side else None
        round_ = Round(Ledger(target, settings.prefix_cache), proposer, time.perf_counter, beside)
        self._scheduler = Scheduler(round_, settings.max_queue, models.token_budget)
        thread = threading.Thread(
            target=_serve, args=(self._scheduler, models, beside), name="specdec", daemon=True
        )
        thread.start()
        self._shut_down = weakref.finalize(self, _shut_down, self._scheduler, thread)

    @classmethod
    def load(
        cls,
        bundle: str | os.PathLike[str],
        *,
        provider: str = "auto",
        threads: int | None = None,
        reproducible: bool | None = None,
        prefix_cache: bool = True,
        draft_provider: str | None = None,
        draft_threads: int | None = None,
        device_id: int = 0,
        max_context: int | None = None,
        max_sequences: int | None = None,
        memory_limit: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        max_queue: int = 64,
        graph_capture: bool = True,
        paged_cache: bool = True,
    ) -> Self:
        """Open a bundle from a folder or a hub id. docs/python.md explains the arguments."""
        settings = EngineSettings(
            provider=provider,
            draft_provider=draft_provider,
            threads=threads,
            draft_threads=draft_threads,
            reproducible=reproducible,
            prefix_cache=prefix_cache,
            graph_capture=graph_capture,
            paged_cache=paged_cache,
            device_id=device_id,
            max_context=max_context,
            max_sequences=max_sequences,
            max_queue=max_queue,
            memory_limit=memory_limit,
            cache_dir=cache_dir,
        )
        opened = open_bundle(bundle, settings)
        tokenizer = Tokenizer.load(opened.path(opened.manifest.target.tokenizer))
        return cls(load_models(opened, settings), tokenizer, settings)

    def generate(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Result:
        """Complete a string, answer chat messages, or go on from token ids."""
        return self.stream(prompt, **options).result

    def stream(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Stream:
        """Start a request, to read its chunks as they come. Bad input raises here, before any chunk."""
        return Stream(functools.partial(self._submit, prompt, options))

    async def agenerate(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Result:
        async with self.astream(prompt, **options) as stream:
            async for _ in stream:
                pass
        return stream.result

    def astream(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> AsyncStream:
        async def submit(listener: Listener) -> Sequence:
            # Queued only after the wait, so that a task cancelled meanwhile leaves nothing running.
            sequence = await asyncio.to_thread(self._prepare, prompt, options, listener)
            self._scheduler.submit(sequence)
            return sequence

        return AsyncStream(submit)

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[RequestOptions]) -> list[Result]:
        """Results in the order of the prompts, which share passes. All are checked before any runs."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InvalidRequest("generate_batch takes a list of prompts. For one prompt, use generate.")
        resolved, todo = self._validator.options(options), []
        for index, prompt in enumerate(prompts):
            try:
                todo.append(self._validator.checked_ids(prompt, resolved))
            except InvalidRequest as error:
                raise type(error)(f"Prompt {index}: {error}") from error

        events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
        running: dict[int, Sequence] = {}
        results: dict[int, Result] = {}
        try:
            while len(results) < len(todo):
                # No more at once than there are slots, which leaves the queue to other callers.
                while len(running) < self.max_sequences and (index := len(results) + len(running)) < len(
                    todo
                ):
                    listener = functools.partial(_tag, events, index)
                    running[index] = self._validator.sequence(
                        todo[index], resolved, listener, time.perf_counter()
                    )
                    self._scheduler.submit(running[index], bounded=False)
                index, event = events.get()
                if isinstance(event, SpecdecError):
                    raise event
                if isinstance(event, Result):
                    results[index] = event
                    del running[index]
        finally:
            for sequence in running.values():
                sequence.cancelled = True
        return [results[index] for index in range(len(todo))]

    def tokenize(self, prompt: Prompt, *, tools: Any = None, template_args: Any = None) -> list[int]:
        """The ids that `generate` would give the model for this prompt."""
        return self._validator.tokenize(
            prompt, self._validator.options({"tools": tools, "template_args": template_args})
        )

    @property
    def running(self) -> int:
        """Requests that hold a slot."""
        return self._scheduler.running

    @property
    def waiting(self) -> int:
        """Requests in the queue."""
        return self._scheduler.waiting

    def close(self) -> None:
        """Cancel all requests and free the models."""
        self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, prompt: Prompt, given: RequestOptions, listener: Listener) -> Sequence:
        arrival, options = time.perf_counter(), self._validator.options(given)
        return self._validator.sequence(
            self._validator.checked_ids(prompt, options), options, listener, arrival
        )

    def _submit(self, prompt: Prompt, given: RequestOptions, listener: Listener) -> Sequence:
        sequence = self._prepare(prompt, given, listener)
        self._scheduler.submit(sequence)
        return sequence


def _model_drafter(models: Models, tokenizer: Tokenizer, prefix_cache: bool) -> CostlyDrafter | None:
    manifest = models.bundle.manifest
    if models.draft is None or manifest.draft is None:
        return None
    if manifest.draft.tokenizer == manifest.target.tokenizer:
        return ModelDrafter(models.draft, prefix_cache)
    draft_tokenizer = Tokenizer.load(models.bundle.path(manifest.draft.tokenizer))
    return RetokenizedDrafter(models.draft, draft_tokenizer, tokenizer, prefix_cache)


def _tag(events: "queue.SimpleQueue[tuple[int, Event]]", index: int, event: Event) -> None:
    events.put((index, event))


def _serve(scheduler: Scheduler, models: Models, beside: ThreadPoolExecutor | None) -> None:
    try:
        scheduler.serve()
    finally:
        if beside is not None:
            beside.shutdown()
        models.close()


def _shut_down(scheduler: Scheduler, thread: threading.Thread) -> None:
    """Also runs when an engine is collected, and at exit, where a pass still running would crash."""
    scheduler.close()
    if thread is not threading.current_thread():
        thread.join()
