"""llguidance's own options, under "x-guidance". They may lay JSON out, and cannot make it something else."""

import re
from typing import Any

from specdec.grammar.json_schema.document import Unsupported

MAX_INDENT = 64
WHITE_SPACE = rf" |\r?\n[ \t]{{0,{MAX_INDENT}}}"
"""What may stand between two of JSON's tokens. Given no bound, a small model may write it for ever."""

_CHARACTER = r"(?:[ \t\r\n]|\\[stnr]|\\x(?:20|0[9aAdD]))"
_SPACE = rf"(?:{_CHARACTER}|\[{_CHARACTER}+\])"
_REPEAT = r"(?:[?*+]|\{[0-9]+(?:,[0-9]*)?\})"
_SPACES = rf"(?:{_SPACE}{_REPEAT}?)*"
_FORMS = {
    "whitespace_pattern": (rf"(?:{_SPACE}|\(\?:|{_REPEAT}|[()|])*+", "white space"),
    "item_separator": (f"{_SPACES},{_SPACES}", "a comma and white space"),
    "key_separator": (f"{_SPACES}:{_SPACES}", "a colon and white space"),
}


def guidance(given: dict[str, Any]) -> dict[str, Any]:
    """The options for llguidance, which itself refuses one that it does not know."""
    # Without this, a model that has begun \u00fc can only finish it as a control character.
    options = {"json_allow_general_unicode_escapes": True} | given
    for name, (form, meaning) in _FORMS.items():
        if (pattern := options.get(name)) is None:
            options.pop(name, None)
        elif isinstance(pattern, str) and re.fullmatch(form, pattern):
            options[name] = pattern.replace(r"\s", r"[ \t\r\n]")  # Rust's \s has more than JSON's
        else:
            raise Unsupported(
                f'"x-guidance" has the {name} {pattern!r:.60}, which must be a pattern of {meaning} alone'
            )
    return options if "whitespace_flexible" in options else {"whitespace_pattern": WHITE_SPACE} | options
