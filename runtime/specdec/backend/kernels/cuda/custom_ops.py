"""Shows our operators to ONNX Runtime, as custom operators of its CUDA provider.

ONNX Runtime calls the functions here while it opens a session, and for each node of a pass that is no replay.
It tells nobody when it is done with an operator, so what it points to is never freed: a few kilobytes for
each session. The launcher and the nodes are not among that, and go with their `CustomOps`.
"""

import ctypes
import functools
import itertools
import logging
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from specdec.backend.kernels import DOMAIN, library_path, open_library
from specdec.backend.kernels.cuda import ort_api
from specdec.backend.kernels.cuda.call import Call, Card, Launch, Operator, Refusal, Tensor
from specdec.backend.kernels.cuda.ort_api import Api, CustomOp, OrtFailure

logger = logging.getLogger(__name__)

FAILURE = "specdec's CUDA kernel failed in "
"""How the message of an error begins that is no fault of the graph's."""

Kept = TypeVar("Kept")


class Launches(Protocol):
    """What the operators need of a `Launcher`."""

    @property
    def card(self) -> Card: ...

    def launch(self, launch: Launch, stream: int) -> None: ...


class Scratch:
    """The working memory of a session's nodes, which run one after another and so can share it.

    ONNX Runtime frees an output that no node reads only at the end of a pass, so it would hold every layer's.
    """

    def __init__(self, allocate: Callable[[int], int]) -> None:
        """What `allocate` gives must last as long as the session: captured graphs keep its address."""
        self._allocate = allocate
        self._address = 0
        self._size = 0

    def take(self, size: int) -> Tensor:
        if size > self._size:
            self._address = self._allocate(size)
            self._size = size
        return Tensor(self._address, (size,), "uint8")


class CustomOps:
    """The operators of one session, which can run them only while this object lives.

    They are declared for one type of activations, the graph's. ONNX Runtime cannot choose among overloads
    for a node whose output type follows from an optional input, as a quantised embedding's does.
    """

    def __init__(
        self, operators: Sequence[Operator], dtype: str, launcher: Launches, scratch: Scratch
    ) -> None:
        self.operators = operators
        self.dtype = dtype
        self.launcher = launcher
        self.scratch = scratch
        self.nodes: list[_Node] = []

    def register(self, session_options: Any) -> None:
        """Call this and open the session off the main thread: a Ctrl-C inside a callback would be lost."""
        path = library_path()
        library = open_library(path)
        destroy = ctypes.cast(library.specdec_destroy_nothing, ctypes.c_void_p)

        def add_operators(options: int, api_address: int) -> int | None:
            api = _api(api_address)

            def add() -> None:
                described = [_describe(operator, self, api, destroy) for operator in self.operators]
                api.add_operators(options, DOMAIN, described)

            return _status_of(api, "Register", add)

        registrar = ort_api.Registrar(add_operators)
        library.specdec_choose_registrar(registrar)
        try:
            session_options.register_custom_ops_library(str(path))
        finally:
            library.specdec_choose_registrar(None)


@dataclass(frozen=True)
class _Description:
    """An operator of one session."""

    structure: CustomOp
    operator: Operator
    name: "ctypes.Array[ctypes.c_char]"
    input_types: list[int]
    output_types: list[int]
    api: Api
    owner: "weakref.ref[CustomOps]"


@dataclass(frozen=True, eq=False)
class _Node:
    operator: Operator
    attributes: Mapping[str, Any]
    launcher: Launches
    scratch: Scratch

    def run(self, api: Api, context: int) -> None:
        def output(index: int, shape: tuple[int, ...]) -> Tensor:
            name = list(self.operator.outputs)[index]
            tensor = api.output(context, index, (0,) if name == "scratch" else shape)
            if tensor is None:
                raise Refusal(f"the output {name} is left out")
            return self.scratch.take(math.prod(shape)) if name == "scratch" else tensor

        inputs = api.inputs(context, len(self.operator.inputs))
        launches = self.operator.plan(Call(inputs, self.attributes, output, self.launcher.card))
        stream = api.stream(context)
        for launch in launches:
            self.launcher.launch(launch, stream)


