"""TensorRT engines: the shapes that they are built for, and where they are kept."""

import contextlib
import hashlib
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from filelock import FileLock

from specdec.backend import nvidia
from specdec.backend.cache import cache_names
from specdec.backend.cuda.engine import EngineSession, Profile, build_engine
from specdec.backend.cuda.runtime import Stream
from specdec.backend.graph import Shape
from specdec.backend.library import ort
from specdec.backend.settings import MAX_WANTED, LoadSettings, Role
from specdec.bundle import MAX_STEP, Bundle, ModelEntry, Variant
from specdec.bundle.outline import Outline, Port, read_outline
from specdec.errors import BundleError, ProviderError

logger = logging.getLogger(__name__)

TUNED_WIDTH: dict[Role, int] = {"target": 8, "draft": 1}
"""The width that an engine's kernels are chosen for: a verification, and a draft step."""
TUNED_KEYS = 1024
COMPLETE, ENGINE_FILE = "complete", "model.engine"


def open_engine(
    bundle: Bundle,
    entry: ModelEntry,
    variant: Variant,
    outline: Outline,
    settings: LoadSettings,
    role: Role,
    stream: Stream,
) -> EngineSession:
    """The engine for an in-place graph, which is built if the cache folder lacks it."""
    capacity = settings.capacity_of(entry)
    profile = in_place_profile(outline, variant, settings.slots, capacity, role)
    folder = engine_folder(bundle, variant, settings, {name: str(bounds) for name, bounds in profile.items()})
    with _built_once(folder, role) as build:
        if build:
            build_engine(
                bundle.path(variant.graph), folder / ENGINE_FILE, profile, capacity, settings.memory_limit
            )
    return EngineSession(folder / ENGINE_FILE, outline, stream)


def in_place_profile(outline: Outline, variant: Variant, slots: int, capacity: int, role: Role) -> Profile:
    """One profile that spans every pass, so that no request can cause a rebuild."""
    width, cache = TUNED_WIDTH[role], variant.cache
    shapes = (
        Shape(range(1), 0, 1, 1, 1, 1),
        Shape(range(1), 0, width, width, width, min(capacity, TUNED_KEYS)),
        Shape(range(slots), 0, MAX_STEP, MAX_STEP, MAX_WANTED, capacity),
    )
    profile = {name: tuple(s.inputs()[name][0] for s in shapes) for name in shapes[0].inputs()}
    for past, _ in cache_names(cache.layers):
        profile[past] = tuple((len(s.span), cache.heads, capacity, cache.head_size) for s in shapes)
    return {name: bounds for name, bounds in profile.items() if name in outline.inputs}


def profile_options(
    inputs: Mapping[str, Port], variant: Variant, capacity: int, role: Role
) -> dict[str, str]:
    """For a standard graph: one profile that spans every pass, from a single step to a chunk of a prefill.

    Given all three bounds, the provider builds while it loads, and never because of a later shape.
    It must name exactly the inputs with a free dimension, or a cached engine is taken for a stale one.
    """
    free = [name for name, port in inputs.items() if None in port.shape]
    bounds = {"min": (1, 1), "opt": (TUNED_WIDTH[role],) * 2, "max": (MAX_STEP, MAX_WANTED)}
    options = {}
    for bound, (width, wanted) in bounds.items():
        shapes: dict[str, tuple[int, ...]] = {
            "input_ids": (1, width),
            "position_ids": (1, width),
            "logit_index": (wanted,),
            "inverse_temperature": (wanted, 1),
        }
        cache = (1, variant.cache.heads, capacity, variant.cache.head_size)
        shapes |= {name: cache for name in free if name.startswith("past_key_values.")}
        if variant.kind != "standard" or set(free) - shapes.keys():
            raise BundleError("TensorRT needs a graph made by `specdec-export --provider tensorrt`.")
        options[f"trt_profile_{bound}_shapes"] = ",".join(
            f"{name}:{'x'.join(map(str, shapes[name]))}" for name in free
        )
    return options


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
    with _built_once(folder, role):
        yield options


@contextlib.contextmanager
def _built_once(folder: Path, role: Role) -> Iterator[bool]:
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
