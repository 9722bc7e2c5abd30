"""Runs a bundle's vision encoder, on a thread of its own."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from specdec.backend.devices.base import run_options
from specdec.backend.graph import COORDINATES, PATCHES
from specdec.backend.kernels import uses_kernel
from specdec.backend.load import kernel_for
from specdec.backend.providers import Provider
from specdec.backend.session import open_encoder_session, translate
from specdec.backend.settings import LoadSettings
from specdec.backend.side_thread import SideThread
from specdec.bundle import Bundle
from specdec.bundle.outline import read_outline
from specdec.bundle.vision import Encoder, ImageProcessor
from specdec.errors import BundleError, ProviderError
from specdec.model import Floats, Patches


class VisionEncoder:
    """Implements `specdec.model.ImageEncoder`."""

    def __init__(
        self,
        bundle: Bundle,
        encoder: Encoder,
        processor: ImageProcessor,
        provider: Provider,
        settings: LoadSettings,
        like: "VisionEncoder | None" = None,
    ) -> None:
        """Until it has run, its speed is estimated from that of `like`, by the size of their weights."""
        self.name = f"vision encoder ({encoder.precision})"
        self._provider = provider
        self._merged = processor.merge_size**2
        self._like = like
        self._measured: float | None = None
        files = bundle.files_of(encoder)
        bundle.check_hashes(files, settings.cache_folder)
        self._size = sum(file.size for file in files.values())
        outline = read_outline(bundle.path(encoder.graph))
        kernel = kernel_for(self.name) if uses_kernel(outline) else None
        self._session = open_encoder_session(bundle, encoder, outline, provider, settings, self.name, kernel)
        self._inputs = {argument.name for argument in self._session.get_inputs()}
        self._options: dict[Future[Floats], Any] = {}
        self._running = run_options()
        self._thread = SideThread()

    @property
    def seconds_per_vector(self) -> float:
        if self._measured is None and self._like:
            return self._like.seconds_per_vector * self._size / self._like._size
        return math.inf if self._measured is None else self._measured

    def submit(self, job: Callable[[], Floats]) -> Future[Floats]:
        options = run_options()

        def run() -> Floats:
            self._running = options
            return job()

        future = self._thread.submit(run)
        self._options[future] = options
        future.add_done_callback(self._options.pop)
        return future

    def cancel(self, job: Future[Floats]) -> None:
        if options := self._options.get(job):
            options.terminate = True  # a run ends after the node that it is in

    def encode(self, patches: Patches) -> Floats:
        began = time.perf_counter()
        given = {PATCHES: patches.values, COORDINATES: patches.coordinates}
        try:
            inputs = {name: given[name] for name in given.keys() & self._inputs}
            vectors: Floats = self._session.run(None, inputs, self._running)[0]
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise translate(error, self.name, self._provider) from error
        if vectors.ndim != 2 or len(vectors) * self._merged != len(patches.values):
            raise BundleError(f"The {self.name} does not fit its manifest. Export the bundle again.")
        if not np.isfinite(vectors).all():  # in the decoder, they would spoil the pass of other requests too
            raise ProviderError(
                f"The {self.name} gave NaN or infinite values for an image. Export it in a wider precision."
            )
        self._measured = (time.perf_counter() - began) / len(vectors)
        return vectors

    def close(self) -> None:
        for job in list(self._options):
            self.cancel(job)
        self._thread.close()
        self._session = None
