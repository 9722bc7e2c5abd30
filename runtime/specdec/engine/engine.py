"""The public face. `generate` is `stream`, collected."""

import copy
import functools
import os
import queue
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Self, Unpack, cast

from specdec.bundle import Manifest
from specdec.chat.images import has_images
from specdec.chat.parsers import ParserNames
from specdec.core import loop
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.core.round import Round
from specdec.core.scheduler import Scheduler
from specdec.core.sequence import Event, Sequence
from specdec.engine.assembly import assemble
from specdec.engine.loading import Models, load_models, open_bundle
from specdec.engine.offload import in_thread, tokenizing_turn
from specdec.engine.pins import Pin, as_opening, read_prefixes
from specdec.engine.streams import AsyncStream, Listener, Stream
from specdec.engine.threads import drain_at_exit, native_call
from specdec.engine.validation import RequestValidator
from specdec.errors import InvalidRequest, SpecdecError
from specdec.kv_cache import PUBLIC
from specdec.options import Prompt, RequestOptions
from specdec.results import CacheMemory, Chunk, Result
from specdec.settings import EngineOptions, EngineSettings
from specdec.speculation.calibration import calibrate
from specdec.speculation.drafters import Resources
from specdec.speculation.planner import Planner
from specdec.speculation.proposer import PlannedProposer
from specdec.tokenizer import Tokenizer
from specdec.waiting import take