def _for_ever(kept: Kept) -> Kept:
    """Keep an object from being freed, even as the interpreter ends. A session may end later still."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
    return kept


_PROVIDER = _for_ever(ctypes.create_string_buffer(b"CUDAExecutionProvider"))
_descriptions: dict[int, _Description] = {}
"""By the address of the structure."""
_nodes: "weakref.WeakValueDictionary[int, _Node]" = weakref.WeakValueDictionary()
"""By the number that ONNX Runtime takes for the address of the node's kernel."""
_node_numbers = itertools.count(1)
_apis: dict[int, Api] = {}


def _api(address: int) -> Api:
    """A process has one ONNX Runtime, so this has one entry."""
    return _apis.get(address) or _apis.setdefault(address, Api(address))


def _describe(operator: Operator, owner: CustomOps, api: Api, destroy: ctypes.c_void_p) -> CustomOp:
    types = {**ort_api.ELEMENT_TYPES, "T": ort_api.ELEMENT_TYPES[owner.dtype], "weights": ort_api.ANY_TYPE}
    structure = _for_ever(CustomOp(version=ort_api.CUSTOM_OP_VERSION, KernelDestroy=destroy, **_callbacks()))
    _descriptions[ctypes.addressof(structure)] = _Description(
        structure,
        operator,
        _for_ever(ctypes.create_string_buffer(operator.name.encode())),
        [types[name] for name in operator.inputs.values()],
        [types[name] for name in operator.outputs.values()],
        api,
        weakref.ref(owner),
    )
    return structure


@functools.cache
def _callbacks() -> dict[str, Any]:
    """The fields that all operators share. Each function is given the address of its operator."""
    found = _descriptions
    by_default = ort_api.GetOfIndex(lambda op, index: 0)  # required, and in the device's memory
    return {
        "GetName": ort_api.GetText(lambda op: ctypes.addressof(found[op].name)),
        "GetExecutionProviderType": ort_api.GetText(lambda op: ctypes.addressof(_PROVIDER)),
        "GetInputType": ort_api.GetOfIndex(lambda op, index: found[op].input_types[index]),
        "GetInputTypeCount": ort_api.GetCount(lambda op: len(found[op].input_types)),
        "GetOutputType": ort_api.GetOfIndex(lambda op, index: found[op].output_types[index]),
        "GetOutputTypeCount": ort_api.GetCount(lambda op: len(found[op].output_types)),
        "GetInputCharacteristic": ort_api.GetOfIndex(
            lambda op, index: index >= found[op].operator.required_inputs
        ),
        "GetOutputCharacteristic": by_default,
        "GetInputMemoryType": by_default,
        "CreateKernelV2": ort_api.CreateKernel(_create),
        "KernelComputeV2": ort_api.Compute(_compute),
    }


def _create(op: int, _: int, info: int, kernel: Any) -> int | None:
    description = _descriptions[op]
    operator, api = description.operator, description.api

    def create() -> None:
        owner = description.owner()
        assert owner, "the operators were dropped before their session was opened"
        attributes = {name: api.attribute(info, name, value) for name, value in operator.attributes.items()}
        node = _Node(operator, attributes, owner.launcher, owner.scratch)
        owner.nodes.append(node)
        kernel[0] = number = next(_node_numbers)
        _nodes[number] = node

    return _status_of(api, operator.name, create)


def _compute(kernel: int, context: int) -> int | None:
    (api,) = _apis.values()
    node = _nodes.get(kernel)
    if node is None:
        return api.status(ort_api.FAIL, f"{FAILURE}a session whose operators are gone")
    return _status_of(api, node.operator.name, lambda: node.run(api, context))


def _status_of(api: Api, name: str, action: Callable[[], None]) -> int | None:
    """Run `action` for ONNX Runtime. An exception that left a callback would be taken for a success."""
    try:
        action()
    except OrtFailure as failure:
        return failure.status
    except Refusal as refusal:
        return api.status(ort_api.INVALID_ARGUMENT, f"{DOMAIN}.{name}: {refusal}")
    except BaseException as error:
        logger.debug("%s%s.", FAILURE, name, exc_info=True)
        return api.status(ort_api.FAIL, f"{FAILURE}{name}: {type(error).__name__}: {error}")
    return None
