"""What becomes of a field that a protocol does not declare.

Clients add fields with each release, and to refuse one would turn their update into an outage. So it is left
out, and named in a header. That would give a wrong answer for two kinds, which are refused: a misspelling of
a field of ours, and a field that is known to change the answer.
"""

import functools
import re
from collections.abc import Iterator

from specdec.declaration import declared_options
from specdec.options import Options

CHANGE_THE_ANSWER = frozenset(
    {
        # What the library or another of our routes takes.
        *declared_options(Options).keys() - {"timeout", "group", "cache_key", "anonymous"},
        *(
            "messages",
            "prompt",
            "input",
            "instructions",
            "system",
            "n",
            "echo",
            "top_logprobs",
            "response_format",
        ),
        *("max_completion_tokens", "max_output_tokens", "stop_sequences", "reasoning", "thinking", "text"),
        *("output_config", "output_format", "add_generation_prompt", "previous_response_id"),
        # OpenAI's and Anthropic's.
        *(
            "audio",
            "web_search_options",
            "moderation",
            "conversation",
            "container",
            "compaction",
            "resumption",
        ),
        # Those of vLLM, llama-server, Ollama and transformers.
        *(
            "guided_json",
            "guided_regex",
            "guided_choice",
            "guided_grammar",
            "structured_outputs",
            "chat_template",
        ),
        *("bad_words", "allowed_token_ids", "logits_processors", "truncate_prompt_tokens", "prompt_embeds"),
        *(
            "documents",
            "enable_thinking",
            "thinking_token_budget",
            "n_predict",
            "n_cmpl",
            "n_probs",
            "n_indent",
        ),
        *(
            "repeat_penalty",
            "top_a",
            "top_n_sigma",
            "tfs_z",
            "dynatemp_range",
            "dry_multiplier",
            "xtc_probability",
        ),
        *("lora", "options", "num_predict", "max_new_tokens", "max_length", "num_beams", "do_sample"),
        *("no_repeat_ngram_size", "input_prefix", "input_suffix", "input_extra"),
    }
)
"""At the top of a body. Each is refused on a route that does not take it."""

_SHORTEST_WITH_A_SLIP = 5
"""Among shorter names, too many that differ by a letter are other words: "mode" and "model"."""
_LONGEST_NAME = 48


def meant_field(name: str, known: frozenset[str]) -> str | None:
    """The one of `known` that `name` misspells: by its case, its separators, a plural, or one slip."""
    if len(name) > _LONGEST_NAME:
        return None
    spellings = _spellings(known)
    return next((spellings[variant] for variant in _variants(name) if variant in spellings), None)


@functools.cache
def _spellings(known: frozenset[str]) -> dict[str, str]:
    return {variant: name for name in sorted(known) for variant in _variants(name)}


def _variants(name: str) -> Iterator[str]:
    """Two names that are one slip apart are equal once each has lost at most one letter."""
    letters = re.sub("[-_ ]", "", name.lower())
    yield f"={letters.removesuffix('s')}"
    if len(letters) >= _SHORTEST_WITH_A_SLIP:
        yield letters
        yield from (letters[:place] + letters[place + 1 :] for place in range(len(letters)))
