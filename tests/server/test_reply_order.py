"""However a reply is cut into rounds, each protocol gives the same items in order, whole and streamed.

The engine's loop is replaced by one that plays a text back, a byte a token, in rounds of chosen lengths.
An item is ("reasoning", text), ("text", text), ("call", arguments) or, in the library alone,
("broken", the arguments so far).
"""

import itertools
import json
import random

import pytest
from starlette.testclient import TestClient

import tide_model
from specdec.chat.parsers import CALL_FORMS, REASONING_FORMS
from specdec.results import TextDelta
from specdec.server import create_app

FORMS = [
    *itertools.product(("gemma", "glm", "json", "mistral", "pythonic", "xml"), ("gemma", "mistral", "think")),
    *itertools.product(("deepseek", "kimi", "minimax"), ["think"]),
    ("harmony", "harmony"),
]
ASK = [{"role": "user", "content": "Hi"}]
SCHEMA = {"properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}
TOOL = {"name": "tide", "parameters": SCHEMA, "strict": False}
STOP = "\n\n"
"""It stands in the reasoning and in the calls, and at the end of some answers."""


class Player:
    """Stands in for the scheduler."""

    def __init__(self, tokenizer):
        self.tokenizer, self.text, self.round_length = tokenizer, "", None

    def submit(self, sequence):
        tokens = iter([*self.tokenizer.encode(self.text, add_special_tokens=False), *sequence.end_tokens])
        while not sequence.finish_reason:
            for token in itertools.islice(tokens, self.round_length()):
                if not sequence.finish_reason:
                    sequence.append(token, "target", None)
            sequence.publish(0.0, [])
        sequence.conclude()


def script(chance, calls, reasoning, last):
    """Random items that end with one of the kind `last`, and the text that a model writes for them."""
    harmony = reasoning.answer_opener != ""
    kinds = ["reasoning"] * chance.randrange(2) + chance.choices(["text", "call", "call"], k=3)
    kinds += ["reasoning"] * harmony + [last]
    items, texts = [], []
    for kind in kinds:
        if kind == "reasoning":
            items.append((kind, f"Cork?{STOP}Brest é."))
            texts.append(f"{reasoning.opener}{items[-1][1]}{'' if harmony else reasoning.closer}")
        elif kind == "call":
            arguments = {"port": chance.choice([f'Co"rk{STOP}😀', "7"]), "days": 10 ** chance.randrange(30)}
            items.append((kind, json.dumps(arguments, ensure_ascii=False)))
            texts.append(calls.write([("tide", arguments)]))
        elif not items or items[-1][0] != "text":
            items.append((kind, chance.choice(["Wait.", "A <b> é"])))
            texts.append(reasoning.answer_opener + items[-1][1])
    return items, (reasoning.closer if harmony else "").join(texts)


def joined(items):
    """Texts of one kind that stand in a row are one item."""
    result = []
    for kind, group in itertools.groupby(items, lambda item: item[0]):
        texts = [text for _, text in group]
        result += [(kind, text) for text in (["".join(texts)] if kind in ("text", "reasoning") else texts)]
    return result


def by_kind(items):
    """Chat and `Result` have a field for each kind, and no order between them."""
    return joined(sorted((item for item in items if item[1]), key=lambda item: item[0]))


def library(engine, limit, stop):
    with engine.stream(ASK, tools=[TOOL], max_tokens=limit, stop=stop) as stream:
        parts, result = [part for chunk in stream for part in chunk.parts], stream.result
    items = []
    for part in parts:
        if isinstance(part, TextDelta):
            items.append((part.kind.replace("content", "text"), part.text))
        else:
            begun = "" if part.id else items.pop()[1]
            items.append((part.status.replace("finished", "call"), begun + part.arguments))
    whole = [("reasoning", result.reasoning), ("text", result.content)]
    whole += [("call", call.arguments) for call in result.tool_calls]
    whole += [("broken", result.broken_call.arguments)] if result.broken_call else []
    assert by_kind(whole) == by_kind(items)
    return joined(items)


def post(http, route, body):
    """The reply as a list of events, of which a whole reply has one."""
    reply = http.post(f"/v1/{route}", json=body)
    assert reply.status_code == 200, reply.text
    lines = [line.removeprefix("data: ") for line in reply.text.split("\n") if line.startswith("data: {")]
    return [json.loads(line) for line in lines] if body["stream"] else [reply.json()]


def chat(http, streamed, limit, stop):
    tools = [{"type": "function", "function": TOOL}]
    body = {"messages": ASK, "tools": tools, "max_tokens": limit, "stop": stop, "stream": streamed}
    choices = [event["choices"][0] for event in post(http, "chat/completions", body)]
    items = []
    for message in (choice["delta" if streamed else "message"] for choice in choices):
        items += [("reasoning", message.get("reasoning_content")), ("text", message["content"])]
        items += [("call", call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    called = any(kind == "call" for kind, _ in items)
    assert choices[-1]["finish_reason"] in ("length", "tool_calls" if called else "stop")
    return by_kind(items)


def responses(http, streamed, limit):
    body = {"input": ASK, "tools": [TOOL | {"type": "function"}], "max_output_tokens": limit}
    *events, last = post(http, "responses", body | {"stream": streamed})
    items = []
    for index, item in enumerate(last.get("response", last)["output"]):
        if item["type"] == "function_call":
            assert item["status"] == "completed"
            items.append(("call", item["arguments"]))
        else:
            items.append((item["type"].replace("message", "text"), item["content"][0]["text"]))
        if streamed:
            own = [event for event in events if event.get("output_index") == index]
            assert ("".join(event.get("delta", "") for event in own), own[-1]["item"]) == (items[-1][1], item)
            assert any(e["type"].endswith("arguments.done") for e in own) == (items[-1][0] == "call")
    return [item for item in items if item[1]]


def messages(http, streamed, limit, stop):
    body = {"messages": ASK, "tools": [{"name": "tide", "input_schema": SCHEMA}], "max_tokens": limit}
    body |= {"stop_sequences": stop, "thinking": {"type": "adaptive"}, "stream": streamed}
    events = post(http, "messages", body)
    kinds, items = {"thinking": "reasoning", "text": "text", "tool_use": "call"}, []
    for block in events[0].get("content", ()):
        text = json.dumps(block["input"], ensure_ascii=False) if "input" in block else block[block["type"]]
        items.append((kinds[block["type"]], text))
    for event in events:
        if event["type"] == "content_block_start":
            items.append((kinds[event["content_block"]["type"]], ""))
        elif event["type"] == "content_block_delta":
            text = "".join(event["delta"].get(name, "") for name in ("thinking", "text", "partial_json"))
            assert event["index"] == len(items) - 1
            items[-1] = (items[-1][0], items[-1][1] + text)
    return [item for item in items if item[1]]


@pytest.mark.parametrize(("call_form", "reasoning_form"), FORMS)
def test_the_items_do_not_depend_on_the_rounds(call_form, reasoning_form, tmp_path, monkeypatch):
    chance = random.Random(call_form + reasoning_form)
    call_sign = CALL_FORMS[call_form][1][0] or "<tool_call></tool_call>"
    calls, (reasoning, sign) = CALL_FORMS[call_form][0](call_sign), REASONING_FORMS[reasoning_form]
    template = "{{ tools | length if tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    monkeypatch.setattr(tide_model, "TEMPLATE", f"{{# {call_sign} {sign} #}}{template}")
    with tide_model.engine(tmp_path) as engine, TestClient(create_app(engine)) as http:
        player = Player(engine.tokenizer)
        monkeypatch.setattr(engine._scheduler, "submit", player.submit)
        for ending in ("end", "stop string", "limit", "malformed"):
            last = "call" if ending in ("limit", "malformed") else "text"
            items, text = script(chance, calls, reasoning, last)
            limit, stop = 2000, [STOP]
            if ending == "limit":  # in the last call's arguments
                limit = len(text[: text.rindex("days")].encode()) + chance.randrange(4)
            elif ending == "malformed":  # a name that stands twice
                text = "port".join(text.rsplit("days", 1))
            player.text = text + f"{STOP}More." * (ending == "stop string")
            player.round_length = lambda: 1
            found = library(engine, limit, stop)
            if last == "call":
                (kind, _), (_, written) = found[len(items) - 1 :]
                assert (found[:-2], kind) == (items[:-1], "broken")
                assert "tide" in written and text.encode()[:limit].endswith(written.encode())
            else:
                assert found == items
            finished = joined(item for item in found if item[0] != "broken")
            for streamed, longest in zip((False, True), chance.sample((12, 400), k=2), strict=True):
                player.round_length = lambda longest=longest: chance.randint(1, longest)
                assert library(engine, limit, stop) == found
                assert chat(http, streamed, limit, stop) == by_kind(finished)
                assert messages(http, streamed, limit, stop) == finished
                if ending != "stop string":  # Responses has none
                    assert responses(http, streamed, limit) == finished
