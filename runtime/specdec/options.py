"""The options of one request. They validate themselves."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from specdec.errors import InvalidRequest

if TYPE_CHECKING:
    from specdec.tokenizer.prediction import Prediction

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
"""Text to complete as it is, chat messages, or token ids."""

Speculate = Literal["auto", "off", "draft", "lookup"] | str
"""Or the name of any other drafter."""

REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

MAX_DRAFT_TOKENS = 31
MAX_LOGPROBS = 20
MAX_PREDICTION_CHARACTERS = 1 << 18
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MIN_TEMPERATURE = 1e-6
"""Below this, decoding is greedy: dividing by it would overflow."""


@dataclass(frozen=True)
class SamplingDefaults:
    """What the target's generation_config.json says. None where it is silent."""

    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


class RequestOptions(TypedDict, total=False):
    """The keyword arguments of `Engine.generate` and its kin. docs/python.md explains each."""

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
    logit_bias: Mapping[int, float] | None
    seed: int | None
    choice: int
    stop: str | Sequence[str] | None
    speculate: Speculate
    draft_tokens: int | None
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
    group: str | None
    prediction: str | None


@dataclass(frozen=True)
class Options:
    """A request's options with every gap filled."""

    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    choice: int = 0
    stop: Sequence[str] = ()
    speculate: Speculate = "auto"
    draft_tokens: int | None = None
    timeout: float | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    grammar: str | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    continue_final_message: bool = False
    template_args: Mapping[str, Any] | None = None
    cache_key: str | None = None
    group: str | None = None
    prediction: str | None = None
    predicted: "Prediction | None" = None
    """`prediction` in the target's tokens. Request validation fills it in."""

    @classmethod
    def resolve(cls, given: RequestOptions, defaults: SamplingDefaults) -> "Options":
        """Fill what the caller left out from the model's generation config."""
        if unknown := sorted(given.keys() - RequestOptions.__annotations__.keys()):
            known = ", ".join(RequestOptions.__annotations__)
            raise InvalidRequest(f"There is no option {unknown[0]!r}. The options are {known}.")
        values: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        inherited = {name: value for name, value in dataclasses.asdict(defaults).items() if value is not None}
        if inherited.pop("do_sample") or values.keys() & {"temperature", "top_k", "top_p", "min_p"}:
            inherited.setdefault("temperature", 1.0)
        else:
            inherited["temperature"] = 0.0
        if isinstance(values.get("stop"), str):
            values["stop"] = (values["stop"],)
        return cls(**inherited | values)

    @property
    def greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE or self.top_k == 1

    def __post_init__(self) -> None:
        check_number("max_tokens", self.max_tokens, 0, whole=True)
        most = math.inf if self.max_tokens is None else self.max_tokens
        check_number("min_tokens", self.min_tokens, 0, most, whole=True)
        check_number("prompt_logprobs", self.prompt_logprobs, 0, MAX_LOGPROBS, whole=True)
        check_number("temperature", self.temperature, 0, 1e6)
        check_number("top_k", self.top_k, 0, whole=True)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("seed", self.seed, -(2**63), 2**64 - 1, whole=True)
        check_number("choice", self.choice, 0, 2**31, whole=True)
        check_number("draft_tokens", self.draft_tokens, 0, MAX_DRAFT_TOKENS, whole=True)
        check_number("timeout", self.timeout, 0, 1e9)
        check_number("logprobs", self.logprobs, 0, MAX_LOGPROBS, whole=True)
        check_number("reasoning_budget", self.reasoning_budget, 0, 2**31, whole=True)
        self._check_types()
        if self.reasoning_effort not in (None, *REASONING_EFFORTS):
            known = ", ".join(REASONING_EFFORTS)
            raise InvalidRequest(
                f"reasoning_effort must be one of {known}, not {self.reasoning_effort!r:.40}."
            )
        self._check_stop()
        self._check_prediction()
        for token, bias in (self.logit_bias or {}).items():
            check_number("A token id in logit_bias", token, 0, whole=True, required=True)
            check_number("A value in logit_bias", bias, -100, 100, required=True)
        if self.speculate == "off" and self.draft_tokens:
            raise InvalidRequest('draft_tokens has no use with speculate="off". Leave one of them out.')
        if self.tool_choice not in ("auto", "none") and not self.tools:
            raise InvalidRequest("tool_choice demands a call, but there are no tools. Give some.")
        if sum(rule is not None for rule in (self.json_schema, self.regex, self.grammar)) > 1:
            raise InvalidRequest("Give only one of json_schema, regex and grammar.")

    def _check_types(self) -> None:
        expected: dict[str, tuple[tuple[type, ...], str]] = {
            "ignore_eos": ((bool,), "True or False"),
            "logit_bias": ((Mapping,), "a dict from token id to bias"),
            "stop": ((list, tuple), "a string or a list of strings"),
            "json_schema": ((Mapping, str), "a dict or JSON text"),
            "regex": ((str,), "a string"),
            "grammar": ((str,), "a string"),
            "tools": ((list, tuple), "a list of tool descriptions"),
            "tool_choice": ((str,), '"auto", "none", "required" or the name of a tool'),
            "parallel_tool_calls": ((bool,), "True or False"),
            "continue_final_message": ((bool,), "True or False"),
            "template_args": ((Mapping,), "a dict"),
            "cache_key": ((str,), "a string"),
            "speculate": ((str,), "auto, off or the name of a drafter"),
            "group": ((str,), "a string"),
            "prediction": ((str,), "a string"),
        }
        for name, (kinds, description) in expected.items():
            value = getattr(self, name)
            if value is not None and not isinstance(value, kinds):
                raise InvalidRequest(f"{name} must be {description}, not {type(value).__name__}.")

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

    def _check_stop(self) -> None:
        if len(self.stop) > MAX_STOP_STRINGS:
            raise InvalidRequest(f"stop has {len(self.stop)} strings. Give at most {MAX_STOP_STRINGS}.")
        if not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in self.stop):
            raise InvalidRequest(f"Each entry of stop must be a string of 1 to {MAX_STOP_LENGTH} characters.")


def check_number(
    name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False, required: bool = False
) -> None:
    """Refuse a value that is not a number from `low` to `high`. None passes unless `required`."""
    if value is None and not required:
        return
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        kind = "a whole number" if whole else "a number"
        bounds = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        shown = "one so long" if isinstance(value, int) and value.bit_length() > 128 else f"{value!r:.40}"
        raise InvalidRequest(f"{name} must be {kind} {bounds}, not {shown}.")
