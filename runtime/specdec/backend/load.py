"""From a bundle's entry to a model that is ready to run."""

import importlib
import logging
from typing import Protocol

from specdec.backend.decoder import Decoder
from specdec.backend.probe import settle_padding
from specdec.backend.providers import Provider, pick_variant
from specdec.backend.session import model_name, open_session, translate
from specdec.backend.settings import LoadSettings, Role
from specdec.bundle import Bundle, ModelEntry
from specdec.model import Model

logger = logging.getLogger(__name__)


class LoadedModel(Model, Protocol):
    reproducible: bool
    """Its scores were found to be the same to the bit at every width."""

    def close(self) -> None: ...


def load_decoder(
    bundle: Bundle, entry: ModelEntry, provider: Provider, settings: LoadSettings, role: Role
) -> LoadedModel:
    variant = pick_variant(entry, provider)
    if variant.kind == "stock":
        stock = importlib.import_module("specdec.backend.stock")
        model: LoadedModel = stock.load_stock_decoder(bundle, entry, variant, provider, settings, role)
        return model

    name = model_name(entry, variant, role)
    # A standard graph works out shapes on the host, which a captured graph cannot do.
    capture = settings.graph_capture and provider.capture_option is not None and variant.kind == "fused"
    session = open_session(bundle, entry, variant, provider, settings, role, capture=capture)
    try:
        decoder = Decoder(session, name, entry, variant, provider, settings, capture)
    except Exception as error:  # no room for the cache, most likely
        raise translate(error, name, provider, "load") from error
    # A draft's rounding changes only how many guesses are accepted, never the text.
    if settings.reproducible and role == "target":
        settle_padding(decoder, bundle.files_of(variant), settings)
        if decoder.reproducible:
            logger.info("The %s gives the same scores with %s.", name, decoder.padding)
        else:
            logger.warning(
                "The %s rounds differently from pass to pass: a text may not repeat exactly.", name
            )
    return decoder
