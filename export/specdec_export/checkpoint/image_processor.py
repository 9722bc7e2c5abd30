"""A checkpoint's settings for preparing images, as the manifest keeps them and as transformers runs them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from specdec.bundle.hf_config import read_config
from specdec.bundle.vision import ImageProcessor
from specdec.errors import BundleError
from specdec.tokenizer import Tokenizer
from specdec_export.plan.extras import has_transformers_5
from specdec_export.plan.vision import VisionFamily


class NoImages(BundleError):
    """Why a checkpoint's images are left out. Its text model can be exported all the same."""

    def __init__(self, reason: str, cure: str = "") -> None:
        super().__init__(reason)
        self.cure = cure


class ProcessorSettings:
    def __init__(self, family: VisionFamily, config: Any, folders: Sequence[Path]) -> None:
        """The first of the `folders` that has settings gives them. `config` is the whole model's."""
        self._family, self._config = family, config
        for folder in folders:
            self._outer = read_config(folder / "processor_config.json")
            if stored := self._outer.get("image_processor") or read_config(
                folder / "preprocessor_config.json"
            ):
                break
        else:
            raise NoImages("it has no preprocessor_config.json. To take images, save its processor with it")
        if family.processor == "qwen" and isinstance(size := stored.get("size"), dict):
            # transformers 4.57 reads these two, and passes over `size`.
            given = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
            stored = stored | {name: stored.get(name) or value for name, value in given.items()}
        try:
            self._reference = getattr(transformers, family.processor_class + "Pil" * has_transformers_5())(
                **stored
            )
        except Exception as error:  # each class has its own ways to fail
            raise NoImages(f"the settings of its image processor are not valid: {error!r:.120}") from error
        self._fields = self._reference.to_dict()  # with the class's defaults
        if not self._fields.get("do_resize", True) or self._fields.get("do_center_crop"):
            raise NoImages("its image processor crops, or does not resize")
        if family.encoder == "gemma4_unified":
            # Its own processor needs torchvision. It equals Gemma 4's, with one patch for each token.
            self._reference.patch_size *= self._reference.pooling_kernel_size
            self._reference.pooling_kernel_size = 1

    def for_manifest(self, tokenizer: Tokenizer) -> ImageProcessor:
        def token(*names: str) -> str:
            id_ = next(getattr(self._config, name) for name in names if hasattr(self._config, name))
            if (text := tokenizer.backend.id_to_token(id_)) not in tokenizer.added_ids:
                raise BundleError(
                    f"config.json has {names[0]} {id_}, which is no added token of the tokenizer. "
                    "Save the model's own tokenizer with it, or export with --text-only."
                )
            return str(text)

        config, vision, fields = self._config, self._config.vision_config, self._fields
        image = token("image_token_id")
        own: dict[str, Any]
        match self._family.processor:
            case "idefics3":
                own = {
                    "merge_size": config.scale_factor,
                    "size": fields["max_image_size"]["longest_edge"],
                    "tiled_size": fields["size"]["longest_edge"] * fields["do_image_splitting"],
                    "opening": "<fake_token_around_image>",
                }
            case "gemma3":
                side = fields["size"]["height"]
                own = {
                    "merge_size": side // vision.patch_size // int(config.mm_tokens_per_image**0.5),
                    "size": side,
                }
                own |= {"opening": token("boi_token_index"), "closing": token("eoi_token_index")}
                own["placeholder"] = own["opening"]
            case "gemma4":
                own = {
                    "patch_size": self._reference.patch_size,
                    "merge_size": self._reference.pooling_kernel_size,
                    "size": fields["max_soft_tokens"],
                    "opening": token("boi_token_id"),
                    "closing": token("eoi_token_id"),
                    "embedded_token": config.text_config.pad_token_id,
                }
            case "pixtral":
                own = {
                    "merge_size": config.spatial_merge_size,
                    "size": fields["size"]["longest_edge"],
                    "row_end": self._outer.get("image_break_token", "[IMG_BREAK]"),
                    "closing": self._outer.get("image_end_token", "[IMG_END]"),
                }
            case "qwen":
                own = {
                    "merge_size": vision.spatial_merge_size,
                    "size": fields["size"]["longest_edge"],
                    "min_pixels": fields["size"]["shortest_edge"],
                    "opening": token("vision_start_token_id"),
                    "closing": token("vision_end_token_id"),
                }
        if self._family.processor in ("idefics3", "gemma3") and own["size"] != vision.image_size:
            raise BundleError(
                f"The image processor makes squares of {own['size']} pixels, and the vision encoder reads "
                f"{vision.image_size}. Mend preprocessor_config.json, or export with --text-only."
            )
        common = {"patch_size": vision.patch_size, "placeholder": image, "token": image}
        return ImageProcessor(
            self._family.processor, resample=int(fields["resample"]), **common | self._normalisation() | own
        )

    def _normalisation(self) -> dict[str, Any]:
        """The mean and the spread for pixels that run from 0 to 1."""
        fields = self._fields
        mean, std = np.zeros(3), np.ones(3)
        if fields.get("do_normalize"):
            mean, std = mean + fields["image_mean"], std * fields["image_std"]
        if self._family.encoder == "gemma4":  # its tower begins with 2 * (x - 0.5)
            mean, std = mean + std / 2, std / 2
        scale = 255 * (fields["rescale_factor"] if fields.get("do_rescale") else 1)
        return {"mean": tuple((mean / scale).tolist()), "std": tuple((std / scale).tolist())}

    def reference_inputs(self, image: Any, processor: ImageProcessor, limit: int | None) -> dict[str, Any]:
        """transformers' own inputs for an image of Pillow's. A `limit` is the side of the tiled image."""
        options: dict[str, Any] = {}
        match processor.kind:
            case "idefics3":
                options = {
                    "size": {
                        "longest_edge": min(limit or processor.size, processor.tiled_size or processor.size)
                    }
                }
            case "pixtral":
                options = {"patch_size": processor.token_size}
        made = self._reference(image, return_tensors="pt", **options)
        return {name: value for name, value in made.items() if not name.startswith("num_")}
