"""The tokenizer's routes, in the fields of both vLLM (`prompt`) and llama-server (`content`)."""

from typing import Annotated, ClassVar

from pydantic import Field

from specdec.server.context import Context
from specdec.server.errors import invalid
from specdec.server.protocols.chat import ChatCompletions
from specdec.server.protocols.choices import spell
from specdec.server.protocols.fields import Fields, Items, Json
from specdec.server.settings import MAX_DETOKENIZED
from specdec.tokenizer import Tokenizer


class TokenizeBody(Fields):
    neutral: ClassVar = {"parse_special": (True,), "with_pieces": (False,)}
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False
    content: str | None = None
    add_special: bool = False


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: Items[Annotated[int, Field(ge=0)]]


def tokenizer_info(tokenizer: Tokenizer) -> Json:
    """`bos_token` is the one that a raw prompt begins with, if any."""
    start = next((token for token in tokenizer.encode("a")[:1] if token in tokenizer.special_ids), None)
    ids = {"bos_token": start, "eos_token": tokenizer.end_token}
    return {name: None if id_ is None else spell(tokenizer.token_bytes(id_)) for name, id_ in ids.items()}


def tokenize(context: Context, fields: Json) -> Json:
    tokenizer, is_chat = context.engine.tokenizer, fields.get("messages") is not None
    spelling = {"return_token_strs": fields.pop("return_token_strs", None)}
    body = TokenizeBody.parse(spelling if is_chat else fields | spelling, context.record)
    if is_chat:
        ids = ChatCompletions(context, fields).tokenize()
    elif body.prompt is not None and body.content is None:
        ids = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    elif body.content is not None and body.prompt is None:
        ids = tokenizer.encode(body.content, add_special_tokens=body.add_special)
    else:
        raise invalid("prompt", "Give one of prompt, content and messages.")
    pieces = [spell(tokenizer.token_bytes(token)) for token in ids] if body.return_token_strs else None
    return {
        "tokens": ids,
        "count": len(ids),
        "max_model_len": context.engine.context_length,
        "token_strs": pieces,
    }


def detokenize(context: Context, fields: Json) -> Json:
    body, engine = DetokenizeBody.parse(fields, context.record), context.engine
    size = max(engine.tokenizer.vocab_size, engine.manifest.target.vocab_size)
    if max(body.tokens, default=0) >= size:
        raise invalid("tokens", f"tokens holds an id that is too large. Token ids run from 0 to {size - 1}.")
    if len(body.tokens) > MAX_DETOKENIZED:
        raise invalid("tokens", f"tokens has {len(body.tokens)} ids. Give at most {MAX_DETOKENIZED}.")
    text = engine.tokenizer.decode(body.tokens, skip_special_tokens=False)
    return {"prompt": text, "content": text}
