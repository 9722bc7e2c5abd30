"""What an engine has to see images with, or why it has nothing."""

import contextlib
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specdec import backend
from specdec.backend.encoder import VisionEncoder
from specdec.backend.states.images import ImageInputs
from specdec.bundle import Bundle, ModelEntry
from specdec.bundle.vision import VisionEntry
from specdec.installing import extra_hint
from specdec.vision.prompt import PromptImages
from specdec.vision.reader import ImageReader, PlacedTile

TEXT_ONLY = "This bundle takes no images. Leave them out, or export a multimodal model without --text-only."


class Viewer(NamedTuple):
    """One model's encoder."""

    vision: VisionEntry
    encoder: VisionEncoder


@dataclass(frozen=True)
class Sight:
    target: Viewer | None = None
    draft: Viewer | None = None
    max_image_size: int | None = None
    why_blind: str = TEXT_ONLY
    """Without a `target`: the cause and the cure."""

    def reader(self) -> ImageReader | None:
        """For one request."""
        return self.target and ImageReader(self.target.vision.processor, self.max_image_size)

    def images(self, tiles: Sequence[PlacedTile]) -> list[PromptImages]:
        """The target's, and then any of the draft's."""
        return [PromptImages(*viewer, tiles) for viewer in (self.target, self.draft) if viewer and tiles]


def load_sight(
    bundle: Bundle,
    models: Sequence[tuple[ModelEntry, backend.ModelRunner, backend.LoadSettings]],
    max_image_size: int | None,
    opened: contextlib.ExitStack,
) -> Sight:
    """`models` are the target and any drafter. The encoders close with `opened`."""
    if cause := _why_blind(*models[0][:2]):
        return Sight(why_blind=cause)
    viewers: list[Viewer] = []
    for entry, runner, settings in models:
        vision = entry.vision
        stored = vision and vision.encoder_for(backend.pick_variant(entry, runner.provider).provider)
        if vision and stored and not _why_blind(entry, runner):
            like = viewers[0].encoder if viewers else None
            encoder = VisionEncoder(bundle, stored, vision.processor, runner.provider, settings, like)
            opened.callback(encoder.close)
            viewers.append(Viewer(vision, encoder))
    return Sight(viewers[0], viewers[1] if len(viewers) > 1 else None, max_image_size)


def _why_blind(entry: ModelEntry, runner: backend.ModelRunner) -> str | None:
    if entry.vision is None:
        return TEXT_ONLY
    inputs = next((state for state in runner.states if isinstance(state, ImageInputs)), None)
    made_for = backend.pick_variant(entry, runner.provider).provider
    if inputs is None or entry.vision.encoder_for(made_for) is None:
        able = " or ".join(encoder.provider for encoder in entry.vision.encoders)
        return f"This model takes images on {able}, and not on {made_for}. Load it with that provider."
    if entry.vision.whole_images and not inputs.sees_whole_images:
        return (
            "This model's images need specdec's CPU kernel and its paged cache. Leave paged_cache and "
            "SPECDEC_KERNEL unset, and see what `specdec doctor` says of the kernel."
        )
    if importlib.util.find_spec("PIL") is None:
        return f"Images need Pillow. {extra_hint('images')}"
    return None
