"""Tells a licence text, which must travel with a model, from a key or data that has a name like one."""

import json
import re
from pathlib import Path

MAX_BYTES = 1 << 20

_KIND = r"(un)?licen[cs]e|notice|copying|use_policy"
_QUALIFIER = r"model|code|weights|agreement|third|party|apache|mit|bsd|l?gpl|lesser|v?\d+"
_SEPARATOR = r"[-_. ()]+"
_NAMED_LIKE_A_LICENSE = re.compile(rf"(^|{_SEPARATOR})({_KIND})s?({_SEPARATOR}|\d|$)", re.I)
_USUAL_NAME = re.compile(
    rf"(({_QUALIFIER}){_SEPARATOR})*({_KIND})({_SEPARATOR}({_QUALIFIER}))*\)?(\.(txt|md|rst))?", re.I
)
_TEXT_SUFFIX = re.compile(rf"(\.(txt|md|markdown|rst|html|{_QUALIFIER}))?", re.I)
_SECRET_NAME = re.compile(
    r"(?<![a-z])(key|token|secret|serial|password|credential|activation)s?(?![a-z])", re.I
)

_LEGAL_WORDS = re.compile(
    r"copyright|warrant|liabilit|permission is|licensed under|redistribut|\bterms\b", re.I
)
_GRANT = re.compile(
    r"permission (is (hereby )?granted|to (use|copy))|hereby grant|granted an? .{0,100}licen[cs]e"
    r"|redistribution and use|permitted to copy|public domain|creative commons|spdx-license-identifier"
    r"|(licen[cs]ed|released|distributed|provided|available) under .{0,100}(licen[cs]e|terms of use|gpl)"
    r"|\b(mit|bsd|apache|public|community|research|software) licen[cs]e\b|acceptable use policy",
    re.I,
)
"""What a licence says, and a letter or a contract that merely has terms does not."""

_LABEL = r"key|serial|token|secret|password|(serial|licen[cs]e|activation|unlock)[-_ ]?(number|no\.?|code|id)"
_KEYS = (
    re.compile(r"-----BEGIN |\b(licen[cs]e|product|api|secret|serial)[-_ ]?key\s*[:=]", re.I),
    re.compile(rf"(?<![a-z])({_LABEL})[\"'*]*(\s*[:=#]|\s+is\b:?)[\s\"'*`]*(?=[\w+/-]*\d)[\w+/-]{{6}}", re.I),
    re.compile(r"(?<![a-z])password[\"'*]*[ \t]*[:=][ \t]*\S|://[^\s/:@]+:[^\s/@]+@", re.I),
)
"""These count anywhere, even in a web address."""
_CODE = re.compile(
    r"(?<![\w+/-])(?=[\w+/-]*\d)([A-Za-z0-9+/]{20,}|[A-Z0-9]{4,}(-[A-Z0-9]{4,}){2,}|[\w-]{32,})"
)
_ADDRESS = re.compile(r"(https?://|\bwww\.|\b[\w-]{1,63}\.(com|org|net|dev|io|co|ai|edu|gov)/)\S+")
_HASH = re.compile(
    r"\b([0-9a-f]{40}|[0-9a-f]{64})\b|\b(commit|revision|hash|checksum|md5|sha-?\d*)\b\W{1,8}[0-9a-f]+"
    r"|\b[0-9a-f]{32}  (?=\S)",  # a line of md5sum
    re.I,
)
_LONG_WORD = re.compile(r"(?<![A-Za-z0-9-])[A-Za-z0-9-]{14,}+(?!@|\.[a-z])")
"""Not the name of a file, nor of a mailbox."""
_UUID_GROUPS = [8, 4, 4, 4, 12]


def is_named_like_a_license(name: str) -> bool:
    return _NAMED_LIKE_A_LICENSE.search(name) is not None


def is_license_text(path: Path) -> bool:
    """A file with a usual name is one unless it holds a key. Any other must also grant a licence."""
    name = path.name
    if not is_named_like_a_license(name) or not _TEXT_SUFFIX.fullmatch(path.suffix):
        return False
    if name.startswith(".") or _SECRET_NAME.search(name) or path.stat().st_size > MAX_BYTES:
        return False
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), errors="replace")  # many licences are in Latin-1
    if "\0" in text or text.lstrip().startswith('{"') or _holds_a_key(text):
        return False
    if _GRANT.search(" ".join(text.split())):
        return True
    if not _USUAL_NAME.fullmatch(name):
        return False
    return bool(_LEGAL_WORDS.search(text)) or not _CODE.search(_ADDRESS.sub("", text))


def _holds_a_key(text: str) -> bool:
    """A value that is labelled as a key, or that looks like one and is neither an address nor a hash."""
    if any(key.search(text) for key in _KEYS):
        return True
    words = _LONG_WORD.findall(_HASH.sub("", _ADDRESS.sub("", text)))
    return any(map(_looks_random, words))


def _looks_random(word: str) -> bool:
    """Letters and digits take turns in a key far more often than in a name, a version or a grant's number."""
    groups = word.split("-")
    turns = sum(len(re.findall(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])", group)) for group in groups)
    is_serial = word.isupper() and sum(len(group) >= 4 for group in groups) >= 3
    is_long = max(map(len, groups)) >= 20 or [len(group) for group in groups] == _UUID_GROUPS
    return turns >= 3 and (is_serial or is_long)
