"""Which providers have the operators that a model's parts need."""

from collections.abc import Collection

from specdec_export.trace.parts import Attention, Experts, Part, Recurrent

_WITH_EVERY_PART = ("cpu", "cuda")
_OF_CUDAS_EXPERTS = ("silu", "gelu_tanh")


def why_not_on(provider: str, parts: Collection[Part]) -> str | None:
    """Why these parts have no fused graph for the provider, or None if they have one."""
    mixtures = [part for part in parts if isinstance(part, Experts)]
    layers = [part for part in parts if isinstance(part, Attention)]
    if provider != "cpu" and any(layer.latent for layer in layers):
        return (
            f"its latent attention has a fused form for cpu, not {provider}, "
            "whose cache has keys and values of one size"
        )
    for part in mixtures if provider == "cuda" else ():
        if not part.experts[0].gated:
            return "experts without a gate have a fused form for cpu, not cuda"
        if not part.clamp and (activation := part.experts[0].activation) not in _OF_CUDAS_EXPERTS:
            return f"experts with {activation} have a fused form for cpu, not cuda"
    if provider in _WITH_EVERY_PART:
        return None
    needs = {
        "experts": bool(mixtures),
        "recurrent layers": any(isinstance(part, Recurrent) for part in parts),
        "attention sinks": any(layer.sinks for layer in layers),
        "chunks of attention": any(layer.chunk for layer in layers),
        "shared keys": any(layer.shares is not None for layer in layers),
        "caches of several shapes": len({(layer.kv_heads, layer.head_size) for layer in layers}) > 1,
    }
    need = next((name for name, is_needed in needs.items() if is_needed), None)
    return need and f"its {need} have a fused form for {' and '.join(_WITH_EVERY_PART)}, not {provider}"
