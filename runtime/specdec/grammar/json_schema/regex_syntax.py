"""A schema's patterns are ECMA-262's. This says them in Rust's syntax, for the grammar and the validator.

What only Rust can mean, such as `(?i)` or `[[:alpha:]]`, stays as it is, since pydantic writes that.
"""

import re
from typing import NamedTuple

_SETS = {
    "d": "0-9",
    "w": "0-9A-Za-z_",
    "s": r"\x09-\x0d\x20\xa0\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}\x{feff}",
}
_NOT_A_LINE_END = r"[^\n\r\x{2028}\x{2029}]"
_ANYTHING = r"\x00-\x{10ffff}"
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0, "a": 7}

_ESCAPE = (
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"  # a surrogate pair
    r"|\\[pPux]\{[^{}]*\}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\c[a-zA-Z]|\\[pP][A-Z]|\\."
)
_MEMBER = re.compile(rf"\[:\^?[a-z]+:\]|{_ESCAPE}|.", re.DOTALL)
# A ] at the start is a member if another closes the class, as in Rust. Otherwise the class is empty.
_CLASS = r"\[(?P<negated>\^?+)(?P<members>(?:\](?=[^\[\]]*+\]))?+(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*+)\]?"
_PIECE = re.compile(rf"{_CLASS}|{_ESCAPE}|\.", re.DOTALL)
_RUSTS_OWN = re.compile(r"&&\[|\(\?[a-wyzA-Z]*x")  # an intersection of classes, or the verbose flag
_DOT_TAKES_ALL = re.compile(r"\(\?[a-rt-zA-Z]*s")


class _Member(NamedTuple):
    text: str
    codes: range | None = None
    """None for a set with a name."""


def in_rust_syntax(pattern: str) -> str:
    return _translated(pattern, for_grammar=False)


def for_grammar(pattern: str) -> str:
    """The same, less NUL in some classes.

    llguidance lets a quote and a backslash into any class that has all the control characters.
    """
    return _translated(pattern, for_grammar=True)


def _translated(pattern: str, for_grammar: bool) -> str:
    if _RUSTS_OWN.search(pattern):
        return pattern
    dot = "." if _DOT_TAKES_ALL.search(pattern) else _NOT_A_LINE_END

    def piece(match: re.Match[str]) -> str:
        text = match[0]
        if match["members"] is not None:
            if match.end("members") == match.end():
                return text  # it is never closed, and is refused for that
            return _class(_members(match["members"]), bool(match["negated"]), for_grammar)
        if text == ".":
            return dot
        if text[1] in "dDwWsSpP":
            return _class([_member(text)], False, for_grammar)
        return text if text == r"\b" else _member(text).text

    return _PIECE.sub(piece, pattern)


def _class(members: list[_Member], negated: bool, for_grammar: bool) -> str:
    if not members:
        return f"[{_ANYTHING}]" if negated else f"[^{_ANYTHING}]"
    text = f"[{'^' * negated}{''.join(member.text for member in members)}]"

    def answers(character: str) -> set[bool]:
        """Whether the class has an ASCII character: both answers if that is not known here."""
        found = [_has(member, character) for member in members]
        return {not negated} if True in found else {True, False} if None in found else {negated}

    is_at_risk = True in answers("\0") and False in answers('"') | answers("\\")
    return rf"[{text}--\x00]" if for_grammar and is_at_risk and True in answers("\x1f") else text


def _has(member: _Member, character: str) -> bool | None:
    """For NUL, \\x1f, a quote or a backslash, none of which is a digit, a letter or a space."""
    if member.codes is not None:
        return ord(character) in member.codes
    return None if member.text.startswith(("\\", "[:")) else member.text.startswith("[^")


def _members(source: str) -> list[_Member]:
    """A hyphen makes a range only between two characters, so `[\\w-.]` has a hyphen."""
    texts, members = _MEMBER.findall(source)[::-1], []
    while texts:
        first = _member(texts.pop())
        if len(texts) > 1 and texts[-1] == "-" and first.codes and (last := _member(texts[-2])).codes:
            del texts[-2:]
            first = _Member(f"{first.text}-{last.text}", range(first.codes.start, last.codes.stop))
        members.append(first)
    return members


def _member(text: str) -> _Member:
    if len(text) == 2 and text[1].lower() in _SETS:
        return _Member(f"[{'^' * text[1].isupper()}{_SETS[text[1].lower()]}]")
    if (code := _code(text)) is None:
        return _Member(text)
    is_plain = code < 128 and chr(code).isalnum()
    return _Member(chr(code) if is_plain else rf"\x{{{code:x}}}", range(code, code + 1))


def _code(text: str) -> int | None:
    """Of the one character that `text` stands for in a class."""
    if len(text) == 1 or (len(text) == 2 and not text[1].isalnum()):
        return ord(text[-1])
    if len(text) == 2:
        return 8 if text == r"\b" else _CONTROLS.get(text[1])
    if text[1] == "c":
        return ord(text[2]) % 32
    if re.fullmatch(r"\\u.{4}\\u.{4}", text):
        return 0x10000 + ((int(text[2:6], 16) - 0xD800) << 10) + int(text[8:], 16) - 0xDC00
    digits = re.fullmatch(r"\\[ux]\{?([0-9a-fA-F]{1,6})\}?", text)
    return int(digits[1], 16) if digits else None
