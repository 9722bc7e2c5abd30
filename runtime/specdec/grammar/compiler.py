"""Compiles schemas, regexes and grammars in worker processes, and keeps the last few."""

import importlib.util
import json
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from specdec.errors import InvalidRequest
from specdec.grammar import limits
from specdec.grammar.grammar import Compiled, Grammar, refusal
from specdec.grammar.json_schema import name_keyword, prepare_schema, standard_schema
from specdec.grammar.limits import TimeLimits
from specdec.grammar.macos import WatchedFork
from specdec.grammar.pool import PooledWorker
from specdec.grammar.process import ForkingProcess, Worker, WorkerLost
from specdec.grammar.validator import Validator
from specdec.grammar.worker import MEMORY
from specdec.installing import extra_hint
from specdec.tokenizer.tokenizer import Tokenizer

MAX_GRAMMAR_LENGTH = 100_000
"""Characters in a schema, a regex or a grammar."""
MAX_SCHEMA_DEPTH = 64
MAX_VALIDATED_LENGTH = 2_000_000
"""Characters in the schemas of one request's tools."""

_LOAD_SECONDS = 60.0
_KEPT_GRAMMARS = 8

_T = TypeVar("_T", Compiled, Validator)


@dataclass
class _CacheEntry(Generic[_T]):
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while compiling, so that equal requests share one compile."""
    outcome: _T | str | None = None
    """A string is the message of a refusal."""


class _Cache(Generic[_T]):
    """The last few things compiled, each with its process."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _CacheEntry[_T]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, compile_: Callable[[], _T | str]) -> _T:
        with self._lock:
            entry = self._entries[key] = self._entries.pop(key, _CacheEntry())
            if len(self._entries) > _KEPT_GRAMMARS:
                self._entries.popitem(last=False)
        with entry.lock:
            outcome = entry.outcome
            if outcome is None or not (isinstance(outcome, str) or outcome.worker.alive()):
                outcome = entry.outcome = compile_()
        if isinstance(outcome, str):
            raise InvalidRequest(outcome)
        return outcome


class Grammars:
    """Compiles grammars and validators for one model, from any thread. Costs nothing until the first one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = list(end_tokens)
        self._reset()

    def compile(
        self,
        *,
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        grammar: str | None = None,
        caller: Hashable = None,
    ) -> Grammar:
        """Give one of a JSON schema, a regex in Rust's syntax, or a grammar in Lark or GBNF.

        Each `caller` compiles for itself, since a quick answer would show that another had sent the same.
        """
        _check_installed()
        if sum(rule is not None for rule in (json_schema, regex, grammar)) != 1:
            raise InvalidRequest("Give exactly one of json_schema, regex and grammar.")
        if not self._end_tokens:
            raise InvalidRequest(
                "Structured output needs a model with an end token, and this one names none."
            )
        name = "json_schema" if json_schema is not None else "regex" if regex is not None else "grammar"
        text = _bounded(name, regex or grammar or "") if json_schema is None else schema_text(json_schema)
        self._reset_after_fork()
        compiled = self._grammars.get((caller, name, text), partial(self._compile, name, text))
        return Grammar(compiled, self._vocab_size, self._end_tokens)

    def validator(self, schemas: Mapping[str, Any], caller: Hashable = None) -> Validator:
        """For finished texts. A schema's name stands for it in errors, as in "the tool 'tide'"."""
        _check_installed()
        try:
            text = _bounded(
                "The JSON of all schemas", json.dumps(schemas, default=dict), MAX_VALIDATED_LENGTH
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise refusal("A schema", str(error)) from error
        self._reset_after_fork()
        return self._validators.get((caller, text), partial(self._compile_validator, text))

    def close(self) -> None:
        """End the processes that no `Grammar` or `Validator` uses. A later `compile` starts anew."""
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._grammars, self._validators = _Cache[Compiled](), _Cache[Validator]()
        self._vocabulary: Worker | None = None
        self._vocabulary_lock = threading.Lock()
        self._compiling, self._validating = TimeLimits(), TimeLimits()

    def _reset_after_fork(self) -> None:
        if self._pid != os.getpid():  # the workers and the locks are the parent's
            self._reset()

    def _compile(self, name: str, text: str) -> Compiled | str:
        return self._within_limits(name, partial(self._try_compile, name, text))

    def _compile_validator(self, text: str) -> Validator | str:
        try:
            schemas = {name: standard_schema(schema, name) for name, schema in json.loads(text).items()}
        except InvalidRequest as error:
            return str(error)
        return self._within_limits("A schema", partial(self._try_validator, json.dumps(schemas)))

    def _within_limits(self, name: str, attempt: Callable[[float], _T | str | None]) -> _T | str:
        return self._compiling.run(attempt, f"{name} is slow to compile") or (
            f"{name} is too costly to compile: it takes more than {limits.SLOW_SECONDS:g} s or "
            f"{MEMORY >> 20} MB, or chains too many rules or references. Simplify it."
        )

    def _try_compile(self, name: str, text: str, seconds: float) -> Compiled | str | None:
        """None if it passes a limit."""
        source = text
        if name == "json_schema":
            try:
                source = json.dumps(prepare_schema(json.loads(text), whole_answer=True))
            except InvalidRequest as error:
                return str(error)
        try:
            worker = self._loaded_vocabulary().fork()
            return Compiled(worker, worker.call("compile", name, source, seconds=seconds)[0])
        except ValueError as error:
            reason = name_keyword(str(error), json.loads(text)) if name == "json_schema" else str(error)
            return str(refusal(name, reason))
        except WorkerLost:
            return None

    def _try_validator(self, schemas: str, seconds: float) -> Validator | str | None:
        try:
            worker = self._loaded_vocabulary().fork()
            worker.call("compile_validators", schemas, seconds=seconds)
        except ValueError as error:
            return str(refusal("A schema", str(error).partition("\n")[0]))
        except WorkerLost:
            return None
        return Validator(worker, self._validating)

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
                        "and that sys.executable is a Python that can import llguidance and jsonschema_rs."
                    ) from None
                self._vocabulary = worker
            return self._vocabulary


def start_worker() -> Worker:
    if sys.platform == "win32":
        from specdec.grammar.windows import WatchedProcess

        return PooledWorker(WatchedProcess)
    return WatchedFork.start() if sys.platform == "darwin" else ForkingProcess.start()


def _check_installed() -> None:
    if not all(map(importlib.util.find_spec, ("llguidance", "jsonschema_rs"))):
        raise InvalidRequest(f"Structured output needs llguidance and jsonschema-rs. {extra_hint('json')}")


def _bounded(name: str, text: str, limit: int = MAX_GRAMMAR_LENGTH) -> str:
    if len(text) > limit:
        raise InvalidRequest(f"{name} has {len(text)} characters. The limit is {limit}.")
    return text


def schema_text(schema: Mapping[str, Any] | str) -> str:
    """A request's json_schema as JSON text, if it is within the limits of length and depth."""
    try:
        text = _bounded("json_schema", schema if isinstance(schema, str) else json.dumps(dict(schema)))
        level = [json.loads(text)]
    except (ValueError, TypeError, RecursionError) as error:
        raise refusal("json_schema", str(error)) from error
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
