"""Works a form out from the text in which a chat template prints known calls."""

import re
from itertools import takewhile

from specdec.chat.parsers.form import CallForm
from specdec.chat.parsers.json_calls import JsonCalls, JsonMarkers
from specdec.chat.parsers.marked import MarkedCalls
from specdec.chat.parsers.markup import ID, INDEX, TYPE, Markup, Tags, pieces
from specdec.chat.parsers.reasoning import ReasoningForm

SAMPLE_CALLS = (
    ("probeone", {"akey": "firstvalue", "bkey": 73519, "ckey": [86421]}),
    ("probetwo", {"akey": "secondvalue"}),
)
"""The calls to print. No markup holds these words, and the keys are in the order of the alphabet."""
SAMPLE_IDS = ("probeidAA", "probeidBB")
THOUGHT = "probethought"

_TAG = r"<[^<>\s]{1,64}>|\[/?[A-Z_]{1,64}\]"
_JSON_CALL = re.compile(
    r'(?P<opener>[^{]*?)(?P<list>\s*\[)?\s*\{[^{}]*?"(?P<name>\w+)":\s*"probeone",\s*"(?P<arguments>\w+)":'
)
_JSON_EXAMPLE = re.compile(
    rf'(?P<opener>{_TAG})(?:\\n|\s)*(?P<list>\[)?\{{+\\?"name\\?":[^{{}}]{{1,64}}"arguments'
)
_FIRST_JSON = r'\{\s*"akey"[^{}]*\}'
_SECOND_JSON = r'"secondvalue"\s*\}'
_LIST = r"\[\s*86421\s*\]"
_MAX_REPLY = 4096
_AROUND_THOUGHT = re.compile(rf"({_TAG})\s*{THOUGHT}(\s*)({_TAG})")
_THINKING = re.compile("think|thought|reason", re.IGNORECASE)


def common_start(first: str, second: str) -> str:
    """What two texts begin with, in whole pieces."""
    return "".join(_common(pieces(first), pieces(second)))


def common_end(first: str, second: str) -> str:
    return "".join(_common(pieces(first)[::-1], pieces(second)[::-1])[::-1])


def _common(first: list[str], second: list[str]) -> list[str]:
    return [
        piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    ]


def derive_reasoning(turn: str) -> ReasoningForm | None:
    """`turn` is an assistant's turn whose reasoning is `THOUGHT`."""
    found = _AROUND_THOUGHT.search(turn)
    if not (found and _THINKING.search(found[1]) and _THINKING.search(found[3])):
        return None
    return ReasoningForm.between(found[1], found[3], own_line="\n" in found[2])


def derive_from_example(template: str) -> CallForm | None:
    """For a template that prints no calls, but shows its model one in JSON between markers."""
    if not (found := _JSON_EXAMPLE.search(template)):
        return None
    opener = found["opener"]
    return JsonCalls(template, JsonMarkers(opener, f"{opener[0]}/{opener[1:]}", in_list=bool(found["list"])))


def derive_calls(reply: str) -> CallForm | None:
    """`reply` is `SAMPLE_CALLS` as the model writes them. The result is a guess, to be tried on others."""
    reply, markup = reply.strip()[:_MAX_REPLY], None
    if (found := _JSON_CALL.match(reply)) and found["opener"]:
        closer = re.match(rf"[\s\]]*({_TAG}|```)", reply.rpartition("}")[2])
        keys = found["name"], found["arguments"]
        return JsonCalls(
            "", JsonMarkers(found["opener"], closer[1] if closer else "", bool(found["list"]), *keys)
        )
    if parts := _around(reply, "probeone", _FIRST_JSON, "probetwo", _SECOND_JSON):
        start, after_name, between, _, end = parts
        markup = _markup(start, after_name, between, end)
    elif parts := _around(
        reply, "probeone", "akey", "firstvalue", "bkey", "73519", "ckey", _LIST, "probetwo", "secondvalue"
    ):
        markup = _tagged_markup(parts)
    return MarkedCalls(markup) if markup and markup.opener and markup.after_arguments.strip() else None


def _around(text: str, *patterns: str) -> list[str]:
    """The markup before, between and after `patterns`. Empty unless they all come, in this order."""
    parts = []
    for pattern in patterns:
        if not (found := re.search(pattern, text)):
            return []
        parts.append(text[: found.start()])
        text = text[found.end() :]
    return [re.sub(r"\b\d+\b", INDEX, re.sub("|".join(SAMPLE_IDS), ID, part)) for part in (*parts, text)]


def _markup(start: str, after_name: str, between: str, end: str, tags: Tags | None = None) -> Markup:
    """From the text before the first name, after it, between two calls, and after the last."""
    head = common_end(start, between)
    after_arguments = common_start(between.removesuffix(head), end).rstrip()
    if section := start.removesuffix(head).strip():
        opener = section[: section.rfind(">") + 1] or section
        before_next = between.removeprefix(after_arguments)
        closer = "".join(end.removeprefix(after_arguments).partition(">")[:2])  # an end token may follow
        return Markup(
            opener, start.removeprefix(opener), after_name, after_arguments, before_next, closer, tags
        )
    opener = re.split(r"\n|\{(?:index|id)\}", start)[0]
    return Markup(opener, start.removeprefix(opener), after_name, after_arguments, tags=tags)


def _tagged_markup(parts: list[str]) -> Markup | None:
    start, to_first_key, before_string, to_next_key, before_number, _, before_list, between, _, end = parts
    after_value = common_start(to_next_key, end).rstrip()
    before_key = to_next_key.removeprefix(after_value)
    if not (after_value and before_key.strip() and before_string.strip()):
        return None
    named = zip(pieces(before_number), pieces(before_list), strict=False)
    before_other = "".join(piece if piece == other else TYPE for piece, other in named)
    after_name = to_first_key.removesuffix(before_key.lstrip()).rstrip()
    tags = Tags(before_key, before_string, before_other, after_value)
    return _markup(start, after_name, between.removeprefix(after_value), end.removeprefix(after_value), tags)
