"""Runs transformers' forward pass with a stand-in for each part, at the start of the context and at its end.

That shows what no single module does: the mask and the rotary angles that each attention layer is given, and
whether anything between the parts has no fused form.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache

from specdec_export.trace.arithmetic import Text
from specdec_export.trace.probe import Unrecognised, refusal
from specdec_export.trace.tree import ModuleTree

_TOKENS_AT_START = 20
_TOKENS_AT_END = 4  # few, since each has a row of the mask that is as long as the context

_ARITHMETIC = {
    "add",
    "radd",
    "iadd",
    "sub",
    "mul",
    "rmul",
    "imul",
    "div",
    "truediv",
    "itruediv",
    "tanh",
    "gelu",
}
_NO_OPS = {"to", "float", "type_as", "contiguous", "clone", "dropout", "view", "reshape"}
"""With `_ARITHMETIC`, torch's names for the nodes that graph/walk.py lowers."""


@dataclass(frozen=True)
class StandIn:
    """What a part returns in a rehearsal."""

    results: tuple[bool, ...] = ()
    """The tuple that its caller expects, with True for the hidden states. Or empty."""
    width: int | None = None
    """Of its output, if that is not its input's."""
    looks_up: bool = False
    """It takes an id or a position for each token."""


@dataclass(frozen=True)
class RotaryCall:
    """A call of the module that makes the rotary angles."""

    path: str
    module: Any
    arguments: dict[str, Any]
    """By name, after the hidden states."""
    result: Any


@dataclass(frozen=True)
class Call:
    """How the model calls one part."""

    text: Text
    arguments: dict[str, Any]
    """By name, after the hidden states."""
    shape: tuple[int, ...] = ()
    """Of the hidden states."""
    rotary: RotaryCall | None = None

    @property
    def mask(self) -> Any:
        """[1, 1, tokens, all positions up to the last token's], or None."""
        return self.arguments.get("attention_mask")

    @property
    def other_states(self) -> list[str]:
        """The arguments that are hidden states too."""
        return [name for name, value in self.arguments.items() if isinstance(value, _Hidden)]

    def repeat(self, module: Any, x: Any, *, cached: bool = True) -> Any:
        """Call a miniature in the same way. The text's tokens see only each other."""
        arguments = dict(self.arguments)
        if not cached:
            arguments |= {name: None for name, value in arguments.items() if isinstance(value, _Past)}
        if self.mask is not None:
            arguments["attention_mask"] = self.mask[..., self.text.positions]
        return module(x.clone(), **arguments)


def texts(context: int) -> list[Text]:
    """The first positions of a context, and its last."""
    start = torch.arange(min(_TOKENS_AT_START, context))
    return [Text(start), Text(torch.arange(max(0, context - _TOKENS_AT_END), context))]


def is_rotary(module: Any) -> bool:
    return "Rotary" in type(module).__name__


def rehearse(modules: ModuleTree, stand_ins: Mapping[str, StandIn]) -> dict[str, list[Call]]:
    """Each part's call for each of the `texts`, in the order in which the parts run."""
    runs = [_Run(modules, stand_ins, text) for text in texts(modules.checkpoint.context_length)]
    if len({run.perform() for run in runs}) > 1:
        raise Unrecognised("what it computes between its modules changes with the position")
    return {path: [run.calls[path] for run in runs] for path in runs[0].calls}


