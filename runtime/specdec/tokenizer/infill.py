"""Fill-in-the-middle: the prompt for the text between a prefix and a suffix, in a model's own markers.

The prefix is cut at the start of the cursor's line, and that line's start opens the middle. To the model this
is the same task. But the text that a keystroke changes then stands last, so all before it stays cached.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from specdec.chat.control import Marked
from specdec.tokenizer.tokenizer import Tokenizer


class Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str
    """Empty where the middle follows the prefix with no marker."""
    suffix_first: bool = False


FAMILIES = (
    Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    Markers("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    Markers("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    Markers("[PREFIX]", "[SUFFIX]", "", suffix_first=True),  # Codestral
)
_FILE_SEPARATORS = ("<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|filename|>", "<filename>")
_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "▁<EOT>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<fim-pad>",
    "<|repo_name|>",
)
"""A middle ends as it did in pretraining, which may differ from how a tuned model ends a turn."""


class InfillPrompt(NamedTuple):
    ids: list[int]
    parts: list[int]
    """The numbers of ids up to each marker, at which a file, the prefix or the suffix has ended."""


class Infill:
    """One tokenizer's way to fill in the middle."""

    def __init__(self, tokenizer: Tokenizer, markers: Markers) -> None:
        added = tokenizer.added_ids
        self._tokenizer, self._markers = tokenizer, markers
        self._separator = next((text for text in _FILE_SEPARATORS if text in added), "")
        own = [text for text in (*markers[:3], *_FILE_SEPARATORS, *_ENDS) if text in added]
        self.end_tokens = frozenset(added[text] for text in own)
        self._control = tokenizer.control_tokens(own)
        self._start = [token for token in tokenizer.encode("a")[:1] if token in tokenizer.special_ids]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Infill | None":
        """None if the vocabulary has no markers."""
        fitting = (m for m in FAMILIES if all(text in tokenizer.added_ids for text in filter(None, m[:3])))
        return next((cls(tokenizer, markers) for markers in fitting), None)

    def prompt(self, prefix: str, suffix: str, files: Sequence[Mapping[str, str]]) -> InfillPrompt:
        """The only control tokens are the markers, whatever the texts spell."""
        markers, control = self._markers, self._control
        mark = control.choose_mark(prefix, suffix, files)
        prefix, suffix, files = control.marked([prefix, suffix, files], mark)
        line_start = prefix.rfind("\n") + 1
        halves = [markers.prefix + prefix[:line_start], markers.suffix + suffix]
        text = self._opening(files) + "".join(halves[::-1] if markers.suffix_first else halves)
        marked = Marked(text + markers.middle + prefix[line_start:], mark)
        ids = self._start + self._tokenizer.encode_marked(marked, control)
        return InfillPrompt(ids, [place + 1 for place in control.places(ids)])

    def _opening(self, files: Sequence[Mapping[str, str]]) -> str:
        if not (files and self._separator):
            return "".join(f"{file['text']}\n\n" for file in files)
        named = (f"{self._separator}{file.get('filename', '')}\n{file['text']}" for file in files)
        return f"{''.join(named)}{self._separator}\n"
