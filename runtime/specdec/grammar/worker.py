"""The program that runs llguidance and the schema validator, in processes that may be lost.

llguidance's limits do not cover all of its work. It recurses once for each rule of a chain, simplifies a
regex before it counts fuel, and can follow forced text for ever. No thread can be stopped in such a call, but
a process can: here the kernel ends one that passes its processor time, its memory or its stack. A schema can
make a validator work for ever too, so that runs here as well.

The first process reads the vocabulary. All others are forks, which share it, and each ends when its
connection closes. Windows has neither forks nor such timers: see pool.py and windows.py. This file runs as a
script, and imports only the pure Python of json_schema/ from specdec, so that the processes stay small.
"""

import contextlib
import json
import math
import os
import signal
import socket
import sys
import threading
import time
from decimal import Decimal
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from specdec.errors import InvalidRequest
from specdec.grammar.json_schema.mask_filter import MaskFilter, TokenSets

MEMORY = 512 << 20
"""Bytes that a process may take on top of the vocabulary."""

_PR_SET_CHILD_SUBREAPER = 36
_STACK_BYTES = 8 << 20  # as on Linux, so that the same chains of rules fit


class Matcher:
    """A vocabulary, then a grammar and a place in it, or else validators.

    A failure raises ValueError with a library's words, or InvalidRequest with a whole message.
    """

    _filter: MaskFilter | None = None

    def load(self, tokenizer: str, vocab_size: int, end_tokens: list[int]) -> None:
        import llguidance

        self._vocabulary = llguidance.LLTokenizer(tokenizer, n_vocab=vocab_size, eos_token=end_tokens)
        decode = self._vocabulary.decode_bytes
        self._token_sets = TokenSets(vocab_size, lambda token: decode([token]))
        self._end_bits = sum(1 << token for token in set(end_tokens))
        self._validators: dict[str, Any] = {"": _validator({})}  # loads the library once, for all forks

    def compile(self, notation: Any, text: str) -> tuple[bytes, bool]:
        """Returns the first mask, so that a grammar that matches nothing fails here."""
        import llguidance

        self._filter = None
        if notation == "json_schema":
            source = llguidance.LLMatcher.grammar_from_json_schema(text)
            self._filter = MaskFilter(text, self._token_sets)
        else:
            source = llguidance.grammar_from(notation, text)
        # Only a mask refills the lexer's fuel, so a long `move` would run dry. Time is the limit instead.
        limits = llguidance.LLParserLimits(verbose_errors=False, step_lexer_fuel=1 << 60)
        self._start = llguidance.LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
        self.restart([])
        return self.mask(0, [])

    def restart(self, tokens: list[int]) -> None:
        """Forget all that has been read, and read `tokens`."""
        # A matcher caches its last mask, and can return it for other text after a rollback. So the one
        # that computes masks only goes forward, and a shadow that computes none is rolled back and copied.
        self._matcher, self._shadow = self._start.deep_copy(), self._start.deep_copy()
        self._tokens: list[int] = []
        self._snapshot = self._start, 0  # a matcher that computed no mask, and how many tokens it read
        self.move(0, tokens)

    def move(self, keep: int, tokens: list[int]) -> None:
        """Go back to the first `keep` tokens, and on through `tokens`."""
        dropped = len(self._tokens) - keep
        self._tokens[keep:] = tokens
        if dropped:
            if not self._shadow.rollback(dropped):  # lexemes with stop= or max_tokens= cannot
                self._shadow = self._replay(keep)
            self._matcher = self._shadow.deep_copy()
        for token in tokens:
            self._matcher.consume_token(token)
            self._shadow.consume_token(token)
        self._check()
        if self._filter is not None:
            self._filter.move(keep, self._tokens)

    def mask(self, keep: int, tokens: list[int]) -> tuple[bytes, bool]:
        """After a move: a bit for each token that may come next, and whether the text may end."""
        self.move(keep, tokens)
        stopped = self._matcher.is_stopped()
        bits = b"" if stopped else self._matcher.compute_bitmask()
        may_end = stopped or self._matcher.is_accepting()
        self._check()
        if self._filter is None:
            return bits, may_end
        allowed, may_end = self._filter.apply(int.from_bytes(bits, "little") & ~self._end_bits, may_end)
        return allowed.to_bytes(len(bits), "little"), may_end

    def compile_validators(self, schemas: str) -> None:
        """`schemas` is a JSON object of them, by name."""
        self._validators = {name: _validator(schema) for name, schema in json.loads(schemas).items()}

    def validate(self, name: str, text: str) -> str | None:
        """What is wrong with `text` under the schema of that name, if anything is."""
        return _fault(self._validators[name], text)

    def _replay(self, length: int) -> Any:
        """A matcher after `length` tokens. Starts from the last one made, if that is not further on."""
        matcher, read = self._snapshot if self._snapshot[1] <= length else (self._start, 0)
        matcher = matcher.deep_copy()
        for token in self._tokens[read:length]:
            matcher.consume_token(token)
        self._snapshot = matcher, length
        return matcher.deep_copy()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(self._matcher.get_error())


