"""Regular expressions for strings: formats, look-ahead, and every string but a few."""

import re
from collections import defaultdict
from collections.abc import Iterable

BUILT_IN_FORMATS = frozenset(("duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"))
ANY = r"[\s\S]"
_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4_PREFIX = rf"^(?:{_OCTET}\.){{3}}{_OCTET}(?:/(?:3[0-2]|[12]?[0-9]))?$"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME_OF_DAY = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_MINUTE})"
FURTHER_FORMATS = {
    **{
        f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        for n in range(1, 9)
    },
    "base64": "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    "ipv4network": _IPV4_PREFIX,
    "ipv4interface": _IPV4_PREFIX,
}
"""Those that pydantic writes beside the specification's. The validator takes these patterns too."""
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
FORMATS = FURTHER_FORMATS | {
    "uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "date": f"^{_DATE}$",
    "time": f"^{_TIME_OF_DAY}$",
    "date-time": f"^{_DATE}[tT]{_TIME_OF_DAY}$",
    "json-pointer": f"^{_POINTER}$",
    "relative-json-pointer": f"^(?:0|[1-9][0-9]*)(?:#|{_POINTER})$",
}
"""For formats that llguidance lacks, and for property names, where it takes only a pattern.

Its own dates have a 29 February in every year, and its times a 60th second in every minute.
"""
# Two hyphens in the third and fourth place mark an encoded label, which would have to decode.
_LABEL = "(?:[^.]{1,3}|[^.]{2}(?:[^.-][^.]|-[^.-])[^.]*)"
_LABELS = rf"{_LABEL}(?:\.{_LABEL})*"
BESIDE_BUILT_IN = {"hostname": f"^{_LABELS}$", "email": f"^[^@]{{1,64}}@{_LABELS}$"}
"""What a built-in format must meet as well."""

_NEGATIVE_LOOK_AHEADS = {
    r"(?!\.)": "^$|^[^.]",  # this and the next are in zod's email addresses
    r"(?!.*\.\.)": r"^\.?(?:[^.]+\.)*[^.]*$",
    r"(?!^[-+.]*$)": "[^-+.]",  # in pydantic's decimals
}
_SECONDS = r"\d+(?:[.,]\d+)?S"
_TIME = rf"T(?:\d+H(?:\d+M)?(?:{_SECONDS})?|\d+M(?:{_SECONDS})?|{_SECONDS})"
_EQUIVALENTS = {  # zod's durations
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (
        rf"^P(?:\d+W|(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)(?:{_TIME})?|{_TIME})$"
    )
}
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|.", re.DOTALL)


def without_look_ahead(pattern: str) -> list[str]:
    """Patterns that together say the same. Only look-ahead straight after a leading ^ can be taken out."""
    if pattern in _EQUIVALENTS:
        return [_EQUIVALENTS[pattern]]
    if not pattern.startswith(("^(?=", "^(?!")):
        return [pattern]
    depth, start, parts = 0, 1, []
    for piece in _PIECE.finditer(pattern):
        depth += (piece[0] == "(") - (piece[0] == ")")
        if depth == 0 and piece[0] == "|":
            return [pattern]
        if depth == 0 and piece[0] == ")" and pattern.startswith(("(?=", "(?!"), start):
            group = pattern[start : piece.end()]
            if pattern.startswith(("?", "*", "+", "{"), piece.end()):
                return [pattern]
            if group.startswith("(?="):
                parts.append(f"^{group[3:-1]}" if "|" not in group else f"^(?:{group[3:-1]})")
            else:
                parts.append(_NEGATIVE_LOOK_AHEADS.get(group, f"^{group}"))
            start = piece.end()
    return [*parts, f"^{pattern[start:]}"]


def looks_around(pattern: str) -> bool:
    """Whether it seems to have a look-around, a word boundary or a back-reference. No grammar has those."""
    return any(
        re.fullmatch(r"\\[bBk1-9]", piece[0])
        or pattern.startswith(("(?=", "(?!", "(?<=", "(?<!"), piece.start())
        for piece in _PIECE.finditer(pattern)
    )


def all_but(strings: Iterable[str]) -> str:
    """A pattern for every other string: one that leaves their tree of prefixes, or stops short in it."""
    excluded, following = set(strings), defaultdict[str, set[str]](set)
    for string in excluded:
        for length in range(len(string) + 1):
            following[string[:length]].update(string[length : length + 1])
    branches = []
    for prefix, characters in sorted(following.items()):
        other = f"[^{_escaped(sorted(characters))}]" if characters else ANY
        branches.append(f"{_escaped(prefix)}(?:{other}{ANY}*){'' if prefix in excluded else '?'}")
    return f"^(?:{'|'.join(branches)})$"


def _escaped(characters: Iterable[str]) -> str:
    return "".join(c if c.isalnum() else rf"\x{{{ord(c):x}}}" for c in characters)
