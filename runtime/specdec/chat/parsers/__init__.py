"""Reasoning and tool calls, in the forms that model families write. chat/forms.py chooses among them."""

from dataclasses import dataclass

from specdec.chat.parsers.families import DSML, KIMI_3_SIGN, DeepSeekCalls, KimiCalls, MiniMaxCalls
from specdec.chat.parsers.form import CallForm
from specdec.chat.parsers.gemma import GemmaCalls
from specdec.chat.parsers.glm import GlmCalls
from specdec.chat.parsers.harmony import HarmonyCalls, HarmonyReasoning
from specdec.chat.parsers.json_calls import JsonCalls
from specdec.chat.parsers.mistral import MistralCalls
from specdec.chat.parsers.pythonic import LFM_SIGNS, OLMO_OPENER, PythonicCalls
from specdec.chat.parsers.reasoning import GemmaReasoning, KimiReasoning, MistralReasoning, ReasoningForm
from specdec.chat.parsers.xml import XmlCalls
from specdec.errors import InvalidRequest

CALL_FORMS: dict[str, tuple[type[CallForm], tuple[str, ...]]] = {
    "harmony": (HarmonyCalls, ("<|channel|>",)),
    "deepseek": (DeepSeekCalls, ("<｜tool▁calls▁begin｜>", DSML)),
    "kimi": (KimiCalls, ("<|tool_calls_section_begin|>", KIMI_3_SIGN)),
    "minimax": (MiniMaxCalls, ("<minimax:tool_call>",)),
    "gemma": (GemmaCalls, ("<|tool_call>",)),
    "glm": (GlmCalls, ("<arg_key>",)),
    "xml": (XmlCalls, ("<parameter=",)),
    "mistral": (MistralCalls, ("[ARGS]",)),
    "pythonic": (PythonicCalls, (*LFM_SIGNS, OLMO_OPENER, "[func_name1(")),
    "json": (JsonCalls, ("",)),
}
"""Each form by name, with the texts by which a template shows it. The first that fits is chosen."""

REASONING_FORMS: dict[str, tuple[ReasoningForm, str]] = {
    "harmony": (HarmonyReasoning(), "<|channel|>"),
    "gemma": (GemmaReasoning(), "<|channel>"),
    "kimi": (KimiReasoning(), KIMI_3_SIGN),
    "mistral": (MistralReasoning(), "[THINK]"),
    "think": (ReasoningForm(), "</think>"),
}


@dataclass(frozen=True)
class ParserNames:
    """The forms that the user chose. "auto" takes the one whose signs the chat template has."""

    tool_calls: str = "auto"
    reasoning: str = "auto"

    def __post_init__(self) -> None:
        for argument, name, known in (
            ("tool_call_parser", self.tool_calls, ("auto", *sorted(CALL_FORMS))),
            ("reasoning_parser", self.reasoning, ("auto", "none", *sorted(REASONING_FORMS))),
        ):
            if name not in known:
                raise InvalidRequest(f"{argument} must be one of {', '.join(known)}, not {name!r:.40}.")

    def call_form(self, template: str) -> CallForm:
        if self.tool_calls != "auto":
            return CALL_FORMS[self.tool_calls][0](template)
        return next(form for form, signs in CALL_FORMS.values() if any(s in template for s in signs))(
            template
        )

    def reasoning_form(self, template: str) -> tuple[ReasoningForm | None, bool]:
        """The form, and whether the model is known to reason. Many write `<think>` with no sign of it."""
        if self.reasoning != "auto":
            return (None, False) if self.reasoning == "none" else (REASONING_FORMS[self.reasoning][0], True)
        for form, sign in REASONING_FORMS.values():
            if sign in template or form.opener in template:
                return form, True
        return ReasoningForm(), False
