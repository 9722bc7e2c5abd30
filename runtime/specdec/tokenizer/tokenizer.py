"""A tokenizer folder in the layout of `save_pretrained`, giving the ids that transformers gives."""

import json
import os
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from specdec.chat.control import ControlTokens, Marked
from specdec.chat.images import NO_IMAGES, ImageSink
from specdec.chat.messages import Messages
from specdec.chat.parsers import ParserNames
from specdec.chat.sources import find_templates, read_templates
from specdec.chat.templates import ChatPrompt, ChatTemplates
from specdec.errors import BundleError, InvalidRequest
from specdec.files import read_json, read_text

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ADDS_BOS = {"Llama", "CodeLlama", "Gemma", "Cohere", "GPTNeoX"}
"""transformers' classes that let `add_bos_token` and `add_eos_token` overrule tokenizer.json."""

_LONG_TEXT = 20_000
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a printable Latin-1 byte as itself, and the other 68 as the characters from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class BoundedChat(NamedTuple):
    """A chat's ids, and where its messages lie in them."""

    ids: list[int]
    message_ends: list[int]
    """Ascending counts n for which `ids[:n]` holds only whole messages and the template's markup.

    There is one just before each message's text, one just after the last, and one at the end of the prompt.
    """
    between_messages: set[int]
    """The counts at which an earlier turn may have ended: in the markup, or beside a control token."""


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, backend: tokenizers.Tokenizer, templates: ChatTemplates, eos: str | None) -> None:
        self.backend = backend
        self.end_token: int | None = backend.token_to_id(eos) if eos else None
        self._templates = templates
        added = backend.get_added_tokens_decoder()
        self._added: dict[int, str] = {id_: token.content for id_, token in added.items()}
        self.added_ids = {text: id_ for id_, text in self._added.items()}
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        self.vocab_size: int = max(backend.get_vocab_size(False), max(added, default=0) + 1)
        self._bytes: dict[int, bytes] = {}
        self._decoder = backend.decoder
        steps = self._decoder.__getstate__() if self._decoder else b""
        self._byte_level = b'"ByteLevel"' in steps
        self._byte_fallback = b'"ByteFallback"' in steps
        self.drops_first_space: bool = not self._decoder or any(
            self._decoder.decode([word]) == "a" != self._decoder.decode(["b", word])[1:]
            for word in ("▁a", "a")
        )
        """SentencePiece puts a space before a text when it encodes, and takes it off when it decodes."""

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        chat_template: str | os.PathLike[str] | None = None,
        parsers: ParserNames | None = None,
    ) -> "Tokenizer":
        """`chat_template` is a Jinja or JSON file whose templates replace those of the folder."""
        folder = Path(folder)
        replaced = None if chat_template is None else read_templates(chat_template)
        try:
            backend = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
            config = read_settings(folder)
            named = _named_tokens(config)
            _apply_config(backend, config, named)
            sources = replaced or find_templates(folder, config)
            templates = ChatTemplates(sources, named, parsers, config.get("response_template"))
            tokenizer = cls(backend, templates, named.get("eos_token"))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # tokenizers raises bare Exceptions, and its panics are not even that
            raise BundleError(
                f"Cannot load the tokenizer in {str(folder)!r}: {str(error)[:200]!r}. "
                "It needs a sound tokenizer.json, as transformers' save_pretrained writes it."
            ) from error
        if chat_template is not None:  # a wrong file is refused now, not at each chat
            templates.check_printing(repr(os.fspath(chat_template)))
        return tokenizer

    @property
    def has_chat_template(self) -> bool:
        return bool(self._templates.sources)

    @cached_property
    def takes_tools(self) -> bool:
        return self._templates.takes_tools

    def why_no_tools(self) -> str:
        return self._templates.why_no_tools()

    @cached_property
    def max_token_length(self) -> int:
        """Characters that one token can span. A normaliser such as NFC may first join up to four into one."""
        longest: int = max(map(len, self.backend.get_vocab()), default=1)
        return longest * (4 if self.backend.normalizer else 1)

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether ids mean the same to both. Added tokens may differ: tuning often names spare ones."""
        spare = self._added.keys() | other._added.keys()
        mine, theirs = (
            {piece: id_ for piece, id_ in tokenizer.backend.get_vocab().items() if id_ not in spare}
            for tokenizer in (self, other)
        )
        return mine == theirs

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self._encoding(text, add_special_tokens, offsets=False).ids)

    def _encoding(self, text: str, add_special_tokens: bool, offsets: bool) -> tokenizers.Encoding:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(
                f"The prompt is not valid Unicode: it holds the lone surrogate {text[error.start]!a}. "
                "Check the encoding of its source."
            ) from error
        try:
            if len(text) > _LONG_TEXT:  # only the batch calls let other threads run meanwhile
                encode = self.backend.encode_batch if offsets else self.backend.encode_batch_fast
                return encode([text], add_special_tokens=add_special_tokens)[0]
            return self.backend.encode(text, add_special_tokens=add_special_tokens)
        except Exception as error:
            raise InvalidRequest(f"The tokenizer cannot encode this prompt: {str(error)[:200]!r}.") from error

    def chat_prompt(
        self,
        messages: Messages,
        tools: Messages | None = None,
        template_args: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        images: ImageSink | str = NO_IMAGES,
    ) -> ChatPrompt:
        """`images` reads them, or is the message with which one is refused."""
        return self._templates.prompt(messages, tools, template_args, self._control, reasoning_effort, images)

    def encode_marked(self, text: Marked, control: ControlTokens | None = None) -> list[int]:
        """The ids of a rendered chat. Its only control tokens are those that the template wrote."""
        control = control or self._control
        ids = self.encode(text.plain, add_special_tokens=False)  # a template writes its own BOS
        return ids if control.are_the_templates(ids, text) else control.encode(text)[0]

    def encode_bounded(self, chat: ChatPrompt) -> BoundedChat:
        """The ids of `encode_marked(chat.text)`, with the places of the messages."""
        cuts = [0, *(place for gap in chat.gaps for place in gap), len(chat.text.text)]
        marked = [Marked(chat.text.text[start:end], chat.text.mark) for start, end in pairwise(cuts)]
        pieces = [piece.plain for piece in marked]
        encoding = self._encoding(chat.text.plain, add_special_tokens=False, offsets=True)
        ids, ends = encoding.ids, [end for _, end in encoding.offsets]
        if not self._control.are_the_templates(ids, chat.text):
            ids, ends = self._control.encode(chat.text)
            pieces = [self._control.aliased(piece) for piece in marked]
            if "".join(pieces) != self._control.aliased(chat.text):  # a cut lies inside a control token
                pieces = []
        gaps = _counts_in_markup(pieces, ends)
        # The prompt's end often differs from how the next turn prints it, for instance by a <think>.
        message_ends = {*(gap[-1] for gap in gaps if gap), *(gap[0] for gap in gaps[-1:] if gap)}
        # An answer's last token is never cached, and one that was cut short has no end token after it.
        closers = [*self._control.places(ids), len(ids)]
        between = {place + step for place in closers for step in (-1, 0, 1)}.union(*gaps)
        return BoundedChat(ids, sorted(message_ends), between)

    @cached_property
    def _control(self) -> ControlTokens:
        return self.control_tokens()

    def control_tokens(self, markers: Collection[str] = ()) -> ControlTokens:
        """The special tokens, the chat template's tags, and these added tokens."""
        named = dict(self._templates.special_tokens)
        unknown = named.pop("unk_token", None)
        source = "\n".join(self._templates.sources.values())
        return ControlTokens(self.backend, source, None if unknown in named.values() else unknown, markers)

    def render_chat(
        self,
        messages: Messages,
        *,
        tools: Messages | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> str:
        return self.chat_prompt(messages, tools, template_args).text.plain

    def encode_chat(
        self,
        messages: Messages,
        *,
        tools: Messages | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> list[int]:
        return self.encode_marked(self.chat_prompt(messages, tools, template_args).text)

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text of `ids`, taken as the start of a text. Broken UTF-8 becomes U+FFFD."""
        skipped = self.special_ids if skip_special_tokens else ()
        text = b"".join(self.token_bytes(id_) for id_ in ids if id_ not in skipped).decode(errors="replace")
        return text.removeprefix(" ") if self.drops_first_space else text

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. Nothing, for the spare ids of a padded vocabulary."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._spell(int(token))
        return known

    def _spell(self, token: int) -> bytes:
        piece: str | None = self.backend.id_to_token(token) if 0 <= token < 1 << 32 else None
        if piece is None:
            return b""
        if self._byte_level:
            is_coded = token not in self._added and all(character in _BYTE_OF for character in piece)
            return bytes(_BYTE_OF[character] for character in piece) if is_coded else piece.encode()
        if self._byte_fallback and (match := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        # After another token, so that the decoder treats a leading space as it would in mid-text.
        text: str = self._decoder.decode(["a", piece])[1:] if self._decoder else " " + piece
        return text.encode()


def _counts_in_markup(pieces: list[str], token_ends: list[int]) -> list[range]:
    """For each piece of markup, the counts of tokens that end in it. `pieces` are texts and markup in turn.

    White space after a text is left out, since that could as well be part of a longer message.
    """
    places, ends = list(accumulate(map(len, pieces))), list(accumulate(token_ends, max))
    return [
        range(bisect_right(ends, end - len(markup.lstrip())) + 1, bisect_right(ends, end) + 1)
        for markup, end in zip(pieces[1::2], places[1::2], strict=False)
    ]


def read_settings(folder: Path) -> dict[str, Any]:
    """Both files of settings as one. As in transformers, the older kind wins unless the other is recent."""
    config, older = (
        read_json(path) if path.is_file() else {}
        for path in (folder / "tokenizer_config.json", folder / "special_tokens_map.json")
    )
    return older | config if "added_tokens_decoder" in config else config | older


def _named_tokens(config: Mapping[str, Any]) -> dict[str, Any]:
    """The special tokens that a template sees as variables."""

    def text(token: Any) -> str:
        return str(token["content"] if isinstance(token, dict) else token)

    named: dict[str, Any] = {name: text(config[name]) for name in _NAMED_TOKENS if config.get(name)}
    extra, unnamed = config.get("extra_special_tokens"), config.get("additional_special_tokens")
    if isinstance(extra, dict):
        named |= {name: text(token) for name, token in extra.items()}
    else:  # transformers 5 keeps the unnamed ones under this key
        unnamed = unnamed or extra
    if unnamed:
        named["additional_special_tokens"] = [text(token) for token in unnamed]
    return named


def _apply_config(backend: tokenizers.Tokenizer, config: Mapping[str, Any], named: Mapping[str, Any]) -> None:
    """Make the changes that transformers makes to tokenizer.json when it loads it."""
    backend.no_truncation()  # left over from training, these would cut or pad prompts unasked
    backend.no_padding()
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))

    special = [name for value in named.values() for name in ([value] if isinstance(value, str) else value)]
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    wanted = {
        entry["content"]: tokenizers.AddedToken(
            entry["content"], **{f: entry[f] for f in _TOKEN_FLAGS if f in entry}
        )
        for _, entry in listed
    }
    for content in special:
        if content not in known or content in wanted:
            wanted.setdefault(content, tokenizers.AddedToken(content, special=True)).special = True
    backend.add_tokens(
        [token for content, token in wanted.items() if repr(known.get(content)) != repr(token)]
    )

    if backend.pre_tokenizer and json.loads(backend.pre_tokenizer.__getstate__())["type"] == "ByteLevel":
        backend.pre_tokenizer.add_prefix_space = bool(config.get("add_prefix_space"))

    family = str(config.get("tokenizer_class")).removesuffix("Fast").removesuffix("Tokenizer")
    if family in _ADDS_BOS and "add_bos_token" in config:
        ends = {end: named.get(f"{end}_token") for end in ("bos", "eos") if config.get(f"add_{end}_token")}
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[piece for piece in (ends.get("bos"), "$A", ends.get("eos")) if piece],
            special_tokens=[(piece, backend.token_to_id(piece)) for piece in set(ends.values()) if piece],
        )
