"""A Jinja environment for templates from strangers.

Jinja's own sandbox keeps a template away from Python's internals, but not from `"a" * 10**12` or four nested
loops. So each rendering here has a budget of time and of characters. Every value that the template makes is
charged to it, and the few operations whose result can dwarf their arguments are priced before they run.
"""

import functools
import re
import string
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from contextvars import ContextVar
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from specdec.chat.exact_json import LongNumber

SECONDS = 2.0
"""Processor time for one rendering; a second more for each million characters of input."""
LARGEST_VALUE = 4 << 20
"""Characters in one value, on top of 8 times the input."""
TOTAL = 128 << 20
"""Characters in all values together, on top of 64 times the input."""

_ITEM = 16  # what a number, or a place in a list, counts for
_INTEGER_BITS = 4096
_CONTAINERS = (list, tuple, dict, set, MappingView)


class Budget:
    """What one rendering may still use."""

    def __init__(self, inputs: object) -> None:
        self._weights: dict[int, int] = {}  # of containers, by id: nothing mutates in the sandbox
        self._weighed: list[object] = []  # keeping them keeps their ids
        size = self.weigh(inputs)
        self._largest = LARGEST_VALUE + 8 * size
        self._left = TOTAL + 64 * size
        self._deadline = time.thread_time() + SECONDS + size / 1e6

    def weigh(self, value: Any) -> int:
        """About how long `value` is in print. `[a, a]` weighs twice `a`, though it is made in no time."""
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, LongNumber):
            return len(value.text)
        if isinstance(value, int):
            return _ITEM + value.bit_length() // 3
        if not isinstance(value, _CONTAINERS):
            return _ITEM
        if id(value) not in self._weights:
            parts: Any = [*value, *value.values()] if isinstance(value, dict) else value
            # Templates slice the chat once for each message, so parts that are known cost no Python call.
            weights: Any = list(map(self._weights.get, map(id, parts)))
            if not all(weights):
                weights = map(self.weigh, parts)
            self._weights[id(value)] = _ITEM * (1 + len(parts)) + sum(weights)
            self._weighed.append(value)
        return self._weights[id(value)]

    def expect(self, size: float) -> None:
        if size > self._largest or self._left < 0:
            raise SecurityError("it makes too much text")
        if time.thread_time() > self._deadline:
            raise SecurityError("it runs for too long")

    def charge(self, value: Any) -> Any:
        if isinstance(value, int) and value.bit_length() > _INTEGER_BITS:
            raise SecurityError("it makes too large a number")
        size = self.weigh(value)
        self._left -= _ITEM * (len(value) + 8) if isinstance(value, _CONTAINERS) else size
        self.expect(size)
        return value


_budget: ContextVar[Budget] = ContextVar("budget")


def _formatted_size(pattern: Any, arguments: Sequence[Any]) -> float:
    """A bound on `pattern % arguments` and on `pattern.format(*arguments)`."""
    pattern = pattern.decode("latin-1") if isinstance(pattern, bytes) else str(pattern)
    widths = [float(digits) for digits in re.findall(r"\d+", pattern)]
    if "*" in pattern:  # `%*d` takes its width from the arguments
        widths += [abs(argument) for argument in arguments if isinstance(argument, int)]
    longest = max(map(_budget.get().weigh, arguments), default=0)
    fields: int = pattern.count("%") + pattern.count("{")
    return fields * (max(widths, default=0) + longest)


def _repeats(name: str, subject: Any, arguments: Sequence[Any]) -> int:
    """How often the filter or method `name` may write one of its arguments into its result."""
    if name in {"center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes", "round"}:
        return 1
    if name == "replace" and isinstance(subject, str) and arguments and isinstance(arguments[0], str):
        return subject.count(arguments[0])
    if name == "indent":
        return len(str(subject).splitlines()) + 1
    if name == "tojson":  # a list n deep has 2n lines, indented up to n times
        return _lines(subject, 1)
    if name in {"join", "replace", "translate", "expandtabs", "wordwrap", "urlize", "sum"}:
        return len(subject) if isinstance(subject, (str, bytes, range, *_CONTAINERS)) else len(str(subject))
    return 0


def _lines(value: Any, depth: int) -> int:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return 2 * depth + sum(_lines(part, depth + 1) for part in parts)


