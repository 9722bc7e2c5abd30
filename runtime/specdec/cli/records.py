"""Results as JSON."""

import dataclasses
import json
import math
from typing import Any

from specdec.results import Result


def to_record(result: Result) -> dict[str, Any]:
    record = dataclasses.asdict(result)
    for name in ("logprobs", "prompt_logprobs"):
        if (entries := getattr(result, name)) is not None:
            record[name] = [
                _scored(entry.token_id, entry.logprob) | {"top": [_scored(*other) for other in entry.top]}
                for entry in entries
            ]
    return record


def to_json(record: dict[str, Any]) -> str:
    """One line of ASCII, so it is the same on a terminal and in a file, whatever the model wrote."""
    return json.dumps(record)


def _scored(token_id: int, logprob: float) -> dict[str, Any]:
    return {"token_id": token_id, "logprob": logprob if math.isfinite(logprob) else None}  # JSON has no -inf
