"""A user's JSON schema, made ready for llguidance and for the validator."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from specdec.errors import InvalidRequest
from specdec.grammar.json_schema.document import Document, Unsupported, is_constraint
from specdec.grammar.json_schema.guidance import guidance
from specdec.grammar.json_schema.rewrite import Rewriter
from specdec.grammar.json_schema.standard import Standardizer

_KEYWORDS_AT_FAULT = {
    "not disjoint": '"patternProperties" and "propertyNames" need patterns that no name matches twice',
    "min/maxProperties": '"minProperties" and "maxProperties" need every listed property to be required',
    "oneOf constraints": '"oneOf" has branches that may overlap (try "anyOf")',
    "circular references": 'a recursive "$ref" cannot be combined with other keywords',
    "intersection": '"allOf", or a keyword beside "$ref" or "anyOf", is too hard to merge',
    "too large": '"allOf", "oneOf", "not" or "if" makes too many cases',
    " range": '"minimum" or "maximum" is too far from zero',
    "regex": '"pattern" or "patternProperties" is not supported in this form',
}
"""By a phrase of llguidance's message, which seldom names the keyword."""


def prepare_schema(
    schema: Mapping[str, Any] | bool,
    *,
    whole_answer: bool = False,
    lenient: bool = False,
    name: str = "json_schema",
) -> dict[str, Any]:
    """The schema in llguidance's keywords, with its white space. In Lark, its JSON can follow `%json`.

    No grammar can hold "uniqueItems". `Grammars.compile` checks it beside the grammar, but only where the
    value is the `whole_answer`, so it is refused otherwise. Raises InvalidRequest, which names the keyword.
    `lenient` leaves such keywords to the validator instead.
    """
    with _refusing(name):
        document = _document(schema)
        if lenient:
            document.options["lenient"] = True
        return Rewriter(document, whole_answer).run() | {"x-guidance": guidance(document.options)}


def standard_schema(schema: Mapping[str, Any] | bool, name: str) -> dict[str, Any]:
    """The schema in draft 2020-12, with no reference that leads outside it. Raises InvalidRequest."""
    with _refusing(name):
        return Standardizer(_document(schema)).run()


def _document(schema: Mapping[str, Any] | bool) -> Document:
    return Document(json.loads(json.dumps(dict(schema) if isinstance(schema, Mapping) else schema)))


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except (Unsupported, TypeError, ValueError) as error:  # the last two: it is not JSON
        raise InvalidRequest(f"{name} cannot be used: {error}. Correct or simplify it.") from None
    except RecursionError:
        raise InvalidRequest(f'{name} is nested too deeply through "$ref". Simplify it.') from None


def name_keyword(reason: str, schema: Any = None) -> str:
    """llguidance's reason for refusing a prepared `schema`, or one of several, after the keyword at fault."""
    is_empty = "nsatisfiable" in reason or "NoExtensionBias" in reason  # the second: no first token
    if is_empty and schema is not None:
        keywords = [f'"{key}"' for key in (schema if isinstance(schema, dict) else ()) if is_constraint(key)]
        return f"no value meets {' with '.join(keywords) or 'false'}: {reason}"
    cause = next((cause for phrase, cause in _KEYWORDS_AT_FAULT.items() if phrase in reason), None)
    return f"{cause}: {reason}" if cause else reason