class Engine:
    """A loaded bundle. Make one with `Engine.load`; any number of threads and tasks may share it."""

    def __init__(self, models: Models, tokenizer: Tokenizer, settings: EngineSettings) -> None:
        target = models.target
        self.manifest: Manifest = _with_end_token(models.bundle.manifest, tokenizer)
        self.tokenizer = tokenizer
        self.provider: str = models.provider
        self.context_length: int = target.context_length
        self.reproducible: bool = target.reproducible
        """Greedy and seeded texts do not depend on speculation, on other requests, or on timing."""
        self.kernel: str | None = target.kernel
        """Which of specdec's kernels runs the target: "cuda", or a CPU variant. None: ONNX Runtime's own."""
        self.max_sequences: int = target.slots
        self.max_queue = settings.max_queue

        planner = Planner(target.padded, target.max_batch_tokens, target.max_rollback)
        calibrate(
            planner, target, models.head or models.draft, time.perf_counter, self.manifest.target.expert_share
        )
        cache = self._cache = KVCacheManager(target, models.cache_policy)
        self._bytes_per_token = models.bytes_per_token
        self._pinning = threading.Lock()
        draft = None if models.head else models.draft
        resources = Resources(cache, draft, _tokenizers(models, tokenizer), models.head)
        round_ = assemble(resources, planner, settings.max_queue, time.perf_counter, models.side_by_side)
        self.drafters: tuple[str, ...] = cast(PlannedProposer, round_.proposer).drafter_names
        """The drafters that this bundle has, by the names that `speculate=` takes."""
        self._validator = RequestValidator(
            self.manifest, tokenizer, self.context_length, self.drafters, models.sight
        )
        self.takes_images: bool = models.sight.target is not None
        """Whether a chat's messages may hold images."""
        self._image_readers = ThreadPoolExecutor(2, "specdec-images")
        self._compilers = ThreadPoolExecutor(32, "specdec-grammar")  # threads start only when needed
        self._scheduler = round_.scheduler
        self._process = os.getpid()
        thread = threading.Thread(target=_serve, args=(round_, models), name="specdec", daemon=True)
        thread.start()
        self._shut_down = weakref.finalize(self, _shut_down, self._scheduler, thread, self._process)
        drain_at_exit()

    @classmethod
    def load(cls, bundle: str | os.PathLike[str], **options: Unpack[EngineOptions]) -> Self:
        """Open a bundle from a folder or a hub id.

        `specdec.settings.EngineSettings` declares each keyword, and docs/python.md explains them.
        """
        settings = EngineSettings(**options)
        parsers = ParserNames(settings.tool_call_parser, settings.reasoning_parser)
        prefixes = [] if settings.public_prefixes is None else read_prefixes(settings.public_prefixes)
        opened = open_bundle(bundle, settings)
        tokenizer_folder = opened.path(opened.manifest.target.tokenizer)
        tokenizer = Tokenizer.load(tokenizer_folder, settings.chat_template, parsers)
        models = load_models(opened, settings)
        try:
            engine = cls(models, tokenizer, settings)
        except BaseException:
            models.close()
            raise
        for prefix in prefixes:
            try:
                engine._pin(prefix.prompt, True, cast(RequestOptions, prefix.options))
            except SpecdecError as error:
                engine.close()
                raise type(error)(f"{prefix.place}: {error}") from error
        return engine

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
            sequence = await self._aprepare(prompt, options, listener)
            self._scheduler.submit(sequence)
            return sequence

        return AsyncStream(submit)

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[RequestOptions]) -> list[Result]:
        """Results in the order of the prompts, which share passes. All are checked before any runs.

        If one fails, the others still finish. The error then has them all as `results`.
        """
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InvalidRequest("generate_batch takes a list of prompts. For one prompt, use generate.")
        self._check_process()
        resolved, todo = self._validator.options(options), []
        if resolved.group is None:
            resolved = replace(resolved, group=uuid.uuid4().hex)
        for index, prompt in enumerate(prompts):
            try:
                with native_call():
                    todo.append(self._validator.checked(prompt, resolved))
            except InvalidRequest as error:
                raise type(error)(f"Prompt {index}: {error}") from error

        events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
        running: dict[int, Sequence] = {}
        results: dict[int, Result | SpecdecError] = {}
        try:
            while len(results) < len(todo):
                # No more at once than there are slots, which leaves the queue to other callers.
                fresh = range(len(results) + len(running), min(len(todo), len(results) + self.max_sequences))
                for index in fresh:
                    listener, now = functools.partial(_tag, events, index), time.perf_counter()
                    with native_call():
                        running[index] = self._validator.sequence(todo[index], resolved, listener, now)
                if fresh:  # together, or the first would start alone
                    self._scheduler.submit(*(running[index] for index in fresh), bounded=False)
                index, event = take(events)
                if not isinstance(event, Chunk):
                    results[index] = event
                    running.pop(index).cancelled = True  # a call that fails its check does not end its text
        finally:
            for sequence in running.values():
                sequence.cancelled = True
        return _all_or_raise([results[index] for index in range(len(todo))])

    def pin_prefix(self, prompt: Prompt, *, public: bool = False, **options: Unpack[RequestOptions]) -> Pin:
        """Read a prompt now, and keep it cached for every request that begins like it.

        It serves the requests with the same `cache_key`. A `public` one serves all, and any caller can then
        find out its text. The options are those that shape a prompt, such as `tools`.
        """
        return self._pin(prompt, public, options)

    def check(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> None:
        """Raise what `generate` would raise for bad input, and run nothing."""
        self._prepare(prompt, options, lambda event: None)

    async def acheck(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> None:
        """`check` for asyncio."""
        await self._aprepare(prompt, options, lambda event: None)

    def tokenize(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> list[int]:
        """The ids that `generate` would give the model for this prompt and these options."""
        resolved = self._validator.options(options)
        with native_call():
            return self._validator.tokenize(prompt, resolved).ids

    @property
    def running(self) -> int:
        """Requests that hold a slot."""
        return len(self._scheduler.running)

    @property
    def waiting(self) -> int:
        """Requests in the queue."""
        return len(self._scheduler.waiting)

    @property
    def cache_memory(self) -> CacheMemory:
        pool, size = self._cache.target.pool, self._cache.target.block_size * self._bytes_per_token
        return CacheMemory(
            pool.num_blocks * size, (pool.num_blocks - pool.num_free) * size, pool.num_idle * size
        )

    @property
    def fills_middle(self) -> bool:
        """Whether the model has markers for fill-in-the-middle, and so takes a `suffix`."""
        return self._validator.infill is not None

    def close(self) -> None:
        """Cancel all requests and free the models."""
        self._shut_down()
        self._validator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, prompt: Prompt, given: RequestOptions, listener: Listener) -> Sequence:
        return self._read(prompt, given, listener)()

    async def _aprepare(self, prompt: Prompt, given: RequestOptions, listener: Listener) -> Sequence:
        # A small file can take a second to decode, and must not use up the threads of requests with none.
        readers = self._image_readers if self.takes_images and has_images(prompt) else None
        async with tokenizing_turn.get()():
            finish = await in_thread(readers, functools.partial(self._read, prompt, given, listener))
        # A grammar can take seconds to compile, and must not use up the threads of other requests.
        slow = any(given.get(rule) is not None for rule in ("json_schema", "regex", "grammar", "tools"))
        return await in_thread(self._compilers if slow else None, finish)

    def _read(self, prompt: Prompt, given: RequestOptions, listener: Listener) -> Callable[[], Sequence]:
        """Check and tokenise a request. Returns the step that is left, which compiles its grammar."""
        self._check_process()
        arrival, options = time.perf_counter(), self._validator.options(given)
        with native_call():
            tokenized = self._validator.checked(prompt, options)

        def finish() -> Sequence:
            with native_call():
                return self._validator.sequence(tokenized, options, listener, arrival)

        return finish

    def _pin(self, prompt: Prompt, public: bool, options: RequestOptions) -> Pin:
        if not self._cache.target.keeps_prefixes:
            raise InvalidRequest("A prefix cannot be pinned with prefix_cache=False. Leave that out.")
        if not isinstance(public, bool):
            raise InvalidRequest(f"public must be True or False, not {type(public).__name__}.")

        def submit(listener: Listener) -> Sequence:
            sequence = self._prepare(as_opening(prompt), {**options, "max_tokens": 0}, listener)
            if len(sequence.tokens) > (room := self._cache.pinnable_tokens()):
                raise InvalidRequest(
                    f"The cache has room to pin {room} tokens beside a request of the whole context, and "
                    f"this prefix has {len(sequence.tokens)}. Raise memory_limit, lower max_context, or "
                    "release a pin."
                )
            sequence.pins_prompt = True
            sequence.owner = PUBLIC if public else sequence.owner
            self._scheduler.submit(sequence, bounded=False)
            submitted.append(sequence)
            return sequence

        submitted: list[Sequence] = []
        with self._pinning:
            result = Stream(submit).result
        if result.finish_reason != "length":
            raise InvalidRequest(
                f"The prefix was not pinned, since its request ended: {result.finish_reason}."
            )
        return Pin(result.stats.prompt_tokens, public, functools.partial(self._cache.unpin, submitted[0]))

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise InvalidRequest(
                "This engine was loaded before a fork, and its threads exist only in the parent process. "
                "Load one in each child: with gunicorn, leave out --preload."
            )

    def _submit(self, prompt: Prompt, given: RequestOptions, listener: Listener) -> Sequence:
        sequence = self._prepare(prompt, given, listener)
        self._scheduler.submit(sequence)
        return sequence


def _with_end_token(manifest: Manifest, tokenizer: Tokenizer) -> Manifest:
    """Many tuned models end a turn with the tokenizer's end token, and their generation config omits it."""
    token = tokenizer.end_token
    if token is None or token in manifest.end_tokens or token >= manifest.target.vocab_size:
        return manifest
    return replace(manifest, end_tokens=(*manifest.end_tokens, token))


def _tokenizers(models: Models, target: Tokenizer) -> tuple[Tokenizer, Tokenizer] | None:
    """The draft's and the target's, if they differ."""
    manifest = models.bundle.manifest
    if manifest.draft is None or manifest.draft.tokenizer == manifest.target.tokenizer:
        return None
    return Tokenizer.load(models.bundle.path(manifest.draft.tokenizer)), target


def _all_or_raise(outcomes: list[Result | SpecdecError]) -> list[Result]:
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, SpecdecError):
            error = copy.copy(outcome)
            error.args = (f"Prompt {index}: {outcome}",)
            error.results = outcomes
            raise error from outcome
    return [outcome for outcome in outcomes if isinstance(outcome, Result)]


def _tag(events: "queue.SimpleQueue[tuple[int, Event]]", index: int, event: Event) -> None:
    events.put((index, event))


def _serve(round_: Round, models: Models) -> None:
    try:
        loop.serve(round_)
    finally:
        models.close()


def _shut_down(scheduler: Scheduler, thread: threading.Thread, process: int) -> None:
    """Also runs when an engine is collected, and at exit, where a pass still running would crash."""
    if os.getpid() != process:  # in a forked child, a thread that is gone may hold the scheduler's lock
        return
    scheduler.close()
    if thread is not threading.current_thread():
        thread.join()
