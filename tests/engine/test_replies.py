"""A reply's grammar and its parser together, on a small vocabulary and with no model."""

import json
import random
import shutil
from functools import cache
from typing import Literal

import numpy as np
import pydantic
import pytest
import tokenizers

import tiny
import vocabularies
from specdec import Engine, InvalidRequest
from specdec.chat.templates import ChatTemplates
from specdec.engine.replies import ReplyPlanner
from specdec.grammar.compiler import Grammars
from specdec.grammar.constraints import Vocabulary
from specdec.options import Options
from specdec.tokenizer import TextStream, Tokenizer
from specdec.tokenizer.spelling import Speller
from vocabularies import EOS

pytest.importorskip("llguidance")

HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"]
SPECIAL = [*HARMONY, "[TOOL_CALLS]", "[ARGS]", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_call_start|>"]
SPECIAL += ["<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>", "｜DSML｜", "<|open|>", "<|close|>", "<|sep|>"]
VALUE_CLOSERS = {
    "xml": "</parameter>",
    "glm": "</arg_value>",
    "minimax": "</parameter>",
    "deepseek 4": "</｜DSML｜",
    "kimi 3": "<|close|>",
}
SIGNS = {
    "hermes": "<tool_call></tool_call>",
    "list": "[TOOL_CALLS]",
    "llama": '"parameters": ',
    "xml": "<parameter=",
    "glm": "<arg_key>",
    "lfm": "<|tool_call_start|>",
    "olmo": "<function_calls>",
    "python": "[func_name1(",
    "mistral": "[ARGS]",
    "gemma": "<|tool_call>",
    "harmony": "<|channel|>",
    "deepseek 3": "<｜tool▁calls▁begin｜> ```json",
    "deepseek 3.1": "<｜tool▁calls▁begin｜>",
    "deepseek 4": "｜DSML｜",
    "kimi 2": "<|tool_calls_section_begin|>",
    "kimi 3": "<|end_of_msg|>",
    "minimax": "<minimax:tool_call>",
    "own markers": '<CALLS>[{"name": "f", "arguments": {}}]</CALLS>',
}
SOURCES = {name: f"{{# {sign} </think> #}}a" for name, sign in SIGNS.items()}
SOURCES |= {"plain": "a", "opened": "{# <tool_call></tool_call> #}<think>\n"}
SHOWN = "{{ tools | tojson if tools }}{{ messages[0].content }}"
SOURCES = {name: SHOWN + source for name, source in SOURCES.items()}
CHAT = [{"role": "user", "content": "Hi"}]


class Place(pydantic.BaseModel, extra="forbid", strict=True):
    side: Literal["north", "south"]


class Tide(pydantic.BaseModel, extra="forbid", strict=True):
    days: int = pydantic.Field(ge=0, le=99)
    deep: bool = False
    place: Place | None = None
    port: str
    unit: Literal["m", "ft"] = "m"


def tools(strict):
    return [{"name": "tide", "parameters": Tide.model_json_schema(), "strict": strict}, {"name": "now"}]


GOOD = {"days": 3, "deep": True, "port": "Cork <b>", "unit": "ft"}
CALLS = [("tide", GOOD), ("now", {})]
BAD = [GOOD | {"days": 100}, GOOD | {"unit": "km"}, {"days": 3}, GOOD | {"z": 1}]


@cache
def tokenizer():
    backend = tokenizers.Tokenizer.from_str(vocabularies.tokenizer().backend.to_str())
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(["<tool_call>", "</tool_call>", "k>{"])  # the last runs past the end of </think>
    return Tokenizer(backend, ChatTemplates(SOURCES, {}), "</s>")


@pytest.fixture(scope="module")
def plan():
    size = tokenizer().vocab_size
    grammars = Grammars(tokenizer(), size, [EOS])
    planner = ReplyPlanner(grammars, Vocabulary(Speller(tokenizer()), size, [EOS]))
    yield lambda name, **options: planner.plan(prompt(name), Options(**options))
    grammars.close()


def prompt(name):
    return tokenizer().chat_prompt(CHAT, None, {"chat_template": name})


def parsed(parser, ids):
    stream = TextStream(tokenizer(), [], (), parser)
    for token in ids:
        stream.push(token)
    stream.flush()
    parser.reply.take()
    content, reasoning, calls = parser.reply.whole()
    return reasoning, content, [(call.name, json.loads(call.arguments)) for call in calls]


def follow(planned, text):
    """What the parser reads in `text`, or None if the grammar does not let a model write it and stop."""
    (rule, parser), ids, chance = planned, [], random.Random(0)
    left = b"".join(map(tokenizer().token_bytes, tokenizer().encode(text, add_special_tokens=False)))
    texts = [tokenizer().token_bytes(token) for token in range(tokenizer().vocab_size)]
    while left:
        mask = rule.mask()
        if not (fitting := [t for t in np.flatnonzero(mask).tolist() if left.startswith(texts[t])]):
            return None
        rule.advance(chance.choice(np.flatnonzero(mask).tolist()))  # a draft token that is then rejected
        rule.rewind(len(ids))
        assert (rule.mask() == mask).all()
        ids.append(max(fitting, key=lambda token: len(texts[token])))
        rule.advance(ids[-1])
        left = left[len(texts[ids[-1]]) :]
    return parsed(parser, ids) if rule.allows(EOS) else None


def written(name, calls):
    """The calls in this form, and the reasoning that may stand before them."""
    template = prompt(name).template
    text = template.calls.write(calls)
    if name == "llama":
        text = text.replace("\n", "; ")
    return text.replace("'", '"'), f"{template.reasoning.opener}Hm.{template.reasoning.closer}"


@pytest.mark.parametrize("name", SIGNS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_are_held_to_their_schema(plan, name, choice):
    options, calls = (
        {"tools": tools(choice == "auto"), "tool_choice": choice},
        CALLS[: 1 + (name != "harmony")],
    )
    text, thought = written(name, calls)
    assert follow(plan(name, **options), thought + text) == ("Hm.", "", calls)
    for arguments in BAD:
        assert follow(plan(name, **options), written(name, [("tide", arguments)])[0]) is None
    assert follow(plan(name, **options), "No.") == (("", "No.", []) if choice == "auto" else None)


@pytest.mark.parametrize("name", sorted(SIGNS.keys() - {"harmony", "llama", "python"}))
def test_text_may_follow_a_strict_call_and_a_later_call_is_held_too(plan, name):
    good, bad = (written(name, [("tide", arguments)])[0] for arguments in (GOOD, BAD[0]))
    assert follow(plan(name, tools=tools(True)), f"{good} And <b>") == ("", " And <b>", CALLS[:1])
    assert follow(plan(name, tools=tools(True)), f"{good} And\n{good}") == ("", " And", CALLS[:1] * 2)
    for between in (" And\n", ""):
        assert follow(plan(name, tools=tools(True)), good + between + bad) is None
    assert follow(plan(name, tools=tools(True), tool_choice="required"), f"{good} And") is None


@pytest.mark.parametrize("name", ["xml", "glm"])
def test_a_tool_that_is_not_strict_keeps_its_values_beside_a_strict_one(plan, name):
    offered = [*tools(False)[:1], {"name": "now", "strict": True}]
    assert follow(plan(name, tools=offered), written(name, CALLS)[0]) == ("", "", CALLS)


def strict_tool(**properties):
    parameters = {"properties": properties, "required": [*properties], "additionalProperties": False}
    return [{"name": "tide", "parameters": parameters, "strict": True}]


@pytest.mark.parametrize("name", ["xml", "glm", "gemma"])
def test_a_listed_string_is_written_as_the_form_writes_strings(plan, name):
    """A model that is made to choose between a quote and null may well choose null."""
    null = {"type": "null"}
    for schema, good, bad in (
        ({"const": "m", "type": "string"}, ["m"], ["ft", None]),
        ({"anyOf": [{"enum": ["m", "1"], "type": "string"}, null]}, ["m", "1", None], ["ft"]),
        ({"type": ["string", "null"], "enum": ["m", None]}, ["m", None], ["ft"]),
        ({"type": "string", "enum": ["m", None, 2]}, ["m"], [None, 2]),
    ):
        for value in good + bad:
            calls = [("tide", {"unit": value})]
            read = follow(plan(name, tools=strict_tool(unit=schema)), written(name, calls)[0])
            assert read == (("", "", calls) if value in good else None), (schema, value)


@pytest.mark.parametrize("key", ["page[size]", "first name", "dc:title", "a>b"])
@pytest.mark.parametrize("name", ["gemma", "lfm", "xml", "glm"])
def test_any_name_that_a_grammar_writes_is_read_back(plan, name, key):
    offered = strict_tool(**{key: {"type": "integer"}})
    if (name, key) == ("xml", "a>b"):
        with pytest.raises(InvalidRequest, match=r"'a>b' cannot stand\. Rename it"):
            plan(name, tools=offered)
        return
    is_quoted = name in ("gemma", "lfm") and key != "a>b"
    text = written(name, [("tide", {json.dumps(key) if is_quoted else key: 1})])[0]
    assert follow(plan(name, tools=offered), text) == ("", "", [("tide", {key: 1})])


@pytest.mark.parametrize("name", SIGNS)
def test_a_strict_tool_takes_the_keywords_that_json_schema_takes(plan, name):
    days = {"type": "integer", "if": {"minimum": 5}, "then": {"maximum": 6}, "else": {"const": 1}}
    offered = strict_tool(days=days, more={"type": "array", "contains": {"type": "integer"}})
    good = {"days": 6, "more": [1]}
    for arguments in (good, good | {"days": 2}, good | {"more": []}):
        calls = [("tide", arguments)]
        read = follow(plan(name, tools=offered), written(name, calls)[0])
        assert read == (("", "", calls) if arguments is good else None)


@pytest.mark.parametrize("name", SIGNS)
def test_a_strict_tool_lists_long_integers_exactly(plan, name):
    long = 1234567890123456789
    ids = {"type": "array", "items": {"anyOf": [{"$ref": "#/properties/id"}, {"type": "null"}]}}
    offered = strict_tool(id={"type": "integer", "enum": [long, 2**64 - 1]}, more=ids)
    good = {"id": 2**64 - 1, "more": [long]}
    for arguments in (good, good | {"id": 2**64}, good | {"more": [long + 1]}):
        calls = [("tide", arguments)]
        read = follow(plan(name, tools=offered), written(name, calls)[0])
        assert read == (("", "", calls) if arguments is good else None)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"patternProperties": {"a": {"type": "string"}, "ab": {"type": "integer"}}}, "patternProperties"),
    ],
)
def test_the_refusal_of_a_strict_tool_names_the_keyword(plan, schema, keyword):
    with pytest.raises(InvalidRequest, match=f'schemas in tools: .*"{keyword}"'):
        plan("hermes", tools=strict_tool(days=schema))


