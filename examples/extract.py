"""Turns each line of a file of customers' messages into a JSON record. A line that fails gets an error."""

import argparse
import json
from pathlib import Path
from typing import Any

from specdec import Engine, Result, SpecdecError

SCHEMA = {
    "type": "object",
    "properties": {
        "product": {"type": "string", "maxLength": 30},
        "topic": {"enum": ["delivery", "payment", "defect", "other"]},
        "wants_refund": {"type": "boolean"},
    },
    "required": ["product", "topic", "wants_refund"],
    "additionalProperties": False,
}
INSTRUCTION = "Reply with JSON: the product, the topic, and whether this customer wants a refund."


def record(outcome: Result | SpecdecError) -> dict[str, Any]:
    if isinstance(outcome, SpecdecError):
        return {"error": str(outcome)}
    if outcome.finish_reason != "stop":
        return {"error": "The answer was cut short. Raise --max-tokens."}
    return {"fields": json.loads(outcome.content)}


def extract(engine: Engine, texts: list[str], max_tokens: int) -> list[dict[str, Any]]:
    outcomes: dict[int, Result | SpecdecError] = {}
    chats = {}
    # generate_batch runs nothing if one prompt is invalid, such as too long. So set those aside first.
    for index, text in enumerate(texts):
        chat = [{"role": "user", "content": f"{INSTRUCTION}\n\n{text}"}]
        try:
            engine.check(chat, json_schema=SCHEMA)
            chats[index] = chat
        except SpecdecError as error:
            outcomes[index] = error

    try:
        results = engine.generate_batch(chats.values(), json_schema=SCHEMA, max_tokens=max_tokens)
    except SpecdecError as error:
        if not error.results:
            raise
        results = list(error.results)  # a prompt failed as it ran, and the others finished
    outcomes.update(zip(chats, results, strict=True))
    return [record(outcomes[index]) for index in range(len(texts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("file", type=Path, help="UTF-8 text, with one message a line")
    parser.add_argument("--max-tokens", type=int, default=200)
    arguments = parser.parse_args()

    with arguments.file.open(encoding="utf-8", errors="replace") as file:
        texts = [line.strip() for line in file]
    with Engine.load(arguments.bundle) as engine:
        for number, each in enumerate(extract(engine, texts, arguments.max_tokens), start=1):
            print(json.dumps({"line": number} | each))


if __name__ == "__main__":
    main()
