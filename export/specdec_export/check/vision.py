"""The self-check of images: the runtime's pixels, encoder and decoder, against transformers' whole model."""

import contextlib
import dataclasses
import inspect
import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from specdec.backend import Role, load_decoder
from specdec.backend.encoder import VisionEncoder
from specdec.bundle import ModelEntry, Variant
from specdec.bundle.vision import Encoder, VisionEntry
from specdec.kv_cache import Scorer, SequenceInput
from specdec.tokenizer import Tokenizer
from specdec.vision.prompt import PromptImages
from specdec.vision.reader import ImageReader
from specdec_export.check.compare import (
    BrokenGraph,
    all_logits,
    check_settings,
    grade,
    provider_for,
    unsealed,
    why_not_checked,
)
from specdec_export.check.pictures import made_up_picture
from specdec_export.checkpoint.vision import VisionCheckpoint
from specdec_export.quantize.quantizer import Quantizer
from specdec_export.trace.parts import Array, Linear, linears_of
from specdec_export.trace.vision_parts import VisionEncoderParts

MAX_ERROR = {"fp32": 0.002, "fp16": 0.02, "int8": 0.05}
"""By an encoder's precision: the length of its vectors' error over that of transformers' vectors."""

_BEFORE, _AFTER = 4, 40  # tokens of the sample text
_SMALL = (416, 288)
"""The width and height of the pictures, at which no family needs many seconds."""


