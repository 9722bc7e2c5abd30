"""From the providers and precisions that a user names to the list of graphs."""

from collections.abc import Sequence
from typing import cast, get_args

from specdec.backend import PROVIDERS
from specdec.bundle import Precision, ProviderName
from specdec.errors import BundleError
from specdec_export.plan.builds import ABILITIES, Build


def plan_builds(
    providers: str | Sequence[str], precision: str | Sequence[str], draft_precision: str | Sequence[str]
) -> tuple[tuple[Build, ...], tuple[Build, ...]]:
    """The target's builds and the draft's, one for each provider."""
    choices = _parse(precision), _parse(draft_precision)
    named = [provider for choice in choices for provider in choice if provider]
    chosen = [_provider(name) for name in _listed(providers)]
    if not chosen:
        chosen = ["cpu", *named] if PROVIDERS["cuda"].obstacle() else ["cpu", "cuda", *named]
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
    return Build(provider, precision, is_draft)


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