def test_arguments_that_each_refer_to_a_large_schema_are_refused_early(plan):
    references = {f"k{i}": {"$ref": "#/properties/days"} for i in range(3000)}
    with pytest.raises(InvalidRequest, match="too large"):
        plan("glm", tools=strict_tool(days={"type": "integer"}, **references))


def wander(rule, ids, name, chance):
    """A random token that the grammar allows. In a string, which chance would seldom end, mostly its end."""
    allowed, spell = np.flatnonzero(rule.mask()).tolist(), tokenizer().token_bytes
    if len(allowed) > 100 and chance.random() > 0.05:
        text, closer = b"".join(map(spell, ids)), VALUE_CLOSERS.get(name, "").encode()
        ends = [b'"', b"'", b'<|"|>']
        if closer:
            done = max(size for size in range(len(closer)) if text.endswith(closer[:size]))
            ends = [closer[done : done + 1], closer[done:]]
        allowed = [token for token in allowed if spell(token) in ends] or allowed
    return chance.choice(allowed)


@pytest.mark.parametrize("name", SIGNS)
def test_whatever_the_grammar_allows_is_read_as_a_valid_call(plan, name):
    chance = random.Random(name)
    for _ in range(3):
        (rule, parser), ids = plan(name, tools=tools(False), tool_choice="tide", reasoning_budget=2), []
        while not rule.allows(EOS):
            ids.append(wander(rule, ids, name, chance))
            rule.advance(ids[-1])
            assert len(ids) < 2000
        _, content, [(called, arguments)] = parsed(parser, ids)
        assert (content, called) == ("", "tide")
        Tide.model_validate(arguments)