class VisionReference:
    """A picture in the middle of the sample text, and what transformers makes of that."""

    def __init__(
        self, checkpoint: VisionCheckpoint, vision: VisionEntry, tokenizer: Tokenizer, sample: Sequence[int]
    ) -> None:
        self._checkpoint, self._vision = checkpoint, vision
        processor = vision.processor
        # Two tiles and the overview check SmolVLM's cutting. Its own size would be seventeen.
        is_tiled = processor.kind == "idefics3"
        self._limit = 2 * processor.size if is_tiled else None
        self._picture = made_up_picture(0, *((700, 330) if is_tiled else _SMALL))
        reader = ImageReader(processor, self._limit)
        before, _, after = reader.markup.partition(reader.placeholder)
        image = tokenizer.encode(before + reader.read(self._picture, False) + after, add_special_tokens=False)
        self.ids = [*sample[:_BEFORE], *image, *sample[_BEFORE : _BEFORE + _AFTER]]
        self._image_token = tokenizer.backend.token_to_id(processor.token)
        self._tiles = reader.place([0], self.ids, self._image_token)
        self.peak = 0.0
        """The encoder's largest activation."""
        self._vectors: Array
        self._logits: Array

    def run(self, encoder: VisionEncoderParts, quantizer: Quantizer | None) -> None:
        """Run transformers. A `quantizer` is calibrated on another picture than the one that is checked."""
        checkpoint = self._checkpoint
        model = checkpoint.load_reference()
        with torch.no_grad():
            if quantizer:
                with _calibrating(model, encoder, quantizer):
                    model.model.get_image_features(**self._calibration_inputs())
            ids = torch.tensor([self.ids])
            is_image = ids == self._image_token
            inputs = self._inputs(self._picture, self._limit)
            for name in inspect.signature(model.forward).parameters.keys() & {
                "token_type_ids",
                "mm_token_type_ids",
            }:
                inputs[name] = is_image.long()
            for module in checkpoint.family.modules:
                for each in getattr(model.model, module).modules():
                    each.register_forward_hook(self._measure)
            text_model = getattr(model.model, checkpoint.family.text_model)
            text_model.register_forward_pre_hook(partial(self._keep_vectors, is_image[0]), with_kwargs=True)
            scored = len(self.ids) - self._tiles[-1].runs[-1].stop
            model.lm_head.register_forward_pre_hook(lambda _, given: (given[0][:, -scored:],))
            # Without a mask, transformers 4 takes M-RoPE's positions for those of several packed texts.
            inputs["attention_mask"] = torch.ones_like(ids)
            self._logits = model(input_ids=ids, use_cache=False, **inputs).logits[0].numpy()

    def check(
        self, folder: Path, entry: ModelEntry, variant: Variant, encoder: Encoder, role: Role
    ) -> Encoder:
        """The encoder with its figures. Raises `BrokenGraph` if either is beyond what rounding explains."""
        provider = provider_for(variant.provider)
        settings = check_settings(provider, len(self.ids))
        loaded = VisionEncoder(
            unsealed(folder, entry, variant, encoder=encoder),
            encoder,
            self._vision.processor,
            provider,
            settings,
        )
        with contextlib.closing(loaded):
            images = PromptImages(self._vision, loaded, self._tiles)
            while not images.is_ready(0):
                time.sleep(0.002)
        vectors = np.concatenate([vectors for _, vectors in images.vectors])
        error = math.inf
        if vectors.shape == self._vectors.shape:
            error = float(np.linalg.norm(vectors - self._vectors) / np.linalg.norm(self._vectors))
        if not error <= MAX_ERROR[encoder.precision]:
            raise BrokenGraph(
                f"The {role}'s {loaded.name} fails its self-check: its vectors differ from transformers' by "
                f"{error:.1%}. Report this, with its config.json, and export with --text-only meanwhile."
            )
        encoder = dataclasses.replace(encoder, error=error)
        bundle = unsealed(folder, entry, variant)
        if why_not_checked(bundle, variant, provider):
            return encoder
        with contextlib.closing(
            load_decoder(bundle, bundle.manifest.target, provider, settings, role)
        ) as model:
            if self._vision.whole_images and not model.kernel:  # such a machine refuses images too
                return encoder
            logits = self._score(Scorer(model), images)
        check = grade(model.name, [("the text after an image", logits, self._logits)], variant.precision)
        # Beside a decoder in int4, the loss is the decoder's. A draft's costs only speed.
        if check.status == "lossy" and role == "target" and encoder.precision == variant.precision == "int8":
            raise BrokenGraph(f"The {role}'s {loaded.name} is lossy.")  # so it gets more bits
        return dataclasses.replace(encoder, kl=check.kl)

    def _score(self, scorer: Scorer[Any], images: PromptImages) -> Array:
        scorer.table(0).images = images
        tokens, start = images.keyed(self.ids), 0
        first_scored = len(tokens) - len(self._logits)
        while start < first_scored:
            end = images.chunk_end(start, min(start + 100, first_scored))
            scorer.forward([SequenceInput(0, start, tokens[start:end], 0)])
            start = end
        return all_logits(scorer, SequenceInput(0, start, tokens[start:], len(self._logits)))

    def _calibration_inputs(self) -> dict[str, Any]:
        processor = self._vision.processor
        return self._inputs(made_up_picture(1, 512, 512), processor.size if self._limit else None)

    def _inputs(self, picture: Any, limit: int | None) -> dict[str, Any]:
        return self._checkpoint.processor.reference_inputs(picture, self._vision.processor, limit)

    def _measure(self, _: Any, __: Any, output: Any) -> None:
        tensor = output[0] if isinstance(output, tuple) else output
        if torch.is_tensor(tensor) and tensor.is_floating_point():
            self.peak = max(self.peak, float(tensor.abs().max()))

    def _keep_vectors(self, is_image: Any, _: Any, __: Any, named: dict[str, Any]) -> None:
        further = named.get("deepstack_visual_embeds") or []
        self._vectors = torch.cat([named["inputs_embeds"][0, is_image], *further], dim=1).numpy()


@contextlib.contextmanager
def _calibrating(model: Any, encoder: VisionEncoderParts, quantizer: Quantizer) -> Iterator[None]:
    def observe(linear: Linear, _: Any, inputs: Any) -> None:
        quantizer.observe(linear, linear.weight(), inputs[0].flatten(0, -2).numpy())

    with contextlib.ExitStack() as hooks:
        for merged in (linear for part in encoder.parts.values() for linear in linears_of(part)):
            pieces = encoder.clipped.get(merged.name)
            for linear in [piece.linear for piece in pieces] if pieces else [merged]:
                hooks.enter_context(
                    model.get_submodule(linear.name).register_forward_pre_hook(partial(observe, linear))
                )
        yield
