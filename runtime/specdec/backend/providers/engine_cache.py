"""Where TensorRT engines are kept. Each is built once, by one process."""

import contextlib
import hashlib
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from filelock import FileLock

from specdec.backend.library import ort
from specdec.backend.providers import nvidia
from specdec.backend.providers.tensorrt import profile_options
from specdec.backend.settings import LoadSettings, Role
from specdec.bundle import Bundle, ModelEntry, Variant
from specdec.bundle.outline import read_outline
from specdec.errors import ProviderError

logger = logging.getLogger(__name__)

COMPLETE = "complete"
"""An empty file that marks a finished build."""


def engine_folder(
    bundle: Bundle, variant: Variant, settings: LoadSettings, options: Mapping[str, str]
) -> Path:
    """ONNX Runtime's own key ignores the weights, so two fine-tunes would share an engine. Ours does not."""
    gpu = nvidia.gpus()[settings.device_id]
    platform = f"{gpu.name}-sm{gpu.capability}-trt{nvidia.tensorrt_version()}-ort{ort().__version__}"
    hashes = sorted(file.sha256 for file in bundle.files_of(variant).values())
    content = hashlib.sha256(repr((hashes, sorted(options.items()))).encode()).hexdigest()[:24]
    return settings.cache_folder / "tensorrt" / re.sub(r"[^\w.-]+", "_", platform) / content


@contextlib.contextmanager
def engine_cache(
    bundle: Bundle, entry: ModelEntry, variant: Variant, settings: LoadSettings, role: Role
) -> Iterator[dict[str, str]]:
    """The provider's options. Open the session inside the block, which holds the lock during a build."""
    options = profile_options(
        read_outline(bundle.path(variant.graph)).inputs, variant, settings.capacity_of(entry), role
    )
    # No trt_fp16_enable, which would let TensorRT compute the norms in fp16 too.
    folder = engine_folder(bundle, variant, settings, options)
    options |= {
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(folder),
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": str(folder),
    }
    with built_once(folder, role) as build:
        yield options
        if build:  # an engine of other weights must not be kept under these hashes
            bundle.check_hashes(bundle.files_of(variant), settings.cache_folder)


@contextlib.contextmanager
def built_once(folder: Path, role: Role) -> Iterator[bool]:
    """Whether the block has to fill the folder. If so, it holds the lock meanwhile."""
    with contextlib.ExitStack() as stack:
        # A complete folder is never written again, so it needs no lock and may be read-only.
        build = not (folder / COMPLETE).exists()
        if build:
            try:
                folder.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(folder.with_suffix(".lock")))
                build = not (folder / COMPLETE).exists()  # another process may have built it meanwhile
                if build:
                    shutil.rmtree(folder, ignore_errors=True)  # half an engine, from a build that was killed
                    folder.mkdir()
            except OSError as error:
                raise ProviderError(
                    f"TensorRT has no engine for the {role} model, and cannot write one: {error}.\n"
                    "Give a writable cache_dir, or run `specdec warmup` with the same options beforehand."
                ) from error
        if build:
            logger.warning("Building the %s model's TensorRT engine. This takes minutes, once.", role)
        else:
            stack.close()
        yield build
        if build:
            (folder / COMPLETE).touch()
