"""Runs a short tool loop on a real model, and prints what the model did at each turn.

    python -m tools.checks.tool_loop BUNDLE [--strict] [--choice required] [--effort low] [--budget 64]

Two questions follow each other in one chat. The tools look values up in the tables below, so a right answer
can only come from a call. Exits 1 if an answer lacks its value.
"""

import argparse
import json
import sys
from typing import Any

from specdec import Engine, ToolCall

TIDES = {"cork": "14:35", "brest": "09:12"}
BERTHS = {7: "Marigold"}
QUESTIONS = {"When is high tide in Cork?": "14:35", "Which ship lies at berth 7?": "Marigold"}
MAX_STEPS = 3


def describe(name: str, description: str, key: str, kind: str, strict: bool) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {key: {"type": kind}}, "required": [key]}
    function: dict[str, Any] = {"name": name, "description": description, "parameters": parameters}
    if strict:
        function |= {"strict": True, "parameters": parameters | {"additionalProperties": False}}
    return {"type": "function", "function": function}


def run(call: ToolCall) -> dict[str, str]:
    try:
        arguments = json.loads(call.arguments)
        if call.name == "high_tide":
            return {"time": TIDES[arguments["port"].lower()]}
        return {"ship": BERTHS[arguments["berth"]]}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        return {"error": repr(error)}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.checks.tool_loop",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("bundle")
    parser.add_argument("--strict", action="store_true")
    parser.add_argument("--choice", default="auto", help="tool_choice for the first step after a question")
    parser.add_argument("--effort")
    parser.add_argument("--budget", type=int)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    tools = [
        describe("high_tide", "Get the time of the next high tide in a port.", "port", "string", args.strict),
        describe("ship_at_berth", "Get the name of the ship at a berth.", "berth", "integer", args.strict),
    ]
    chat: list[dict[str, Any]] = []
    right = 0
    with Engine.load(args.bundle, threads=args.threads, max_context=2048, max_sequences=1) as engine:
        for question, expected in QUESTIONS.items():
            print(f"user: {question}")
            chat.append({"role": "user", "content": question})
            for step in range(MAX_STEPS):
                result = engine.generate(
                    chat,
                    tools=tools,
                    tool_choice="auto" if step else args.choice,
                    reasoning_effort=args.effort,
                    reasoning_budget=args.budget,
                    temperature=0,
                    max_tokens=80 + (args.budget or 0),
                )
                chat.append(result.as_message())
                print(f"  text: {result.text!r} ({result.finish_reason})\n  read as: {chat[-1]}", flush=True)
                for call in result.tool_calls:
                    chat.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(run(call))})
                    print(f"  tool: {chat[-1]['content']}")
                if not result.tool_calls:
                    right += expected in result.content
                    break
    print(f"{right} of {len(QUESTIONS)} answers hold the tool's value")
    return int(right < len(QUESTIONS))


if __name__ == "__main__":
    sys.exit(main())
