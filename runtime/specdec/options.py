"""The options of one request. declaration.py says what is derived from them."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict

import msgspec

from specdec.chat.efforts import REASONING_EFFORTS
from specdec.declaration import check_number, check_options, declared_options, option
from specdec.errors import InvalidRequest

if TYPE_CHECKING:
    from specdec.tokenizer.prediction import Prediction

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
"""Text to complete as it is, chat messages, or token ids."""

Speculate = Literal["auto", "off", "draft", "lookup"] | str
"""Or the name of any other drafter."""

_MODELS_OWN = "Default: the model's own."

MAX_DRAFT_TOKENS = 31
MAX_LOGPROBS = 20
MAX_PREDICTION_CHARACTERS = 1 << 18
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MIN_TEMPERATURE = 1e-6
"""Below this, decoding is greedy: dividing by it would overflow."""
MAX_SEQUENCE_BIAS = 1e20
"""A larger bias could overflow float32 under a penalty and a low temperature."""

TokenId = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
_Count = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
_Tokens = Annotated[tuple[TokenId, ...], msgspec.Meta(min_length=1)]
_Bias = Annotated[float, msgspec.Meta(ge=-MAX_SEQUENCE_BIAS, le=MAX_SEQUENCE_BIAS)]


@dataclass(frozen=True)
class SamplingDefaults:
    """What the target's generation_config.json says, under its names. None where it asks for nothing."""

    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    max_new_tokens: _Count | None = None
    min_new_tokens: _Count | None = None
    min_length: _Count | None = None
    """Of the prompt and the answer together."""
    stop_strings: tuple[str, ...] | None = None
    suppress_tokens: _Tokens | None = None
    begin_suppress_tokens: _Tokens | None = None
    bad_words_ids: tuple[_Tokens, ...] | None = None
    sequence_bias: tuple[tuple[_Tokens, _Bias], ...] | None = None
    no_repeat_ngram_size: _Count | None = None


