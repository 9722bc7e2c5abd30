"""From the providers and precisions that a user names to the list of graphs."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import cast, get_args

from specdec.backend import PROVIDERS
from specdec.bundle import Precision, ProviderName
from specdec.errors import BundleError
from specdec_export.plan.builds import ABILITIES, Build, Quantization

log = logging.getLogger("specdec.export")


def plan_builds(
    providers: str | Sequence[str], precision: str | Sequence[str], draft_precision: str | Sequence[str]
) -> tuple[tuple[Build, ...], tuple[Build, ...]]:
    """The target's builds and the draft's, one for each provider."""
    choices = _parse(precision), _parse(draft_precision)
    named = [provider for choice in choices for provider in choice if provider]
    chosen = [_provider(name) for name in _listed(providers)]
    if not chosen:
        chosen = ["cpu", *named] if PROVIDERS["cuda"].why_unavailable() else ["cpu", "cuda", *named]
    for provider in named:
        if provider not in chosen:
            raise BundleError(
                f"A precision is given for {provider}, which is not exported. Add --provider {provider}."
            )
    target, draft = (
        tuple(_build(provider, choice, is_draft) for provider in dict.fromkeys(chosen))
        for choice, is_draft in zip(choices, (False, True), strict=True)
    )
    return target, draft


def suit_checkpoint(builds: Sequence[Build], source: Quantization | None, name: str) -> tuple[Build, ...]:
    """Give a quantised checkpoint quantised graphs by default, and say what becomes of its weights."""
    if source is None:
        return tuple(builds)
    suited = tuple(_suit(replace(build, source=source)) for build in builds)
    for build in suited:
        level, fate = _fate(build, source)
        log.log(level, "The %s weights of %r are %s in the %s graph.", source.name, name, fate, build.name)
    return suited


def _suit(build: Build) -> Build:
    """4 bits if they hold the checkpoint's values, and else 8, to which rounding again costs little."""
    if not build.by_default:
        return build
    if (narrow := replace(build, precision="int4")).keeps_values:
        return narrow
    return replace(build, precision="int8" if "int8" in build.abilities.precisions else "fp8")


def _fate(build: Build, source: Quantization) -> tuple[int, str]:
    if not build.quantized:
        return logging.INFO, "expanded to floats"
    if build.keeps_values:
        return logging.INFO, "kept as they are"
    merged = "merged with the adapter and " if source.adapted else ""
    # Errors in a draft cost only speed, and those of 8 bits are small beside the checkpoint's own.
    level = logging.WARNING if build.bits == 4 and not build.is_draft else logging.INFO
    return level, f"{merged}rounded again, at a cost that the self-check shows,"


def _build(provider: ProviderName, choice: dict[ProviderName | None, Precision], is_draft: bool) -> Build:
    supported = ABILITIES[provider].precisions
    asked = choice.get(provider) or choice.get(None)
    if is_draft and not asked and (coarse := ABILITIES[provider].draft_precision):
        return Build(provider, coarse, is_draft, tentative=True)
    precision = asked or supported[0]
    if precision not in supported:
        flag = "--draft-precision" if is_draft else "--precision"
        raise BundleError(
            f"The {provider} provider does not run {precision}; it runs {', '.join(supported)}. "
            f"Pass, say, {flag} {provider}={supported[0]}."
        )
    return Build(provider, precision, is_draft, by_default=not asked)


def _parse(specs: str | Sequence[str]) -> dict[ProviderName | None, Precision]:
    """["int8", "cuda=fp16"] -> {None: "int8", "cuda": "fp16"}."""
    choice: dict[ProviderName | None, Precision] = {}
    for spec in _listed(specs):
        name, equals, precision = spec.rpartition("=")
        if precision not in get_args(Precision):
            raise BundleError(
                f"{precision!r} is not a precision. Take one of {', '.join(get_args(Precision))}."
            )
        provider = _provider(name) if equals else None
        if choice.setdefault(provider, cast(Precision, precision)) != precision:
            raise BundleError(
                f"Both {choice[provider]} and {precision} are asked for, and a bundle has one precision for "
                "each provider. Write PROVIDER=PRECISION, or export twice."
            )
    return choice


def _provider(name: str) -> ProviderName:
    if name not in ABILITIES:
        raise BundleError(f"{name!r} is not a provider. Take one of {', '.join(ABILITIES)}.")
    return name


def _listed(value: str | Sequence[str]) -> Sequence[str]:
    return [value] if isinstance(value, str) else value
