"""A user's JSON schema, made ready for llguidance."""

import json
from collections.abc import Mapping
from typing import Any

from specdec.errors import InvalidRequest
from specdec.grammar.json_schema.document import Document, Unsupported, is_constraint
from specdec.grammar.json_schema.rewrite import Rewriter

MAX_INDENT = 64
WHITE_SPACE = rf" |\r?\n[ \t]{{0,{MAX_INDENT}}}"
"""What may stand between two of JSON's tokens. Given no bound, a small model may write it for ever."""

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
    schema: Mapping[str, Any] | bool, *, whole_answer: bool = False, name: str = "json_schema"
) -> dict[str, Any]:
    """The schema in llguidance's keywords, with its white space. In Lark, its JSON can follow `%json`.

    No grammar can hold "uniqueItems". `Grammars.compile` checks it beside the grammar, but only where the
    value is the `whole_answer`, so it is refused otherwise. Raises InvalidRequest, which names the keyword.
    """
    try:
        document = Document(json.loads(json.dumps(dict(schema) if isinstance(schema, Mapping) else schema)))
        prepared = Rewriter(document, whole_answer).run()
    except Unsupported as error:
        raise InvalidRequest(f"{name} cannot be used: {error}. Correct or simplify it.") from None
    except RecursionError:
        raise InvalidRequest(f'{name} is nested too deeply through "$ref". Simplify it.') from None
    style = {} if "whitespace_flexible" in document.options else {"whitespace_pattern": WHITE_SPACE}
    return prepared | {"x-guidance": style | document.options}


def name_keyword(reason: str, schema: Any = None) -> str:
    """llguidance's reason for refusing a prepared `schema`, or one of several, after the keyword at fault."""
    is_empty = "nsatisfiable" in reason or "NoExtensionBias" in reason  # the second: no first token
    if is_empty and schema is not None:
        keywords = [f'"{key}"' for key in (schema if isinstance(schema, dict) else ()) if is_constraint(key)]
        return f"no value meets {' with '.join(keywords) or 'false'}: {reason}"
    cause = next((cause for phrase, cause in _KEYWORDS_AT_FAULT.items() if phrase in reason), None)
    return f"{cause}: {reason}" if cause else reason
