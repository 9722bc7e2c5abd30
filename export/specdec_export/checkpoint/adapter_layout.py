"""Finds a model's parameters under the names that an adapter may have for them.

An adapter names the modules of the model that it was trained on. That may be a multimodal model around this
one, or this one under another release: transformers 5 stacks the experts that 4 keeps as separate modules.
"""

import re
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from specdec_export.plan.families import STACKED_BY_INPUT

_RESPELLINGS = (
    (r"^(model\.|language_model\.)+", ""),
    (r"^vision_tower\.vision_model\.", "vision_tower."),
    (r"^embed_out\.", "lm_head."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
    (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
    (r"\.router\.layer\.", ".router."),
    (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
    (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
    (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
)
_PIECES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""A parameter that stacks all experts, and the modules whose outputs make up one expert of it."""
_PIECE = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj)\.weight")

Apply = Callable[[str, Any, int | None], Any]
"""Adapts a tensor, given its parameter's common name and, if it is a slice of that, the expert."""


def common_name(name: str) -> str:
    """The one spelling that all names of a parameter share."""
    for pattern, replacement in _RESPELLINGS:
        name = re.sub(pattern, replacement, name)
    return name


class Layout:
    """What an adapter needs to know of the text model, as the installed transformers builds it."""

    def __init__(self, model: Any) -> None:
        modules = dict(model.named_modules())
        paths = {module: path for path, module in modules.items()}
        own = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        self._inputs_first = model.config.model_type in STACKED_BY_INPUT
        self.names = frozenset(own)
        self.shapes = {common_name(name): shape for name, shape in own.items()}
        """By common name, in the model's order. Experts are there both as stacks and one by one."""
        self.shapes |= dict(self._other_forms())
        self.embedding = common_name(f"{paths[model.get_input_embeddings()]}.weight")
        head = common_name(f"{paths[model.get_output_embeddings()]}.weight")
        self.tied_head = head if model.config.tie_word_embeddings else None
        self.plain_modules = {path for path, module in modules.items() if _is_plain(module)}
        """The modules that PEFT can run a LoRA layer around."""
        self.transposed = {common_name(f"{p}.weight") for p, m in modules.items() if isinstance(m, Conv1D)}
        """GPT-2's weights, which have a row for each input."""
        self.model_type: str = model.config.model_type

    def forms(self, name: str) -> list[str]:
        """The common names under which an adapter could change the parameter `name`, or a part of it."""
        name = common_name(name)
        if stack := _stack_of(name):
            return [name, stack[0]]
        experts = range(self.shapes[name][0]) if self._is_stack(name) else ()
        return [name, *(piece for expert in experts for piece in _pieces_of(name, expert))]

    def adapt(self, name: str, tensor: Any, expert: int | None, changed: Container[str], apply: Apply) -> Any:
        """Call `apply` on `tensor`, in whichever form the common names in `changed` have it."""
        name = common_name(name)
        if name in changed:
            tensor = apply(name, tensor, expert)
        if (stack := _stack_of(name)) and stack[0] in changed:
            # Copies of this piece take the place of the others, whose rows are then cut off.
            stack_name, number = stack
            pieces = _pieces_of(stack_name, number)
            whole = apply(stack_name, torch.cat([tensor] * len(pieces)), number)
            return whole.chunk(len(pieces))[pieces.index(name)].clone()
        if not self._is_stack(name):
            return tensor
        if expert is not None:
            return self._adapt_pieces(_pieces_of(name, expert), tensor, changed, apply)
        if not any(piece in changed for piece in self.forms(name)[1:]):
            return tensor
        result = torch.empty_like(tensor)
        for number, matrix in enumerate(tensor):
            result[number] = self._adapt_pieces(_pieces_of(name, number), matrix, changed, apply)
        return result

    def _adapt_pieces(self, pieces: list[str], matrix: Any, changed: Container[str], apply: Apply) -> Any:
        if not any(piece in changed for piece in pieces):
            return matrix
        rows = (matrix.T if self._inputs_first else matrix).chunk(len(pieces))
        adapted = torch.cat(
            [apply(p, own, None) if p in changed else own for p, own in zip(pieces, rows, strict=True)]
        )
        return adapted.T if self._inputs_first else adapted

    def _is_stack(self, name: str) -> bool:
        return name.rpartition(".")[2] in _PIECES and len(self.shapes.get(name, ())) == 3

    def _other_forms(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The shapes of a stack's pieces, and of the pieces' stack, for which the last expert counts."""
        for name, shape in self.shapes.items():
            if stack := _stack_of(name):
                yield stack[0], (stack[1] + 1, shape[0] * len(_pieces_of(*stack)), shape[1])
            elif self._is_stack(name):
                outputs, inputs = shape[:0:-1] if self._inputs_first else shape[1:]
                for expert in range(shape[0]):
                    pieces = _pieces_of(name, expert)
                    yield from ((piece, (outputs // len(pieces), inputs)) for piece in pieces)


def _is_plain(module: Any) -> bool:
    """Llama 4's router is a Linear too, but returns more than the product."""
    return isinstance(module, torch.nn.Embedding | Conv1D) or type(module).forward is torch.nn.Linear.forward


def _pieces_of(stack: str, expert: int) -> list[str]:
    module, _, kind = stack.rpartition(".")
    return [f"{module}.{expert}.{piece}.weight" for piece in _PIECES[kind]]


def _stack_of(name: str) -> tuple[str, int] | None:
    """The stack and the expert that a module's weight belongs to, if it is one expert's."""
    match = _PIECE.fullmatch(name)
    if match is None:
        return None
    kind = next(kind for kind, pieces in _PIECES.items() if match[3] in pieces)
    return f"{match[1]}.{kind}", int(match[2])
