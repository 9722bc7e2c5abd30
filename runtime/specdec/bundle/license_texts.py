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
_PRIVATE_KEY = re.compile(r"-----BEGIN |\b(licen[cs]e|product|api|secret|serial)[-_ ]?key\s*[:=]", re.I)
_CODE = re.compile(
    r"(?<![\w+/-])(?=[\w+/-]*\d)([A-Za-z0-9+/]{20,}|[A-Z0-9]{4,}(-[A-Z0-9]{4,}){2,}|[\w-]{32,})"
)
_WEB_ADDRESS = re.compile(r"https?://\S+")


def is_named_like_a_license(name: str) -> bool:
    return _NAMED_LIKE_A_LICENSE.search(name) is not None


def is_license_text(path: Path) -> bool:
    """A file with a usual name is one unless it holds a key. Any other must also read like one."""
    name = path.name
    if not is_named_like_a_license(name) or not _TEXT_SUFFIX.fullmatch(path.suffix):
        return False
    if name.startswith(".") or _SECRET_NAME.search(name) or path.stat().st_size > MAX_BYTES:
        return False
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), errors="replace")  # many licences are in Latin-1
    if "\0" in text or _PRIVATE_KEY.search(text) or text.lstrip().startswith('{"'):
        return False
    if _LEGAL_WORDS.search(text):
        return True
    return _USUAL_NAME.fullmatch(name) is not None and not _CODE.search(_WEB_ADDRESS.sub("", text))
