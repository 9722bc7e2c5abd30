"""From a bundle's entry to a model that is ready to run."""

import logging

from specdec.backend.decoder import Decoder
from specdec.backend.kernels import Kernel, KernelUnavailable, find_kernel, is_width_invariant, uses_kernel
from specdec.backend.loaded import LoadedModel
from specdec.backend.probe import settle_padding
from specdec.backend.providers import Provider, pick_variant
from specdec.backend.session import model_name, open_session, translate
from specdec.backend.settings import LoadSettings, Role
from specdec.backend.stock import load_stock_decoder
from specdec.bundle import Bundle, ModelEntry, Variant
from specdec.outline import read_outline

logger = logging.getLogger(__name__)


def load_decoder(
    bundle: Bundle, entry: ModelEntry, provider: Provider, settings: LoadSettings, role: Role
) -> LoadedModel:
    variant = pick_variant(entry, provider)
    load = load_stock_decoder if variant.kind == "stock" else _load_exported
    model: LoadedModel = load(bundle, entry, variant, provider, settings, role)
    # A draft's rounding changes only how many guesses are accepted, never the text.
    if settings.reproducible and role == "target":
        settle_padding(model, bundle.files_of(variant), settings)
        if model.reproducible:
            logger.debug("The %s gives the same scores with %s.", model.name, model.padding)
        else:
            logger.warning("The %s rounds differently from pass to pass: a text may not repeat.", model.name)
    return model


def _load_exported(
    bundle: Bundle,
    entry: ModelEntry,
    variant: Variant,
    provider: Provider,
    settings: LoadSettings,
    role: Role,
) -> Decoder:
    name = model_name(entry, variant, role)
    # A standard graph works out shapes on the host, which a captured graph cannot do.
    capture = settings.graph_capture and provider.capture_option is not None and variant.kind == "fused"
    outline = read_outline(bundle.path(variant.graph))
    kernel = _kernel_for(name) if uses_kernel(outline) else None
    session = open_session(
        bundle, entry, variant, outline, provider, settings, role, capture=capture, kernel=kernel
    )
    try:
        decoder = Decoder(session, name, entry, variant, provider, settings, capture)
    except Exception as error:  # no room for the cache, most likely
        raise translate(error, name, provider, "load") from error
    if kernel:
        decoder.kernel, decoder.width_invariant = kernel.variant, is_width_invariant(outline)
    return decoder


def _kernel_for(name: str) -> Kernel | None:
    try:
        return find_kernel()
    except KernelUnavailable as cause:
        logger.warning("The %s runs more slowly, without specdec's CPU kernel: %s", name, cause)
        return None
