"""Compiles schemas, regexes and grammars in worker processes, and keeps the last few."""

import importlib.util
import json
import os
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from specdec.errors import InvalidRequest, Overloaded
from specdec.grammar.grammar import Compiled, Grammar, refusal
from specdec.grammar.json_schema import name_keyword, prepare_schema
from specdec.grammar.json_schema.rewrite import UNIQUE
from specdec.grammar.json_schema.unique import Pieces
from specdec.grammar.process import Worker, WorkerLost, start_worker
from specdec.grammar.worker import MEMORY
from specdec.tokenizer.tokenizer import Tokenizer

MAX_GRAMMAR_LENGTH = 100_000
"""Characters in a schema, a regex or a grammar."""
MAX_SCHEMA_DEPTH = 64

# All times are processor time, so that a busy machine fails no request.
COMPILE_SECONDS = 2.0
QUICK_COMPILE_SECONDS = 0.2
MAX_SLOW_COMPILES = 2
"""Compiles at once that may go on past the quick time. Each holds its caller's thread."""

_LOAD_SECONDS = 60.0
_MAX_COMPILES = 4
_KEPT_GRAMMARS = 8


@dataclass
class _CacheEntry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while compiling, so that equal requests share one compile."""
    outcome: Compiled | str | None = None
    """A string is the message of a refusal."""


class Grammars:
    """Compiles grammars for one model, from any thread. Costs nothing until the first one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = list(end_tokens)
        self._reset()

    @cached_property
    def _pieces(self) -> Pieces:
        known = min(self._vocab_size, self._tokenizer.vocab_size)
        return Pieces([*map(self._tokenizer.token_bytes, range(known)), *[b""] * (self._vocab_size - known)])

    def compile(
        self,
        *,
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        grammar: str | None = None,
    ) -> Grammar:
        """Give one of a JSON schema, a regex in Rust's syntax, or a grammar in Lark or GBNF."""
        if importlib.util.find_spec("llguidance") is None:
            raise InvalidRequest(
                "Structured output needs the json extra (llguidance): pip install 'specdec-onnx[json]'."
            )
        if sum(rule is not None for rule in (json_schema, regex, grammar)) != 1:
            raise InvalidRequest("Give exactly one of json_schema, regex and grammar.")
        if not self._end_tokens:
            raise InvalidRequest(
                "Structured output needs a model with an end token, and this one names none."
            )
        name = "json_schema" if json_schema is not None else "regex" if regex is not None else "grammar"
        try:
            text = (
                _bounded(name, regex or grammar or "") if json_schema is None else _schema_text(json_schema)
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise refusal(name, str(error)) from error
        return Grammar(self._cached(name, text), self._vocab_size, self._end_tokens)

    def close(self) -> None:
        """End the processes that no `Grammar` uses. A later `compile` starts anew."""
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._cache: OrderedDict[tuple[str, str], _CacheEntry] = OrderedDict()
        self._vocabulary: Worker | None = None
        self._cache_lock, self._vocabulary_lock = threading.Lock(), threading.Lock()
        self._quick_compiles = threading.Semaphore(_MAX_COMPILES)
        self._slow_compiles = threading.Semaphore(MAX_SLOW_COMPILES)

    def _cached(self, name: str, text: str) -> Compiled:
        if self._pid != os.getpid():  # after a fork, the workers and the locks are the parent's
            self._reset()
        with self._cache_lock:
            entry = self._cache[name, text] = self._cache.pop((name, text), _CacheEntry())
            if len(self._cache) > _KEPT_GRAMMARS:
                self._cache.popitem(last=False)
        with entry.lock:
            outcome = entry.outcome
            if outcome is None or (isinstance(outcome, Compiled) and not outcome.worker.alive()):
                outcome = entry.outcome = self._compile(name, text)
        if isinstance(outcome, str):
            raise InvalidRequest(outcome)
        return outcome

    def _compile(self, name: str, text: str) -> Compiled | str:
        """Every grammar gets a short try. Few at once get a long one, so costly ones hold few threads."""
        with self._quick_compiles:
            if outcome := self._try_compile(name, text, QUICK_COMPILE_SECONDS):
                return outcome
        if not self._slow_compiles.acquire(blocking=False):
            raise Overloaded(f"{name} is slow to compile, and so are others now. Try again, or simplify it.")
        try:
            return self._try_compile(name, text, COMPILE_SECONDS) or (
                f"{name} is too costly to compile: it takes more than {COMPILE_SECONDS:g} s or "
                f"{MEMORY >> 20} MB, or chains too many rules or references. Simplify it."
            )
        finally:
            self._slow_compiles.release()

    def _try_compile(self, name: str, text: str, seconds: float) -> Compiled | str | None:
        """None if it passes a limit."""
        source, unique = text, None
        if name == "json_schema":
            try:
                prepared = prepare_schema(json.loads(text), whole_answer=True)
            except InvalidRequest as error:
                return str(error)
            source = json.dumps(prepared)
            unique = (prepared, self._pieces) if UNIQUE in source else None
        try:
            worker = self._loaded_vocabulary().fork()
            return Compiled(worker, worker.call("compile", name, source, seconds=seconds)[0], unique)
        except ValueError as error:
            reason = name_keyword(str(error), json.loads(text)) if name == "json_schema" else str(error)
            return str(refusal(name, reason))
        except WorkerLost:
            return None

    def _loaded_vocabulary(self) -> Worker:
        with self._vocabulary_lock:
            if self._vocabulary is None or not self._vocabulary.alive():
                worker, tokenizer = start_worker(), self._tokenizer.backend.to_str()
                size = max(self._vocab_size, self._tokenizer.vocab_size)
                try:
                    worker.call("load", tokenizer, size, self._end_tokens, seconds=_LOAD_SECONDS)
                except ValueError as error:
                    raise InvalidRequest(
                        f"Structured output does not work with this model's tokenizer: {str(error)[:200]!r}."
                    ) from None
                except WorkerLost:
                    raise InvalidRequest(
                        "The process for structured output ended as it started. Check that memory is free, "
                        "and that sys.executable is a Python that can import llguidance."
                    ) from None
                self._vocabulary = worker
            return self._vocabulary


def _bounded(name: str, text: str) -> str:
    if len(text) > MAX_GRAMMAR_LENGTH:
        raise InvalidRequest(f"{name} has {len(text)} characters. The limit is {MAX_GRAMMAR_LENGTH}.")
    return text


def _schema_text(schema: Mapping[str, Any] | str) -> str:
    text = _bounded("json_schema", schema if isinstance(schema, str) else json.dumps(dict(schema)))
    level = [json.loads(text)]
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        containers = [
            node.values() if isinstance(node, dict) else node for node in level if type(node) in (dict, list)
        ]
        level = [child for container in containers for child in container]
    if containers:
        raise InvalidRequest(
            f"json_schema is nested more than {MAX_SCHEMA_DEPTH} deep. Flatten it with $ref."
        )
    return text