_INHERITED = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
}
"""For each option that the model may give a default, the field of `SamplingDefaults` that holds it."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `Engine.generate`, checked, with defaults for those that were left out."""

    max_tokens: int | None = option(
        None, "Most new tokens. Default: the model's own, or else the context that is left."
    )
    min_tokens: int = option(0, "No end token comes before so many others.", server_field="min_tokens")
    ignore_eos: bool = option(False, "Go on past end tokens.", server_field="ignore_eos")
    temperature: float = option(0.0, f"0 is greedy. {_MODELS_OWN}", high=1e6, server_field="temperature")
    top_k: int = option(0, f"Keep the K likeliest tokens. {_MODELS_OWN}", server_field="top_k")
    top_p: float = option(
        1.0, f"Keep the likeliest tokens that together reach P. {_MODELS_OWN}", high=1, server_field="top_p"
    )
    min_p: float = option(
        0.0,
        f"Keep the tokens at least P times as likely as the best. {_MODELS_OWN}",
        high=1,
        server_field="min_p",
    )
    repetition_penalty: float = option(
        1.0,
        f"Above 1, discourage tokens of the prompt and the answer. {_MODELS_OWN}",
        low=0.001,
        high=1000,
        server_field="repetition_penalty",
    )
    presence_penalty: float = option(
        0.0,
        "Lower the logit of each token in the answer by this.",
        low=-2,
        high=2,
        server_field="presence_penalty",
    )
    frequency_penalty: float = option(
        0.0,
        "Lower a token's logit by this for each time that it is in the answer.",
        low=-2,
        high=2,
        server_field="frequency_penalty",
    )
    seed: int | None = option(
        None, "The same seed gives the same text.", low=-(2**63), high=2**64 - 1, server_field="seed"
    )
    choice: int = option(0, "Which of several samples of one seed this is.", high=2**31)
    logit_bias: Mapping[int, float] | None = option(
        None, "Add to a token's logit.", expected="a dict from token id to bias", syntax="biases"
    )
    stop: Sequence[str] = option(
        (), "End the answer before this text.", expected="a string or a list of strings"
    )
    speculate: Speculate = option(
        "auto",
        "Which drafter proposes tokens.",
        expected="auto, off or the name of a drafter",
        flag_choices=("auto", "off", "draft", "head", "lookup", "prediction"),
        server_field="speculate",
    )
    draft_tokens: int | None = option(
        None,
        "Draft tokens in each round. Default: the planner chooses.",
        high=MAX_DRAFT_TOKENS,
        server_field="draft_tokens",
    )
    prediction: str | None = option(None, "Text that the answer will resemble.", syntax="file contents")
    suffix: str | None = option(
        None, "Text after the answer. The model fills in the middle.", syntax="file contents"
    )
    context_files: Sequence[Mapping[str, str]] | None = option(
        None,
        "Other files that the model reads before it fills in the middle.",
        expected='a list of dicts such as {"filename": "a.py", "text": "..."}',
        syntax="json",
    )
    token_healing: bool | None = option(
        None,
        "A prompt that ends inside a word goes on with that word. Default: on with a suffix.",
        server_field="token_healing",
    )
    timeout: float | None = option(None, "End a request after this many seconds.", high=1e9)
    logprobs: int | None = option(
        None, "Give each token's log probability, and those of the N likeliest.", high=MAX_LOGPROBS
    )
    prompt_logprobs: int | None = option(
        None, "Give such log probabilities for the tokens of the prompt.", high=MAX_LOGPROBS
    )
    json_schema: Mapping[str, Any] | str | None = option(
        None, "The answer follows this schema.", expected="a dict or JSON text", syntax="json"
    )
    regex: str | None = option(None, "The answer matches this expression.", server_field="regex")
    grammar: str | None = option(
        None, "The answer follows this grammar.", syntax="lark", server_field="grammar"
    )
    tools: Sequence[Mapping[str, Any]] | None = option(
        None, "The tools that the model may call.", expected="a list of tool descriptions", syntax="json"
    )
    tool_choice: str = option(
        "auto",
        "auto, none, required, or the name of a tool.",
        expected='"auto", "none", "required" or the name of a tool',
    )
    parallel_tool_calls: bool = option(True, "Allow several calls in one answer.")
    reasoning_effort: str | None = option(
        None, f"How much the model reasons. {_MODELS_OWN}", choices=REASONING_EFFORTS
    )
    reasoning_budget: int | None = option(
        None, "Most tokens of reasoning before the answer.", high=2**31, server_field="reasoning_budget"
    )
    continue_final_message: bool = option(False, "Go on with the last message's text.")
    template_args: Mapping[str, Any] | None = option(
        None, "More variables for the chat template.", syntax="json", server_field="chat_template_kwargs"
    )
    cache_key: str | None = option(
        None,
        "Share cached prefixes and earlier answers only within this key.",
        server_field="prompt_cache_key",
    )
    anonymous: bool = option(
        False, "Strangers may share this cache key: reuse only whole messages, and no earlier answer."
    )
    group: str | None = option(None, "Requests with the same name share one group's part of the engine.")
    predicted: "Prediction | None" = None
    """`prediction` in the target's tokens. Request validation fills it in."""
    model_defaults: SamplingDefaults = SamplingDefaults()
    """The model's generation config, for those of its fields that are no options, such as suppress_tokens."""

    @classmethod
    def resolve(cls, given: "RequestOptions", defaults: SamplingDefaults) -> "Options":
        """Fill what the caller left out from the model's generation config."""
        known = declared_options(Options)
        if unknown := sorted(given.keys() - known.keys()):
            raise InvalidRequest(f"There is no option {unknown[0]!r}. The options are {', '.join(known)}.")
        values: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        inherited = {name: getattr(defaults, field) for name, field in _INHERITED.items()}
        inherited = {name: value for name, value in inherited.items() if value is not None}
        if defaults.do_sample or values.keys() & {"temperature", "top_k", "top_p", "min_p"}:
            inherited.setdefault("temperature", 1.0)
        else:
            inherited["temperature"] = 0.0
        if isinstance(values.get("stop"), str):
            values["stop"] = (values["stop"],)
        if "min_tokens" in values:
            defaults = dataclasses.replace(defaults, min_length=None)
        options = cls(**_with_lengths_in_order(inherited, values) | values, model_defaults=defaults)
        if defaults.stop_strings and not options.ignore_eos:
            # They mark the end of a text as its end tokens do, so a request's own do not replace them.
            options = dataclasses.replace(options, stop=(*options.stop, *defaults.stop_strings))
        return options

    @property
    def greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE or self.top_k == 1

    def __post_init__(self) -> None:
        check_options(self)
        if self.max_tokens is not None:
            check_number("min_tokens", self.min_tokens, 0, self.max_tokens, whole=True)
        self._check_stop()
        self._check_prediction()
        self._check_infill()
        for token, bias in (self.logit_bias or {}).items():
            check_number("A token id in logit_bias", token, 0, whole=True, required=True)
            check_number("A value in logit_bias", bias, -100, 100, required=True)
        if self.speculate == "off" and self.draft_tokens:
            raise InvalidRequest('draft_tokens has no use with speculate="off". Leave one of them out.')
        if self.tool_choice not in ("auto", "none") and not self.tools:
            raise InvalidRequest("tool_choice demands a call, but there are no tools. Give some.")
        if sum(rule is not None for rule in (self.json_schema, self.regex, self.grammar)) > 1:
            raise InvalidRequest("Give only one of json_schema, regex and grammar.")

    def _check_prediction(self) -> None:
        text = self.prediction or ""
        if len(text) > MAX_PREDICTION_CHARACTERS:
            raise InvalidRequest(
                f"prediction has {len(text)} characters. Give at most {MAX_PREDICTION_CHARACTERS}."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(
                f"prediction holds the lone surrogate {text[error.start]!a}. Check its source's encoding."
            ) from error

    @property
    def has_grammar(self) -> bool:
        return not (self.json_schema is self.regex is self.grammar is None)

    def _check_infill(self) -> None:
        if self.context_files and self.suffix is None:
            raise InvalidRequest('context_files is for fill-in-the-middle. Give a suffix too, or suffix="".')
        for index, file in enumerate(self.context_files or ()):
            is_file = isinstance(file, Mapping) and {"text"} <= file.keys() <= {"text", "filename"}
            if not (is_file and all(isinstance(value, str) for value in file.values())):
                raise InvalidRequest(
                    f"context_files[{index}] must have a text and may have a filename, as strings."
                )
        if self.token_healing and self.has_grammar:
            raise InvalidRequest(
                "token_healing and a json_schema, regex or grammar exclude each other. Give one."
            )

    def _check_stop(self) -> None:
        if len(self.stop) > MAX_STOP_STRINGS + len(self.model_defaults.stop_strings or ()):
            raise InvalidRequest(f"stop has {len(self.stop)} strings. Give at most {MAX_STOP_STRINGS}.")
        if not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in self.stop):
            raise InvalidRequest(f"Each entry of stop must be a string of 1 to {MAX_STOP_LENGTH} characters.")


def _with_lengths_in_order(inherited: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Where the least length exceeds the most, the model's default gives way to the request's value."""
    values = {**inherited, **given}
    least = values.get("min_tokens")
    most = values.get("max_tokens")
    if not (isinstance(least, Integral) and isinstance(most, Integral)) or int(least) <= int(most):
        return inherited
    return inherited | ({"max_tokens": least} if "min_tokens" in given else {"min_tokens": max(int(most), 0)})


class RequestOptions(TypedDict, total=False):
    """The keywords of `Engine.generate`, where None is the default. tools/keywords.py writes this list."""

    max_tokens: int | None
    min_tokens: int | None
    ignore_eos: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    choice: int | None
    logit_bias: Mapping[int, float] | None
    stop: Sequence[str] | None
    speculate: Speculate | None
    draft_tokens: int | None
    prediction: str | None
    suffix: str | None
    context_files: Sequence[Mapping[str, str]] | None
    token_healing: bool | None
    timeout: float | None
    logprobs: int | None
    prompt_logprobs: int | None
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    reasoning_budget: int | None
    continue_final_message: bool | None
    template_args: Mapping[str, Any] | None
    cache_key: str | None
    anonymous: bool | None
    group: str | None
