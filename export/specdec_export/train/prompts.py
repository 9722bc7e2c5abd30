"""Where the prompts come from: the user's file, or the target itself."""

import logging
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specdec.cli.requests_file import parse_line, read_lines
from specdec.errors import InvalidRequest
from specdec.files import read_text
from specdec.tokenizer import Tokenizer
from specdec_export.train.invented import Inventor
from specdec_export.train.store import Record

log = logging.getLogger("specdec.export")

HELD_OUT = 48
_MAX_PROMPTS = 200_000


class InventedPrompts:
    """Prompts without end. Every third batch holds passages, so the rows of a batch are alike in length."""

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self._tokenizer, self._limit, self._inventor = tokenizer, limit, Inventor(tokenizer)

    def batch(self, number: int, rows: int, earlier: Sequence[Record]) -> list[list[int]]:
        return self._encode(self._inventor.prompts(rows, number % 3 == 2, earlier, number))

    def held_out(self, earlier: Sequence[Record]) -> list[list[int]]:
        short = self._inventor.prompts(HELD_OUT * 2 // 3, False, earlier, 1 << 40)
        return self._encode(short + self._inventor.prompts(HELD_OUT // 3, True, earlier, 2 << 40))

    def is_repeat(self, number: int, rows: int) -> bool:
        return False

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return [_encode(self._tokenizer, {"prompt": text})[-self._limit :] for text in texts]


class FilePrompts:
    """The distinct prompts of a file. A tenth of them, up to `HELD_OUT`, are never trained on."""

    def __init__(self, path: Path, tokenizer: Tokenizer, limit: int, vocab_size: int) -> None:
        is_text = path.suffix.lower() == ".txt"
        distinct: dict[tuple[int, ...], None] = {}
        for number, line in enumerate(read_text(path).split("\n"), 1) if is_text else read_lines(path):
            if len(distinct) == _MAX_PROMPTS:
                log.warning("Only the first %d prompts are used.", _MAX_PROMPTS)
                break
            if not line.strip():
                continue
            try:
                ids = _encode(tokenizer, {"prompt": line.strip()} if is_text else parse_line(line))
                if not ids or not all(type(token) is int and 0 <= token < vocab_size for token in ids):
                    raise InvalidRequest(f"A prompt must be text, or token ids below {vocab_size}.")
            except InvalidRequest as error:
                hint = (
                    ""
                    if is_text or line.startswith("{")
                    else " For plain lines of text, name the file *.txt."
                )
                raise InvalidRequest(f"Line {number} of {str(path)!r}: {error}{hint}") from error
            distinct[tuple(ids if len(ids) <= limit else ids[: limit // 2] + ids[-limit // 2 :])] = None
        if len(distinct) < 2:
            raise InvalidRequest(f"{str(path)!r} has fewer than two distinct prompts. Add more, or omit it.")
        if cut := sum(len(ids) == limit for ids in distinct):
            log.warning("%d prompts reach the limit of %d tokens, and lose their middle.", cut, limit)
        prompts = list(distinct)
        random.Random(0).shuffle(prompts)
        count = min(HELD_OUT, max(1, len(prompts) // 10))
        self._held_out, self._training = prompts[:count], sorted(prompts[count:], key=len)

    def batch(self, number: int, rows: int, earlier: Sequence[Record]) -> list[list[int]]:
        """Prompts of similar length. The batches come in a shuffled order, which then repeats."""
        starts = list(range(0, len(self._training), rows))
        random.Random(0).shuffle(starts)
        start = starts[number % len(starts)]
        return [list(ids) for ids in self._training[start : start + rows]]

    def held_out(self, earlier: Sequence[Record]) -> list[list[int]]:
        return [list(ids) for ids in self._held_out]

    def is_repeat(self, number: int, rows: int) -> bool:
        return number * rows >= len(self._training)


def _encode(tokenizer: Tokenizer, entry: dict[str, Any]) -> list[int]:
    prompt, messages = entry.get("prompt"), entry.get("messages")
    if (prompt is None) == (messages is None):
        raise InvalidRequest('A line must have either "prompt" or "messages".')
    if prompt is not None:
        if not isinstance(prompt, str) or not prompt:
            return prompt if isinstance(prompt, list) else []
        if not tokenizer.has_chat_template:
            return tokenizer.encode(prompt)
        messages = [{"role": "user", "content": prompt}]
    if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
        raise InvalidRequest('"messages" must be a list of objects with a role and content.')
    return tokenizer.encode_chat(messages, tools=entry.get("tools"), template_args=entry.get("template_args"))
