"""Where specdec keeps what it can make again: downloads, TensorRT engines, and the results of checks."""

import os
import tempfile
from pathlib import Path

import platformdirs


def default_cache_folder() -> Path:
    if chosen := os.environ.get("SPECDEC_CACHE_DIR"):
        return Path(chosen)
    try:
        return platformdirs.user_cache_path("specdec", appauthor=False, opinion=False)
    except RuntimeError:  # a container's user may have no home
        return Path(tempfile.gettempdir()) / "specdec-cache"
