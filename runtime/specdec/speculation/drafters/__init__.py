"""The drafters, one file each, and the one place where they are registered."""

from collections.abc import Callable
from typing import NamedTuple

from specdec.core.kv_cache_manager import KVCacheManager
from specdec.model import Head, Model
from specdec.speculation.drafters.draft_model import DraftModelDrafter
from specdec.speculation.drafters.forced import GrammarDrafter
from specdec.speculation.drafters.head import head_drafter
from specdec.speculation.drafters.history import History
from specdec.speculation.drafters.lookup import LookupDrafter
from specdec.speculation.drafters.predicted import PredictionDrafter
from specdec.speculation.drafters.retokenized import RetokenizedDrafter
from specdec.speculation.proposal import Drafter
from specdec.tokenizer import Tokenizer


class Resources(NamedTuple):
    """What an engine has for its drafters."""

    cache: KVCacheManager
    draft_model: Model | None = None
    tokenizers: tuple[Tokenizer, Tokenizer] | None = None
    """The draft model's tokenizer and the target's, if they differ."""
    head: Head | None = None


def _draft_model(resources: Resources) -> Drafter | None:
    cache, model, tokenizers, _ = resources
    if model is None:
        return None
    return RetokenizedDrafter(model, cache, *tokenizers) if tokenizers else DraftModelDrafter(model, cache)


def _head(resources: Resources) -> Drafter | None:
    head = resources.head
    return head and head_drafter(head, resources.cache)


DRAFTERS: dict[str, Callable[[Resources], Drafter | None]] = {
    "grammar": lambda _: GrammarDrafter(),
    "prediction": lambda _: PredictionDrafter(),
    "draft": _draft_model,
    "head": _head,
    # With the prefix cache off, nothing of one request is kept for another.
    "lookup": lambda resources: LookupDrafter(History() if resources.cache.target.keeps_prefixes else None),
}
"""A factory for each name that `speculate=` takes, which is also the origin of that drafter's offers.

A factory returns None if the bundle lacks the model that its drafter needs. With `draft_tokens`, the
drafters take their turns in this order.
"""

FROM_REQUEST = ("grammar", "prediction")
"""The drafters that offer nothing unless the request brings a grammar or a prediction."""


def make_drafters(resources: Resources) -> dict[str, Drafter]:
    drafters = {name: make(resources) for name, make in DRAFTERS.items()}
    return {name: drafter for name, drafter in drafters.items() if drafter}