def _price(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Refuse a call that would be too large, before it allocates."""
    budget = _budget.get()
    budget.expect(budget.weigh(subject) + sum(map(budget.weigh, arguments)))
    if name in {"format", "format_map"}:
        budget.expect(_formatted_size(subject, arguments))
    elif repeats := _repeats(name, subject, arguments):
        written = arguments[1:] if name == "replace" else arguments
        sizes = [abs(item) if isinstance(item, int) else budget.weigh(item) for item in written]
        budget.expect(repeats * max(sizes, default=0))


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # such a filter gets Jinja's context before its subject

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        subject, *rest = arguments[first:]
        if name in {"join", "sum"} and isinstance(subject, Iterator):
            subject = list(subject)
        _price(name, subject, [*rest, *keywords.values()])
        result = function(*arguments[:first], subject, *rest, **keywords)
        return _each(result) if isinstance(result, Iterator) else _charge(result)

    return call


def _timed(test: Callable[..., Any]) -> Callable[..., Any]:
    """`select` and `reject` can run a test any number of times without yielding an item."""

    @functools.wraps(test)
    def call(*arguments: Any, **keywords: Any) -> Any:
        _budget.get().expect(0)
        return test(*arguments, **keywords)

    return call


def _charge(value: Any) -> Any:
    return _budget.get().charge(value)


def _each(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.expect(0)
        yield item


class _Meters(NodeTransformer):
    """Charges what Jinja's sandbox has no hook for: loops, literals, `~`, slices, output."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through("_each", node.iter)
            node.body.insert(0, nodes.ExprStmt(self._through("_charge", nodes.Const(0, lineno=node.lineno))))
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [self._through("_charge", part) for part in node.nodes]
        literal = (
            isinstance(node, nodes.List | nodes.Dict | nodes.Tuple) and getattr(node, "ctx", "") != "store"
        )
        sliced = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        if literal or sliced or isinstance(node, nodes.Concat | nodes.Compare):
            return self._through("_charge", node)
        return node

    @staticmethod
    def _through(name: str, node: nodes.Node) -> nodes.Expr:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _OpaqueNamespace(Namespace):
    """A namespace is the one thing that can grow after it was weighed, so it does not print its contents."""

    def __repr__(self) -> str:
        return "<Namespace>"


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(
        self, filters: Mapping[str, Callable[..., Any]], functions: Mapping[str, Any], **options: Any
    ) -> None:
        super().__init__(optimized=False, **options)
        self.filters = {name: _metered(name, call) for name, call in {**self.filters, **filters}.items()}
        self.filters.update(_charge=_charge, _each=_each)
        self.tests = {name: _timed(test) for name, test in self.tests.items()}  # type: ignore[arg-type]
        self.globals.update(functions, namespace=_OpaqueNamespace)
        del self.globals["lipsum"]

    def prepare(self, source: str) -> jinja2.Template:
        return self.from_string(_Meters().visit(self.parse(source)).set_environment(self))

    def render(self, template: jinja2.Template, variables: dict[str, Any]) -> str:
        token = _budget.set(Budget(variables))
        try:
            return str(_charge(template.render(variables)))
        finally:
            _budget.reset(token)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "*":
            for count, repeated in ((left, right), (right, left)):
                if isinstance(count, int) and isinstance(repeated, str | bytes | list | tuple):
                    budget.expect(count * budget.weigh(repeated))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            if right * left.bit_length() > _INTEGER_BITS:
                raise SecurityError("it makes too large a number")
        elif operator == "%" and isinstance(left, str | bytes):
            budget.expect(_formatted_size(left, right if isinstance(right, tuple) else [right]))
        return budget.charge(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:  # type: ignore[override]
        method = getattr(function, "__wrapped__", function)  # Jinja wraps str.format
        name, owner = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        given = [value for key, value in keywords.items() if key not in {"_loop_vars", "_block_vars"}]
        if name == "join" and arguments:  # `separator.join(items)` is the filter with its operands swapped
            arguments = (list(arguments[0]), *arguments[1:])
            _price(name, arguments[0], [owner])
        else:
            _price(name, owner, [*arguments, *given])
        is_format = name in {"format", "format_map"} and isinstance(owner, str)
        if is_format and any("{" in (field[2] or "") for field in string.Formatter().parse(str(owner))):
            raise SecurityError("it computes the width of a format field")
        return _charge(super().call(context, function, *arguments, **keywords))
