"""The fields of transformers' `GenerationConfig`: each is honoured, cannot change the text, or is refused."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import msgspec

from specdec.errors import InvalidRequest
from specdec.options import MAX_SEQUENCE_BIAS, Options, SamplingDefaults

MAX_SETTINGS_BYTES = 2 << 20
"""Of the honoured fields as JSON. They go into the manifest, whose size has a limit."""

HONOURED = frozenset(field.name for field in dataclasses.fields(SamplingDefaults)) | {"eos_token_id"}

NO_EFFECT = frozenset(
    {
        # Labels, and ids that only pad a batch or begin an empty prompt.
        *("transformers_version", "_from_model_config", "_commit_hash", "_name_or_path"),
        *("bos_token_id", "pad_token_id", "decoder_start_token_id"),
        # How transformers computes the text.
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "return_legacy_cache"),
        *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
        *("attn_implementation", "trust_remote_code", "low_memory"),
        # Its own speculative decoding, which is exact.
        *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "use_mtp"),
        *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
        *("target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size", "speculation_type"),
        # What a call returns beside one text.
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
        *("return_dict_in_generate", "num_return_sequences"),
        # Only beam search reads these, and `num_beams` is refused.
        *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty"),
        # These change no probability. A logit that is not a number fails its request.
        *("renormalize_logits", "remove_invalid_values"),
        # A bound on the prompt and the answer together. Old releases wrote 20 by default, and many models
        # give less than their context, so as a limit it would refuse prompts that the model can read.
        "max_length",
    }
)

REFUSED: Mapping[str, str] = {
    "num_beams": "beam search",
    "constraints": "constrained beam search",
    "force_words_ids": "constrained beam search",
    "penalty_alpha": "contrastive search",
    "dola_layers": "DoLa decoding",
    "guidance_scale": "classifier-free guidance",
    "typical_p": "typical sampling",
    "epsilon_cutoff": "epsilon sampling",
    "eta_cutoff": "eta sampling",
    "top_h": "top-H sampling",
    "encoder_repetition_penalty": "a reward for the prompt's tokens",
    "encoder_no_repeat_ngram_size": "a ban on the prompt's n-grams",
    "exponential_decay_length_penalty": "a growing reward for the end token",
    "forced_bos_token_id": "a forced first token",
    "force_bos_token_to_be_generated": "a forced first token",
    "forced_eos_token_id": "a forced last token",
    "forced_decoder_ids": "forced tokens",
    "token_healing": "token healing",
    "watermarking_config": "a watermark",
    "assistant_ensemble_weight": "inexact speculative decoding",
    "max_time": "a text whose length depends on the machine's speed",
}
"""Each with the feature that it asks for."""

_NEUTRAL: Mapping[str, Any] = {
    **dict.fromkeys(("num_beams", "guidance_scale", "typical_p", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("penalty_alpha", "epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "no_repeat_ngram_size", "min_length"), 0),
    **dict.fromkeys(("token_healing", "force_bos_token_to_be_generated"), False),
    "assistant_ensemble_weight": 1,
    "top_k": -1,  # vLLM's way to turn it off
}
"""The value with which a field asks for nothing, besides null and an empty list or object."""

_FILLER = {"do_sample": False, "temperature": 1, "top_k": 50, "top_p": 1, "repetition_penalty": 1}
"""What transformers has written into many a config.json by default."""


def generation_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """The generation settings in a file that also holds other things, as config.json does."""
    return {
        name: value
        for name, value in _without_neutral(config).items()
        if (name in HONOURED or name in REFUSED) and value != _FILLER.get(name)
    }


def read_defaults(config: Mapping[str, Any]) -> SamplingDefaults:
    """Return the honoured fields. Raises InvalidRequest for any other field that could change the text."""
    given = _without_neutral(config)
    for name, value in given.items():
        if name in REFUSED:
            raise InvalidRequest(
                f"{name} is {value!r:.40}, which asks for {REFUSED[name]}. specdec cannot honour that. "
                "To do without it, remove the field in a local copy of the model."
            )
        if name not in HONOURED and name not in NO_EFFECT:
            raise InvalidRequest(
                f"the field {name!r:.60} is unknown, so specdec cannot tell how it changes the text. "
                "To do without it, remove the field in a local copy of the model."
            )
    given["do_sample"] = bool(given.get("do_sample"))
    if isinstance(given.get("stop_strings"), str):
        given["stop_strings"] = [given["stop_strings"]]
    if "min_new_tokens" in given:  # it overrules min_length, even when it is 0
        given.pop("min_length", None)
        given["min_new_tokens"] = given["min_new_tokens"] or None
    given |= _token_sequences(given)
    try:
        defaults = msgspec.convert(_without_neutral(given), SamplingDefaults)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"a value is of the wrong kind: {error}. Correct it.") from error
    Options.resolve({}, dataclasses.replace(defaults, do_sample=True))
    if len(json.dumps(dataclasses.asdict(defaults), indent=2)) > MAX_SETTINGS_BYTES:
        raise InvalidRequest(f"the lists of tokens take over {MAX_SETTINGS_BYTES >> 20} MB. Shorten them.")
    return defaults


def _without_neutral(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if value not in (None, [], {}, _NEUTRAL.get(name))}


def _token_sequences(given: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return `bad_words_ids` and `sequence_bias` as transformers applies them, and with finite biases."""
    try:
        words = msgspec.convert(given.get("bad_words_ids", []), list[tuple[int, ...]])
        pairs = msgspec.convert(given.get("sequence_bias", []), list[tuple[tuple[int, ...], float]])
    except msgspec.ValidationError as error:
        raise InvalidRequest(
            "bad_words_ids must be a list like [[5, 6]], and sequence_bias one like [[[5, 6], -2.0]]."
        ) from error
    end = given.get("eos_token_id")
    ends = [(token,) for token in (end if isinstance(end, list) else [end])]
    words = [word for word in words if word not in ends]  # an end token alone is never a bad word
    biases = dict(pairs)  # of two biases for one sequence, the later counts
    bans = [sequence for sequence, bias in biases.items() if bias < -MAX_SEQUENCE_BIAS]
    for sequence in bans:
        del biases[sequence]
    return {"bad_words_ids": words + bans, "sequence_bias": list(biases.items())}