def test_a_strict_grammar_starts_at_the_marker_and_not_in_the_reasoning(plan):
    bad, good = written("hermes", [("tide", {})])[0], written("hermes", CALLS)[0]
    reply = f"{bad}</think>\n\nI will look.\n{good}\n"
    assert follow(plan("opened", tools=tools(True)), reply) == (bad, "I will look.", CALLS)


@pytest.mark.parametrize("marker", ["<tool_call>", ""])
def test_a_strict_call_may_stray_from_the_templates_marker(plan, marker):
    for arguments, expected in ((GOOD, ("", "", CALLS[:1])), (BAD[0], None)):
        text = marker + json.dumps([{"name": "tide", "arguments": arguments}])
        assert follow(plan("list", tools=tools(True)), text) == expected


@pytest.mark.parametrize("name", SIGNS)
def test_a_demanded_tool_is_held_to_all_that_a_grammar_can_hold(plan, name):
    properties = {"days": {"maximum": 9}, "tags": {"uniqueItems": True, "items": {"pattern": r"(a)\1"}}}
    options = {"tools": [{"name": "tide", "parameters": {"properties": properties}}], "tool_choice": "tide"}
    for days in (9, 10):
        calls = [("tide", {"days": days, "tags": [1]})]
        assert follow(plan(name, **options), written(name, calls)[0]) == (
            ("", "", calls) if days == 9 else None
        )