def _validator(schema: dict[str, Any]) -> Any:
    import jsonschema_rs

    patterns = jsonschema_rs.FancyRegexOptions(size_limit=MEMORY, syntax="engine")
    return jsonschema_rs.Draft202012Validator(
        schema, validate_formats=True, offline=True, pattern_options=patterns
    )


def _fault(validator: Any, text: str) -> str | None:
    """A number must be right as it is written, and also as the double that most readers make of it."""
    import jsonschema_rs

    try:
        for read_number in (_double, Decimal):
            value = json.loads(
                text, parse_float=read_number, parse_constant=_no_constant, object_pairs_hook=_object
            )
            if not validator.is_valid(value):  # far quicker than `validate` where references branch
                validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        place = "".join(f"/{step}" for step in error.instance_path) or "/"
        return f"at {_shortened(place)}, {_shortened(error.message)}"
    except json.JSONDecodeError as error:
        return f"it is not whole JSON ({error})"
    except ArithmeticError:
        return "a number has too long an exponent"
    except RecursionError:
        return "it is nested too deeply"
    except ValueError as error:
        return _shortened(str(error))
    return None


def _object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in members:
        if name in found:
            raise ValueError(f"the name {name!r} comes twice in one object")
        found[name] = value
    return found


def _double(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text} is too large for a double")
    return number


def _no_constant(text: str) -> None:
    raise ValueError(f"JSON has no {text}")


def _shortened(text: str) -> str:
    """A validator's message begins with the value, and ends with the rule."""
    return text if len(text) <= 200 else f"{text[:80]} ... {text[-115:]}"


def _serve(connection: Any) -> None:
    """Answer each (method, arguments, seconds allowed) with (result or error, seconds used)."""
    matcher = Matcher()
    while True:
        method, arguments, seconds = connection.recv()
        if method == "fork":
            connection = _fork(connection)
            continue
        start = time.thread_time()  # process_time moves in whole ticks while a timer runs
        _end_after(seconds)
        try:
            result = getattr(matcher, method)(*arguments)
        except InvalidRequest as error:
            result = error
        except ValueError as error:
            result = ValueError(str(error))
        _end_after(0)
        if method == "load" and sys.platform == "linux":
            _limit_memory()
        connection.send((result, time.thread_time() - start))


def _end_after(seconds: float) -> None:
    """Of processor time. 0 stops the timer."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)


def _fork(connection: Connection) -> Connection:
    """Receive a new connection, and leave it to a child. Returns the one that this process serves."""
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
        received = Connection(socket.recv_fds(channel, 1, 1)[1][0])
    with contextlib.suppress(OSError):  # with no room for a process, the caller finds its connection closed
        if os.fork() == 0:
            connection, received = received, connection
            connection.send(os.getpid())
    received.close()
    return connection


def _limit_memory() -> None:
    import resource

    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY
    inherited, hard = resource.getrlimit(resource.RLIMIT_AS)
    if inherited == resource.RLIM_INFINITY or limit < inherited:
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard))


def _serve_on_posix(descriptor: int) -> None:
    import ctypes
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # the timer's signal ends the process, even in native code
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a server that is shutting down still finishes requests
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # children leave no zombies
    if sys.platform == "linux":  # nor do orphans, in a container with no init
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    _serve(Connection(descriptor))


def _serve_on_windows(handle: int) -> None:
    def serve(connection: Any) -> None:
        connection.send((os.getpid(), threading.get_native_id()))
        _serve(connection)

    if sys.platform == "win32":
        import msvcrt
        from multiprocessing.connection import PipeConnection

        msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)  # no crash dialog
        threading.stack_size(_STACK_BYTES)
        thread = threading.Thread(target=serve, args=[PipeConnection(handle)])
        thread.start()
        thread.join()


def main(handle: int) -> None:
    """Serve the connection with this handle or descriptor, and then end the process."""
    serve = _serve_on_windows if sys.platform == "win32" else _serve_on_posix
    try:
        serve(handle)
    finally:
        os._exit(0)  # freeing the vocabulary would copy every page that the forks share


if __name__ == "__main__":
    main(int(sys.argv[1]))
