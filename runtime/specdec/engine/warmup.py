"""Does a bundle's one-time work ahead of its first request."""

import os
from typing import Any

from specdec.backend import LoadSettings
from specdec.engine.engine import Engine
from specdec.engine.loading import open_bundle
from specdec.settings import EngineSettings


def warm_up(bundle: str | os.PathLike[str], **load: Any) -> str:
    """Build the TensorRT engines and probe the widths, for these arguments of `Engine.load`.

    Both are kept in the cache folder. With no provider given, a bundle that has a TensorRT graph is
    warmed for that. Returns a line that says what is ready.
    """
    settings = EngineSettings(**load)
    opened = open_bundle(bundle, settings)
    if "provider" not in load and any(v.provider == "tensorrt" for v in opened.manifest.target.variants):
        load["provider"] = "tensorrt"
    # An engine is built for one size of cache, so only the load that will follow knows what to build.
    with Engine.load(opened.folder, **load) as engine:
        engine.generate([0], max_tokens=1, temperature=0)
        folder = LoadSettings(cache_dir=settings.cache_dir).cache_folder
        return f"Ready on {engine.provider}, for a context of {engine.context_length} tokens. Cache: {folder}"
