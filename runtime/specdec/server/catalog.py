"""The bundles that a server offers, and each one's share of the memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from specdec.bundle import Manifest
from specdec.engine import Engine
from specdec.engine.loading import memory_needs, open_bundle
from specdec.engine.sizing import FREE_MEMORY_SHARE, MemoryNeeds
from specdec.errors import InvalidRequest
from specdec.settings import EngineSettings


class Listing(NamedTuple):
    """One model, as the operator gives it."""

    bundle: str
    name: str | None = None
    """By default, the target's own."""
    aliases: tuple[str, ...] = ()
    load: Mapping[str, Any] = {}
    """Arguments for `Engine.load`."""


@dataclass(frozen=True)
class Source:
    """One model, ready to be loaded. A source that is not equal to the last one replaces it."""

    name: str
    bundle: str
    load: Mapping[str, Any]
    manifest: Manifest
    aliases: tuple[str, ...] = field(default=(), compare=False)
    cache_limit: int | None = field(default=None, compare=False)
    """Its `memory_limit`, where the server chose that."""
    memory: int = field(default=0, compare=False)
    """What it takes of the server's budget while it is loaded."""

    def open(self) -> Engine:
        limit: dict[str, Any] = {"memory_limit": self.cache_limit} if self.cache_limit else {}
        return Engine.load(self.bundle, **self.load, **limit)


class Catalog(NamedTuple):
    sources: list[Source]
    """The first serves the requests that name no model."""
    memory: int
    """The budget for all that are loaded."""


def read_catalog(
    listings: Sequence[Listing], aliases: Sequence[str], memory: int | None, is_bounded: bool
) -> Catalog:
    """Check every bundle, and load none. Without `memory`, the budget is most of what is free now.

    Unless it `is_bounded`, a lone model sizes its cache as it would in the library. `aliases` are written
    ALIAS=MODEL, or ALIAS alone for the first model.
    """
    settings = [EngineSettings(**listing.load) for listing in listings]
    bundles = [open_bundle(listing.bundle, own) for listing, own in zip(listings, settings, strict=True)]
    needs = list(map(memory_needs, bundles, settings))
    memory = memory or int(FREE_MEMORY_SHARE * min(each.available for each in needs))
    share = (memory - sum(each.models for each in needs)) // len(needs)
    sources = []
    for listing, own, bundle, need in zip(listings, settings, bundles, needs, strict=True):
        name = bundle.manifest.target.source if listing.name is None else listing.name
        limit = own.memory_limit
        if is_bounded or len(listings) > 1:
            chosen = None if limit else _memory_limit(need, memory, share)
            taken = (limit or chosen or 0) + need.models * need.on_host
            if taken > memory or need.models >= memory:
                raise InvalidRequest(
                    f"The model {name!r} needs over {max(taken, need.models) / 1e9:.2f} GB, and the server "
                    f"has {memory / 1e9:.2f} GB for all. Raise --total-memory, or lower its memory limit."
                )
        else:  # a GPU's cache takes what is free at once, and the host's only as it fills
            chosen, taken = None, min(memory, need.models if need.on_host else limit or memory)
        load = {name: value for name, value in listing.load.items() if value is not None}
        sources.append(Source(name, listing.bundle, load, bundle.manifest, listing.aliases, chosen, taken))
    sources = _with_aliases(sources, aliases)
    check_names([name for source in sources for name in (source.name, *source.aliases)])
    return Catalog(sources, memory)


def _with_aliases(sources: list[Source], aliases: Sequence[str]) -> list[Source]:
    names = [source.name for source in sources]
    for text in aliases:
        alias, _, name = text.partition("=")
        if name and name not in names:
            raise InvalidRequest(f"The alias {alias!r} is for {name!r}, which is none of the models {names}.")
        index = names.index(name) if name else 0
        sources[index] = replace(sources[index], aliases=(*sources[index].aliases, alias))
    return sources


def _memory_limit(need: MemoryNeeds, memory: int, share: int) -> int:
    """The cache gets an equal share of what all weights leave, so that all models fit at once.

    Where that holds no whole context, it gets more, up to half of what its own weights leave.
    """
    cache = max(1, share, min(need.context, (memory - need.models) // 2))
    return cache if need.on_host else need.models + cache


def check_names(names: list[str]) -> None:
    if "" in names:
        raise InvalidRequest("A model's name or alias is empty. Give a name, or leave the option out.")
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InvalidRequest(f"Two models or aliases are named {twice!r}. Give each model a name of its own.")
