"""Structured output through llguidance: which tokens may come next, with rollback."""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec.errors import InvalidRequest
from specdec.text.tokenizer import Tokenizer

MAX_GRAMMAR_LENGTH = 100_000
"""Characters in a schema, a regex or a grammar."""
MAX_SCHEMA_DEPTH = 64

_KEPT_MASKS = 64  # more than one round's positions, so that draft and target compute each mask once
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ",", "key_separator": ":"}
"""Given free white space, a small model may write it for ever."""


class Grammar:
    """One request's place in its grammar."""

    def __init__(self, matcher: Any, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._end_tokens = [token for token in end_tokens if 0 <= token < vocab_size]
        self._length = 0  # tokens advanced
        self._consumed = 0  # those before the first end token: the matcher sees no others
        self._masks: dict[int, NDArray[np.bool_]] = {}

    def mask(self) -> NDArray[np.bool_]:
        """[vocab_size], read-only: True for the tokens that may come next."""
        if (mask := self._masks.get(self._length)) is None:
            mask = self._masks[self._length] = self._compute_mask()
            self._masks.pop(self._length - _KEPT_MASKS, None)
        return mask

    def allows(self, token: int) -> bool:
        # Not the matcher's own test, which is laxer than its mask where the grammar forces text.
        return 0 <= token < self._vocab_size and bool(self.mask()[token])

    def forced(self) -> int | None:
        """The next token, if no other is allowed."""
        mask = self.mask()
        return int(mask.argmax()) if np.count_nonzero(mask) == 1 else None

    def advance(self, token: int) -> None:
        if self._consumed == self._length and token not in self._end_tokens:
            self._matcher.consume_token(int(token))
            self._check()
            self._consumed += 1
        self._length += 1

    def rewind(self, length: int) -> None:
        """Go back to where `length` tokens had been advanced."""
        if not 0 <= length <= self._length:
            raise ValueError(f"cannot rewind a grammar from {self._length} tokens to {length}")
        if length < self._consumed:
            self._matcher.rollback(self._consumed - length)
            self._check()
            self._consumed = length
        for position in range(length + 1, self._length + 1):
            self._masks.pop(position, None)
        self._length = length

    def _compute_mask(self) -> NDArray[np.bool_]:
        complete = self._consumed < self._length or self._matcher.is_stopped()
        if complete:
            mask = np.zeros(self._vocab_size, np.bool_)
        else:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        self._check()
        mask[self._end_tokens] = complete or self._matcher.is_accepting()
        if not mask.any():
            raise InvalidRequest("The grammar allows no token of this model here. Loosen it.")
        mask.flags.writeable = False
        return mask

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal("The grammar", self._matcher.get_error())


class Grammars:
    """Compiles grammars for one model, from any thread. Costs nothing until the first one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = list(end_tokens)
        self._lock = threading.Lock()
        self._token_tree: Any = None

    def compile(
        self,
        *,
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        grammar: str | None = None,
    ) -> Grammar:
        """Give one of a JSON schema, a regex in Rust's syntax, or a grammar in Lark or GBNF."""
        try:
            import llguidance
        except ImportError as error:
            raise InvalidRequest(
                "Structured output needs the json extra (llguidance): pip install 'specdec-onnx[json]'."
            ) from error
        if sum(rule is not None for rule in (json_schema, regex, grammar)) != 1:
            raise InvalidRequest("Give exactly one of json_schema, regex and grammar.")
        if not self._end_tokens:
            raise InvalidRequest(
                "Structured output needs a model with an end token, and this one names none."
            )
        name = "json_schema" if json_schema is not None else "regex" if regex is not None else "grammar"
        try:
            if json_schema is not None:
                style: Any = _JSON_STYLE
                source = llguidance.LLMatcher.grammar_from_json_schema(
                    _schema_text(json_schema), defaults=style
                )
            else:
                kind: Any = name
                source = llguidance.grammar_from(kind, _bounded(name, regex or grammar or ""))
        except (ValueError, TypeError, RecursionError) as error:
            raise _refusal(name, str(error)) from error
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._tree(llguidance), source, log_level=0, limits=limits)
        if matcher.is_error():
            raise _refusal(name, matcher.get_error())
        compiled = Grammar(matcher, self._vocab_size, self._end_tokens)
        compiled.mask()  # a grammar that matches nothing fails now, on the caller's thread
        return compiled

    def _tree(self, llguidance: Any) -> Any:
        with self._lock:
            if self._token_tree is None:
                size = max(self._vocab_size, self._tokenizer.vocab_size)
                try:
                    self._token_tree = llguidance.LLTokenizer(
                        self._tokenizer.backend.to_str(), n_vocab=size, eos_token=self._end_tokens
                    )
                except ValueError as error:
                    raise InvalidRequest(
                        f"Structured output does not work with this model's tokenizer: {str(error)[:200]!r}."
                    ) from error
            return self._token_tree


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


def _refusal(name: str, reason: str) -> InvalidRequest:
    reason = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", reason.replace("<non-verbose/>", "")[:300]).strip(" .")
    return InvalidRequest(f"{name} cannot be used: {reason}. Correct or simplify it.")