def test_a_call_that_sets_no_grammar_off_is_no_strict_call(plan):
    text = '{"arguments": {}, "name": "tide"}'
    assert follow(plan("llama", tools=tools(True)), text) == ("", text, [])


@pytest.mark.parametrize(
    "options", [{"tool_choice": "required", "parallel_tool_calls": False}, {"tool_choice": "now"}]
)
def test_one_call_where_one_is_asked_for(plan, options):
    text = written("hermes", CALLS[1:])[0]
    assert follow(plan("hermes", tools=tools(False), **options), text) == ("", "", CALLS[1:])
    assert follow(plan("hermes", tools=tools(False), **options), text + text) is None


@pytest.mark.parametrize(
    ("name", "reply", "reasoning"),
    [
        ("hermes", "{}", ""),
        ("hermes", "<think>a b</think>\n\n{}", "a b"),
        ("hermes", "<think>a</think>{}", "a"),
        ("hermes", "<think>a</think>b", None),
        ("hermes", "<think>a", None),
        ("opened", "a</think>\n{}", "a"),
        ("opened", "{}", None),
        ("plain", "<think>a</think>{}", None),
        (
            "harmony",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>{}",
            "a",
        ),
        ("harmony", "<|channel|>final<|message|>{}", ""),
        ("harmony", "{}", None),
    ],
)
def test_a_grammar_holds_after_the_reasoning(plan, name, reply, reasoning):
    assert follow(plan(name, regex=r"\{\}"), reply) == (None if reasoning is None else (reasoning, "{}", []))


def test_a_token_that_runs_past_the_marker_must_fit_the_grammar(plan):
    for regex, fits in ((r"\{\}", True), ("a", False)):
        rule, _ = plan("opened", regex=regex)
        for token in tokenizer().encode("</thin", add_special_tokens=False):
            rule.advance(token)
        assert rule.allows(tokenizer().added_ids["k>{"]) == fits


def test_with_tools_and_a_schema_the_answer_is_either(plan):
    options = {"tools": tools(False), "json_schema": {"type": "string"}}
    text = json.dumps("<|tool_call|>{'name': 'now'}")
    assert follow(plan("hermes", **options), text) == ("", text, [])
    assert follow(plan("hermes", **options), written("hermes", CALLS)[0]) == ("", "", CALLS)
    assert follow(plan("hermes", **options), "No.") is None


