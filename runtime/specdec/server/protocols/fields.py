"""How request bodies are read, and the fields that all protocols share.

Only types are checked here. The engine checks ranges, roles and contents, once for every caller.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar, cast

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError

from specdec.chat.messages import unseen_part
from specdec.declaration import Option, declared_options
from specdec.options import Options, RequestOptions
from specdec.server.errors import invalid, unsupported
from specdec.server.protocols.unknown import CHANGE_THE_ANSWER, meant_field
from specdec.server.request_log import Record
from specdec.server.settings import MAX_TOOLS

Json = dict[str, Any]
_Item = TypeVar("_Item")

Items = Annotated[list[_Item], Field(fail_fast=True)]
Tools = Annotated[list[_Item], Field(fail_fast=True, max_length=MAX_TOOLS)]
ToolName = Annotated[str, Field(min_length=1, max_length=256)]


def string_is_part(kind: str) -> BeforeValidator:
    """For a list of parts, in whose place a string stands for one part of this type."""
    return BeforeValidator(lambda given: [{"type": kind, "text": given}] if isinstance(given, str) else given)


def as_note(text_kind: str, known: Collection[str]) -> BeforeValidator:
    """For the parts of a tool's result. One whose type is not `known` becomes a text that says so."""

    def replaced(part: Any) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        return (
            {"type": text_kind, "text": unseen_part(kind)}
            if isinstance(kind, str) and kind not in known
            else part
        )

    return BeforeValidator(lambda given: list(map(replaced, given)) if isinstance(given, list) else given)


class Fields(BaseModel):
    """An object in a request. Null is absent. unknown.py says what becomes of a field that is not listed."""

    model_config = ConfigDict(strict=True, extra="allow", frozen=True, defer_build=True)

    ignored: ClassVar[tuple[str, ...]] = ()
    """Fields that cannot change the answer, whatever they hold."""
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Features that we lack, with the values that ask for nothing. Many clients send those unasked."""
    refused: ClassVar[frozenset[str]] = frozenset()
    """Features that we lack, at any value."""

    @classmethod
    @functools.cache
    def _names(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _without_harmless(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept, known = {}, cls._names()
        for name, value in given.items():
            if value is None:
                continue
            if name in known:
                kept[name] = value
            elif name not in cls.ignored and value not in cls.neutral.get(name, ()):
                cls._check_unknown(name)
                kept[name] = None  # only its name is needed
        return kept

    @classmethod
    def _check_unknown(cls, name: str) -> None:
        if name in cls.neutral:
            cure = f"Leave it out, or give {cls.neutral[name][0]!r}."
        elif name in cls.refused:
            cure = "Leave it out."
        elif meant := meant_field(name, cls._names()):
            cure = f"Did you mean {meant!r}?"
        else:
            return
        raise PydanticCustomError("unsupported", "unsupported", {"name": name, "cure": cure})

    @classmethod
    def parse(cls, body: Json, record: Record | None = None) -> Self:
        """`record` is told of the fields that are left out."""
        try:
            parsed = cls.model_validate(body)
        except ValidationError as failure:
            error = failure.errors(include_url=False, include_input=False)[0]
        else:
            if record:
                record.ignore(parsed._unknown_names())
            return parsed
        kind, context = error["type"], error.get("ctx", {})
        param = _place([*error["loc"], *[context.get("name", "")] * (kind == "unsupported")], body)
        if kind == "unsupported":
            raise unsupported(param, f"This server cannot honour {param!r}. {context['cure']}")
        if kind == "union_tag_invalid":
            tag, known = context["tag"], context["expected_tags"]
            raise unsupported(param, f"{param} has the type {tag!r:.80}. This server takes only {known}.")
        raise invalid(param, f"{param}: {_WORDING.get(kind, error['msg'])}.")

    def _unknown_names(self, place: str = "") -> Iterator[str]:
        """As in "messages[].colour"."""
        yield from (place + name for name in self.model_extra or ())
        for name, value in vars(self).items():
            if isinstance(value, Fields):
                yield from value._unknown_names(f"{place}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], Fields | None):
                for item in value:
                    if isinstance(item, Fields):
                        yield from item._unknown_names(f"{place}{name}[].")


_WORDING = {
    **dict.fromkeys(("model_type", "dict_type", "model_attributes_type"), "Input should be an object"),
    "union_tag_not_found": "Input should be an object with a type",
}
"""Where pydantic speaks of Python's types."""


def _place(steps: Sequence[int | str], node: Any) -> str:
    """As in "messages[2].role". Pydantic also lists the member of a union that it tried."""
    place = ""
    for count, step in enumerate(steps, 1):
        if isinstance(step, int):
            place, node = f"{place}[{step}]", node[step] if isinstance(node, list) else None
        elif isinstance(node, dict) and count < len(steps) and step == node.get("type", "message"):
            if step in node and steps[count] not in node:  # a field named like its object's type
                place, node = f"{place}.{step}", node[step]
        else:
            place, node = f"{place}.{step:.80}", node.get(step) if isinstance(node, dict) else None
    return place.lstrip(".")


_SHARED_OPTIONS = {
    option.server_field: option for option in declared_options(Options).values() if option.server_field
}
"""The options of a request that every protocol takes, by the name of their field."""


def _json_type(option: Option) -> Any:
    return Json if option.kinds == (Mapping,) else option.kinds[0]


if TYPE_CHECKING:  # type checkers cannot follow a base class that is made at run time
    _SharedFields = Fields
else:
    _SharedFields = create_model(
        "SharedFields",
        __base__=Fields,
        **{field: (_json_type(option) | None, None) for field, option in _SHARED_OPTIONS.items()},
    )


class Body(_SharedFields):
    """What every generating route takes. Where its protocol lacks one of these, that is an extension."""

    refused: ClassVar[frozenset[str]] = CHANGE_THE_ANSWER
    model: str | None = None
    stream: bool = False

    def shared_options(self) -> RequestOptions:
        """The options that come from the fields which all protocols share."""
        given = {option.name: getattr(self, field) for field, option in _SHARED_OPTIONS.items()}
        options = cast(RequestOptions, given)
        if options["top_k"] == -1:  # vLLM's way to turn it off
            options["top_k"] = 0
        return options

    def options(self) -> RequestOptions:
        """All options of the request. A protocol extends this with those of its own fields."""
        return self.shared_options()
