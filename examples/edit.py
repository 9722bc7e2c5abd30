"""An editor's back end. Each line of input asks for one edit, and gets one line of output.

in:   {"instruction": "Rename height to depth.", "text": "..."}
out:  {"text": "...", "complete": true, "predicted_tokens": 41}, or {"error": "..."}
"""

import argparse
import json
import sys
from typing import Any

from specdec import Engine, SpecdecError


def edit(engine: Engine, instruction: str, text: str, max_tokens: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": f"{instruction} Reply with the whole new text only.\n\n{text}"}]
    # Most of the answer repeats the old text, so that is the prediction. It changes only the speed.
    result = engine.generate(messages, prediction=text, temperature=0, max_tokens=max_tokens)
    return {
        "text": result.content,
        "complete": result.finish_reason == "stop",  # an answer that was cut short must not replace the text
        "predicted_tokens": result.stats.accepted_prediction_tokens,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--max-tokens", type=int, default=2000)
    arguments = parser.parse_args()

    with Engine.load(arguments.bundle) as engine:
        for line in sys.stdin.buffer:
            try:
                request = json.loads(line)
                reply = edit(engine, request["instruction"], request["text"], arguments.max_tokens)
            except SpecdecError as error:
                reply = {"error": str(error)}
            except (ValueError, KeyError, TypeError):
                reply = {"error": "A request is a JSON object with an instruction and a text."}
            print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
