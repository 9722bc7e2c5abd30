"""Chat templates, found and rendered as transformers does it."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from specdec.errors import BundleError, InvalidRequest
from specdec.text.files import read_json, read_text
from specdec.text.messages import Messages, is_list_of_dicts, normalize_messages
from specdec.text.sandbox import Sandbox

MAX_TEMPLATE_LENGTH = 256 << 10


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. For us it only passes them on."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    if len(format) > 256:
        raise SecurityError("its date format is too long")
    return datetime.now().strftime(format)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own `tojson` escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


_SANDBOX = Sandbox(
    filters={"tojson": _to_json},
    functions={"raise_exception": _raise_exception, "strftime_now": _strftime_now},
    extensions=[_GenerationTag, loopcontrols],
    trim_blocks=True,
    lstrip_blocks=True,
)


def find_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """A tokenizer's templates by name. Files of their own win over tokenizer_config.json."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja") if path.is_file()}
    if (folder / "chat_template.jinja").is_file():
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: read_text(path) for name, path in paths.items()}
    stored = config.get("chat_template")
    if stored is None and (folder / "chat_template.json").is_file():  # where multimodal checkpoints keep it
        stored = read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(stored, list):
        stored = {entry["name"]: entry["template"] for entry in stored}
    found = {"default": stored} if isinstance(stored, str) else dict(stored or {})
    if not all(isinstance(source, str) for source in found.values()):
        raise ValueError("chat_template is not text")
    return found


class ChatTemplates:
    """Compiled on first use, so that a model with a broken template still completes raw prompts."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, Any]) -> None:
        self.sources = sources
        self._special_tokens = special_tokens
        self._compiled: dict[str, tuple[jinja2.Template, frozenset[str]]] = {}

    @property
    def takes_tools(self) -> bool:
        source = self.sources.get("tool_use") or self.sources.get("default", "")
        try:
            names = _SANDBOX.parse(source[:MAX_TEMPLATE_LENGTH]).find_all(nodes.Name)
            return any(name.name == "tools" and name.ctx == "load" for name in names)
        except (jinja2.TemplateError, RecursionError, ValueError):
            return False

    def render(self, messages: Messages, tools: Messages | None, arguments: Mapping[str, Any] | None) -> str:
        """The prompt for the assistant's next turn. `arguments["chat_template"]` picks a template by name."""
        if tools is not None and not is_list_of_dicts(tools):
            raise InvalidRequest("tools must be a list of dicts, each the JSON schema of a function.")
        if not isinstance(arguments, Mapping | None) or not all(
            isinstance(key, str) for key in arguments or ()
        ):
            raise InvalidRequest("template_args must be a dict from names to values.")
        extra = dict(arguments or {})
        if taken := extra.keys() & {"messages", "tools"}:
            raise InvalidRequest(f"template_args cannot set {min(taken)!r}. Pass it as its own argument.")
        usual = "tool_use" if tools is not None and "tool_use" in self.sources else "default"
        template, roles = self._template(extra.pop("chat_template", usual))
        messages = normalize_messages(messages, roles)
        variables = {**self._special_tokens, "documents": None, "add_generation_prompt": True, **extra}
        try:
            return _SANDBOX.render(template, variables | {"messages": messages, "tools": tools})
        except SecurityError as error:
            raise InvalidRequest(
                f"The chat template was stopped: {_one_line(error)}. Mend it, or use a raw prompt."
            ) from error
        except Exception as error:  # a template is a program, and can fail in any way on odd messages
            raise InvalidRequest(
                f"The chat template cannot render these messages: {_one_line(error)}. "
                "Check their roles and contents."
            ) from error

    def _template(self, name: Any) -> tuple[jinja2.Template, frozenset[str]]:
        """The compiled template of this name, and the roles that it names."""
        if not self.sources:
            raise InvalidRequest("This model has no chat template. Give the prompt as a string (--raw).")
        if not isinstance(name, str) or name not in self.sources:
            raise InvalidRequest(
                f"This model has no chat template named {name!r:.40}. "
                f"Set chat_template in template_args to one of {sorted(self.sources)}."
            )
        if name not in self._compiled:
            try:
                if len(self.sources[name]) > MAX_TEMPLATE_LENGTH:
                    raise ValueError(f"it is over {MAX_TEMPLATE_LENGTH} characters")
                self._compiled[name] = _SANDBOX.prepare(self.sources[name]), _named_roles(self.sources[name])
            except Exception as error:  # Jinja's parser, or Python's on the code that Jinja writes
                raise BundleError(
                    f"The chat template is broken: {_one_line(error)}. Mend it, or use a raw prompt."
                ) from error
        return self._compiled[name]


def _named_roles(source: str) -> frozenset[str]:
    """The strings that a template compares a role with, such as "ipython" in Llama 3's."""
    roles: set[str] = set()
    for comparison in _SANDBOX.parse(source).find_all(nodes.Compare):
        strings = {node.value for node in comparison.find_all(nodes.Const) if isinstance(node.value, str)}
        attributes = {node.attr for node in comparison.find_all(nodes.Getattr)}
        variables = {node.name for node in comparison.find_all(nodes.Name)}
        if "role" in strings | attributes | variables:
            roles |= strings - {"role"}
    return frozenset(roles)


def _one_line(error: Exception) -> str:
    """A template chooses its own error text, so that text gets no control characters and no second line."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+", " ", str(error)[:300]).strip(" .")
