"""The drafters, one file each, and the one place where they are registered."""

from collections.abc import Callable
from typing import NamedTuple

from specdec.core.kv_cache_manager import KVCacheManager
from specdec.model import Model
from specdec.speculation.drafters.draft_model import DraftModelDrafter
from specdec.speculation.drafters.forced import GrammarDrafter
from specdec.speculation.drafters.lookup import LookupDrafter
from specdec.speculation.drafters.retokenized import RetokenizedDrafter
from specdec.speculation.proposal import Drafter
from specdec.text import Tokenizer


class Resources(NamedTuple):
    """What an engine has for its drafters."""

    cache: KVCacheManager
    draft_model: Model | None = None
    tokenizers: tuple[Tokenizer, Tokenizer] | None = None
    """The draft model's and the target's, if they differ."""


def _draft_model(resources: Resources) -> Drafter | None:
    cache, model, tokenizers = resources
    if model is None:
        return None
    return RetokenizedDrafter(model, cache, *tokenizers) if tokenizers else DraftModelDrafter(model, cache)


DRAFTERS: dict[str, Callable[[Resources], Drafter | None]] = {
    "grammar": lambda _: GrammarDrafter(),
    "lookup": lambda _: LookupDrafter(),
    "draft": _draft_model,
}
"""By the name that `speculate=` takes, which is also their offers' origin. None: the bundle has none."""


def make_drafters(resources: Resources) -> dict[str, Drafter]:
    return {name: drafter for name, make in DRAFTERS.items() if (drafter := make(resources))}