class _Run:
    """One forward pass."""

    def __init__(self, modules: ModuleTree, stand_ins: Mapping[str, StandIn], text: Text) -> None:
        self._modules, self._stand_ins, self._text = modules, stand_ins, text
        self._ids = torch.full((1, len(text.positions)), min(3, modules.checkpoint.vocab_size - 1))
        self._rotary_calls: list[RotaryCall] = []
        self.calls: dict[str, Call] = {}

    def perform(self) -> int:
        """Returns a hash of all that leads to the logits."""
        model, positions = self._modules.model, self._text.positions
        forwards = {path: partial(self._stand_in, path) for path in self._stand_ins}
        forwards |= {path: partial(self._rotary, path) for path, m in model.named_modules() if is_rotary(m)}
        parameters = inspect.signature(model.forward).parameters
        cache = "cache" if "cache" in parameters else "past_key_values"
        options = {"position_ids": positions[None], "use_cache": True, cache: _Past(int(positions[0]))}
        if "cache_position" in parameters:  # transformers 4's hybrids do not ask the cache for its length
            options["cache_position"] = positions
        for path, forward in forwards.items():
            self._modules[path].forward = forward
        # A model may move its inputs to the device of this weight, and one without values would lose theirs.
        embedding = model.get_input_embeddings()
        weight = embedding.weight
        embedding.weight = torch.nn.Parameter(torch.zeros(()).expand(weight.shape), requires_grad=False)
        try:
            with torch.no_grad():
                logits = model(self._ids, **options).logits
        except Unrecognised:
            raise
        except Exception as error:  # whatever transformers' code raises
            raise Unrecognised(f"its layers do not run as a plain decoder's do ({error!r:.100})") from error
        finally:
            embedding.weight = weight
            for path in forwards:
                vars(self._modules[path]).pop("forward", None)
        return _history(logits, "the logits")

    def _stand_in(self, path: str, /, *inputs: Any, **named: Any) -> Any:
        stand_in = self._stand_ins[path]
        x, arguments = _by_name(self._modules[path], inputs, named)
        if path in self.calls:
            raise refusal(self._modules, path, "runs more than once for each token")
        if not stand_in.looks_up:
            shape = (*x.shape[:-1], stand_in.width or x.shape[-1])
            states = [x, *(value for value in arguments.values() if isinstance(value, _Hidden))]
            histories = [_history(value, path) for value in states]
        elif x.data_ptr() in (self._ids.data_ptr(), self._text.positions.data_ptr()):
            shape, histories = (*x.shape, stand_in.width), []
        else:
            raise refusal(self._modules, path, "looks up something other than a token's id or position")
        given = [tensor for value in arguments.values() for tensor in _tensors(value)]
        rotary = next(
            (c for c in self._rotary_calls if any(_is_in(t, given) for t in _tensors(c.result))), None
        )
        self.calls[path] = Call(self._text, arguments, tuple(x.shape), rotary)
        result = torch.zeros(shape).as_subclass(_Hidden)
        result.history = hash((path, *histories))
        return tuple(result if used else None for used in stand_in.results) or result

    def _rotary(self, path: str, /, *inputs: Any, **named: Any) -> Any:
        module = self._modules[path]
        arguments = _by_name(module, inputs, named)[1]
        result = type(module).forward(module, torch.zeros(1), **arguments)
        self._rotary_calls.append(RotaryCall(path, module, arguments, result))
        return result


class _Past(DynamicCache):  # type: ignore[misc]
    """A cache that claims to hold so many tokens, and stores none."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length

    def get_mask_sizes(self, queries: Any, *_: Any, **__: Any) -> tuple[int, int]:
        """transformers 4 gives the queries' positions, and 5 their number."""
        return self._length + (queries if isinstance(queries, int) else len(queries)), 0

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        return keys, values


class _Hidden(torch.Tensor):  # type: ignore[misc]
    """A value that comes from the parts' outputs, and knows what has been done to them since."""

    history = 0
    """A hash of those steps."""
    obstacle: str | None = None
    """The first of them that has no fused form."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__.strip("_"), kwargs or {}
        result = super().__torch_function__(function, types, args, kwargs)
        if name in ("bool", "item"):
            raise Unrecognised("what it computes between its modules depends on a test of their outputs")
        operands = [*args, *kwargs.values()]
        states = [tensor for tensor in _tensors(operands) if isinstance(tensor, cls)]
        for output in _tensors(args[0] if name == "setitem" else result):
            if isinstance(output, cls):
                earlier = next(filter(None, (state.obstacle for state in states)), None)
                output.obstacle = earlier or _obstacle(name, operands, output)
                constants = _constants(operands) if name in _ARITHMETIC and not output.obstacle else []
                output.history = hash((name, *(state.history for state in states), *constants))
        return result


def _obstacle(name: str, operands: list[Any], output: Any) -> str | None:
    """What keeps one step between the parts from being lowered, if anything."""
    if name in _NO_OPS:
        return None if output.dtype == torch.float32 else f"a conversion to {output.dtype}"
    if name == "getitem":
        source, index = operands
        # Gemma 4 has a vector for each layer, of which each layer picks its own.
        picks_layer = source.ndim == 4 and output.shape == (*source.shape[:2], source.shape[3])
        is_whole = output.shape == source.shape and not any(True for _ in _tensors(index))
        return None if picks_layer or is_whole else "a slice"
    if name not in _ARITHMETIC:
        return f"the function {name!r}"
    for tensor in _tensors(operands):
        size = output.numel() if isinstance(tensor, _Hidden) else 1
        if tensor.is_meta or tensor.numel() != size:
            return "a tensor that belongs to no module with a fused form"
    return None


def _constants(operands: list[Any]) -> list[Any]:
    others = (value for value in operands if not isinstance(value, _Hidden))
    return [value.item() if torch.is_tensor(value) else value for value in others]


def _history(value: Any, reader: str) -> int:
    obstacle = value.obstacle if isinstance(value, _Hidden) else "a value that none of its modules gave"
    if obstacle:
        raise Unrecognised(f"on the way to {reader} it uses {obstacle}, and the fused graph has no such step")
    return int(value.history)


def _by_name(module: Any, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A call's first argument, and the others by their names."""
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    arguments = dict(zip(names, inputs, strict=False)) | named
    return arguments.pop(names[0]), arguments


def _tensors(value: Any) -> Iterator[Any]:
    if torch.is_tensor(value):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _is_in(tensor: Any, others: list[Any]) -> bool:
    """Itself or a view of it: Gemma 4 slices the angles for its last layers."""
    return any(tensor.untyped_storage().data_ptr() == other.untyped_storage().data_ptr() for other in others)