@pytest.mark.parametrize(
    ("options", "most"),
    [({"reasoning_budget": 3}, 3), ({"reasoning_effort": "none"}, 0), ({"reasoning_effort": "minimal"}, 256)],
)
def test_a_budget_closes_the_reasoning(plan, options, most):
    assert follow(plan("opened", **options), "#" * most + "\n</think>Yes.") == ("#" * most, "Yes.", [])
    assert follow(plan("opened", **options), "#" * (most + 1) + "\n</think>Yes.") is None


def test_a_forced_closer_begins_a_line_where_the_family_writes_it_so(plan):
    def allowed(name, text):
        return follow(plan(name, reasoning_budget=2), text) is not None

    assert allowed("opened", "#</think>Yes.") and allowed("opened", "#\n</think>Yes.")
    assert not allowed("opened", "##</think>Yes.") and not allowed("opened", "#\n\n</think>Yes.")
    harmony = prompt("harmony").template.reasoning
    assert allowed("harmony", f"{harmony.opener}##{harmony.closer}")


def test_no_grammar_runs_where_none_is_needed(plan):
    assert plan("opened", tools=tools(False), reasoning_effort="high")[0] is None


@pytest.fixture(scope="module")
def reasoner(tiny_bundle, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(
        "{% for tool in tools or [] %}{{ tool.name }}{% endfor %}{# <tool_call></tool_call> #}"
        "{{ messages[-1].content }}<think>"
    )
    with Engine.load(tiny_bundle, threads=1, chat_template=template) as engine:
        yield engine


def test_an_engine_reasons_and_then_calls_whoever_drafts(reasoner):
    options = {"tools": [{"name": "now"}], "tool_choice": "now", "reasoning_budget": 6, "max_tokens": 200}
    with reasoner.stream(CHAT, draft_tokens=4, **options) as stream:
        chunks, result = list(stream), stream.result
    assert result.token_ids == reasoner.generate(CHAT, speculate="off", **options).token_ids
    assert (
        result.reasoning == "".join(c.reasoning for c in chunks) == result.text.split("</think>")[0].strip()
    )
    assert reasoner.tokenizer.decode(result.token_ids[: result.reasoning_tokens]).endswith("</think>")
    [call] = result.tool_calls
    deltas = [delta for chunk in chunks for delta in chunk.tool_calls]
    assert (call.id, call.name, call.arguments) == (deltas[0].id, "now", "".join(d.arguments for d in deltas))
    assert (result.finish_reason, result.content, call.arguments) == ("stop", "", "{}")
    assert result.as_message()["tool_calls"][0]["function"] == {"name": "now", "arguments": "{}"}


def test_a_text_ends_at_the_tokenizers_end_token_though_the_manifest_omits_it(tiny_bundle, tmp_path):
    file = shutil.copytree(tiny_bundle, tmp_path / "bundle") / "specdec.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"end_tokens": [0]}))
    with Engine.load(file.parent, threads=1) as engine:
        result = engine.generate(CHAT, max_tokens=3, logit_bias={tiny.END_TOKEN: 100})
    assert (result.token_ids, result.finish_reason) == ([tiny.END_TOKEN], "stop")


def test_a_raw_prompt_is_all_content(reasoner):
    result = reasoner.generate("<think>", max_tokens=4)
    assert (result.content, result.reasoning) == (result.text, "")


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("a", {"reasoning_budget": 0}, "need a chat template"),
        (CHAT, {"tool_choice": "required"}, "there are no tools"),
        (CHAT, {"tools": tools(False), "tool_choice": "wind"}, "'wind', which is not in tools"),
        (CHAT, {"tools": [{"name": "a"}] * 2}, "same name"),
        (CHAT, {"tools": [{"function": {}}]}, r"tools\[0\] has no name"),
        (CHAT, {"tools": [{"name": "a", "parameters": {"type": 3}, "strict": True}]}, "schemas in tools"),
    ],
)
def test_bad_options_are_refused(reasoner, given, options, message):
    with pytest.raises(InvalidRequest, match=message):
        reasoner.generate(given, max_tokens=1, **options)
