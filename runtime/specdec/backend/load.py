"""From a bundle's entry to a model runner: this chooses its device, its layout and its states."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

from specdec.backend import graph_choice
from specdec.backend.devices.cuda import CudaDevice
from specdec.backend.devices.cuda_stream import Stream
from specdec.backend.devices.host import HostDevice
from specdec.backend.devices.opaque import OpaqueDevice
from specdec.backend.devices.tensorrt import EngineDevice, EngineSession
from specdec.backend.graph import BLOCK_TABLE, IS_TEXT, PagedKind, check_graph
from specdec.backend.kernels import Kernel, KernelUnavailable, find_kernel, is_width_invariant, uses_kernel
from specdec.backend.kernels.cuda import support
from specdec.backend.kernels.int8_cache import int8_cache_shape
from specdec.backend.kernels.paging import with_paging
from specdec.backend.layouts.base import Layout
from specdec.backend.layouts.contiguous import ContiguousLayout, batch_size
from specdec.backend.layouts.cuda_kernel import CudaKernelLayout
from specdec.backend.layouts.kernel import KernelLayout
from specdec.backend.layouts.optimum import OptimumLayout, updates_in_place
from specdec.backend.layouts.paged_attention import PagedAttentionLayout
from specdec.backend.layouts.slots import AddressedSlots, OpaqueSlots, Slots
from specdec.backend.probe import settle_padding
from specdec.backend.providers import Provider, cuda_operators, nvidia, pick_variant
from specdec.backend.runner import ModelRunner
from specdec.backend.session import check_device, model_name, open_session, translate
from specdec.backend.settings import LoadSettings, Role
from specdec.backend.states.base import State
from specdec.backend.states.hidden import HeadInputs, HiddenStateCache
from specdec.backend.states.images import ImageInputs
from specdec.backend.states.recurrent import RecurrentStates
from specdec.backend.states.transition_inputs import TransitionInputs
from specdec.backend.transitions import Transitions
from specdec.bundle import MAX_STEP, Bundle, ModelEntry, Variant
from specdec.bundle.outline import read_outline
from specdec.bundle.watch import unchanged
from specdec.errors import ProviderError
from specdec.model import BlockScores, Head, Scores

logger = logging.getLogger(__name__)

AnyDevice = HostDevice | CudaDevice | OpaqueDevice


def load_decoder(
    bundle: Bundle, entry: ModelEntry, provider: Provider, settings: LoadSettings, role: Role
) -> ModelRunner:
    """Open the entry's graph for this provider, give it a cache, and run its first passes."""
    variant = pick_variant(entry, provider)
    check_card(bundle, entry, provider, settings)
    files = bundle.files_of(variant)
    with contextlib.ExitStack() as on_failure:
        with unchanged(bundle, files):
            bundle.check_hashes(files, settings.cache_folder)
            loader = _Loader(bundle, entry, variant, provider, settings, role)
            model = loader.load()
            on_failure.callback(model.close)
        on_failure.pop_all()

    def first_passes() -> None:
        if variant.kind == "stock":  # a probe of a graph that cannot verify would only hide the cause
            model.warm_up()
        # A draft's rounding changes only how many draft tokens are accepted, never the text.
        if settings.reproducible is not False and role == "target":
            _settle_rounding(model, loader)
        if variant.kind != "stock":
            model.warm_up()

    with _closed_on_failure(model):
        model.prepare(first_passes)
    return model


def check_card(bundle: Bundle, entry: ModelEntry, provider: Provider, settings: LoadSettings) -> None:
    """Refuse a device that is not there, or that cannot run the entry's graph."""
    variant = pick_variant(entry, provider)
    own_kernels = provider.paged and graph_choice.rests_on_own_kernels(bundle, entry, settings)
    check_device(provider, settings.device_id, variant, own_kernels)


def head_variant(bundle: Bundle, provider: Provider) -> Variant | None:
    """The head's graph that lies beside the target's for this provider, if there is one."""
    head = bundle.manifest.head
    target = pick_variant(bundle.manifest.target, provider)
    return next((v for v in head.model.variants if v.provider == target.provider), None) if head else None


def load_head(bundle: Bundle, target: ModelRunner, settings: LoadSettings) -> tuple[ModelRunner, Head]:
    """The head of a target that has a `head_variant`. Its files are among the target's."""
    entry = bundle.manifest.head
    variant = head_variant(bundle, target.provider)
    assert entry and variant
    hidden_states = next(state for state in target.states if isinstance(state, HiddenStateCache))
    transitions = None
    if entry.transitions:
        sizes = target.vocab_size, entry.model.vocab_size
        transitions = Transitions.load(bundle.path(entry.transitions.file), entry.transitions, *sizes)
    model = _Loader(bundle, entry.model, variant, target.provider, settings, "head", hidden_states).load()
    # These are the ids that it reads, not those that it scores. docs/bundle.md says what each one means.
    model.vocab_size = target.vocab_size * (2 if entry.block else 1)
    mask_token = entry.mask_token
    if entry.kind in ("dflash2", "peagle"):
        mask_token = model.vocab_size
        model.vocab_size += 1
    with _closed_on_failure(model):
        model.prepare(model.warm_up)
    return model, Head(
        model,
        entry.block,
        entry.guesses,
        mask_token,
        target.vocab_size,
        entry.kind,
        _conditioner(model, transitions) if transitions else None,
    )


def _conditioner(
    model: ModelRunner, transitions: Transitions
) -> Callable[[Scores, range, float], BlockScores]:
    inputs = next(state for state in model.states if isinstance(state, TransitionInputs))
    return lambda scores, indices, temperature: transitions.block(
        scores, indices, inputs.read(indices), temperature
    )


@dataclasses.dataclass
class _Loader:
    bundle: Bundle
    entry: ModelEntry
    variant: Variant
    provider: Provider
    settings: LoadSettings
    role: Role
    target_hidden_states: HiddenStateCache | None = None
    """For a head."""

    def __post_init__(self) -> None:
        head = self.bundle.manifest.head
        self.name = model_name(self.entry, self.variant, self.role)
        choice = (self.bundle, self.variant, self.provider, self.settings)
        kernel_graph = graph_choice.kernel_graph(*choice)
        self.on_cuda_kernel = kernel_graph is not None
        self.paged_graph = kernel_graph or graph_choice.paged_graph(*choice)
        path = self.bundle.path(self.paged_graph or self.variant.graph)
        self.outline = read_outline(path)
        self.kernel = None
        """The CPU's."""
        if self.on_cuda_kernel:
            support.check_indices(path, self.name)
            self.width_invariant = support.is_width_invariant(self.outline)
        else:
            self._report_missing_cuda_kernel()
            self.kernel = kernel_for(self.name) if uses_kernel(self.outline) else None
            self.width_invariant = self.kernel is not None and is_width_invariant(self.outline)
        self.pages_for_kernel = bool(self.kernel and self.provider.on_host and self.settings.paged_cache)
        if self.pages_for_kernel and (vision := self.entry.vision) and vision.whole_images:
            # A pass must hold a whole image, beside a token of every other sequence.
            widest = max(self.provider.max_batch_tokens, vision.processor.widest_run + self.settings.slots)
            self.provider = dataclasses.replace(self.provider, max_batch_tokens=widest)
        self.int8_cache = self.settings.int8_cache and self.role == "target"
        if self.int8_cache:
            if self.variant.cache.latent_size:
                raise ProviderError(
                    f"The {self.name} cannot run with kv_cache_dtype='int8': its latent attention stores one "
                    "vector as both key and value, and the 8-bit cache has a different form for each.\n"
                    "Leave kv_cache_dtype out."
                )
            if not self.pages_for_kernel:
                raise ProviderError(
                    f"The {self.name} cannot run with kv_cache_dtype='int8', which needs specdec's CPU "
                    "kernel and its paged cache.\nLeave kv_cache_dtype out, or use a new export for the CPU."
                )
            self.variant = dataclasses.replace(self.variant, cache=int8_cache_shape(self.variant.cache))
        self.causal = not (self.role == "head" and head and head.block and head.kind != "peagle")
        # Over a contiguous cache a captured pass is padded, and a block's tokens would attend to the padding.
        self.capture = (
            self.settings.graph_capture
            and self.causal
            and not self.outline.waits_for_device
            and bool(self.provider.captured_widths)
            and self.variant.kind == self.provider.captured_kind
        )

    def load(self) -> ModelRunner:
        provider = self.provider
        with contextlib.ExitStack() as on_failure:
            try:
                # An Optimum graph runs on ONNX Runtime's own stream and buffers.
                stream = None
                if provider.own_stream and self.variant.kind != "stock":
                    stream = Stream(self.settings.device_id)
                    on_failure.callback(stream.close)
                session = self._session(stream)
                device = self._device(session, stream)
                layout = self._layout(session, device)
                states = self._states(session, device, layout)
            except Exception as error:  # no room for the cache, most likely
                raise translate(error, self.name, provider, "load") from error
            on_failure.pop_all()
        cpu_kernel = self.kernel.variant if self.kernel else None
        return ModelRunner(
            self.name,
            session,
            provider,
            device,
            layout,
            states,
            vocab_size=self.entry.vocab_size,
            slots=self.settings.slots,
            cache_dtype="int8" if self.int8_cache else self.variant.cache.dtype,
            kernel=support.NAME if self.on_cuda_kernel else cpu_kernel,
            width_invariant=self.width_invariant,
        )

    def _report_missing_cuda_kernel(self) -> None:
        settings = self.settings
        cause = self.provider.paged and graph_choice.why_no_kernel(self.bundle, self.variant, settings)
        if not cause:
            return
        if settings.cuda_kernel and self.role == "target":
            raise ProviderError(
                f"The {self.name} cannot run with cuda_kernel=True: {cause}\n"
                "Leave cuda_kernel out, and ONNX Runtime's operators serve where specdec's cannot."
            )
        is_stored = graph_choice.stored_kernel_graph(self.bundle, self.variant)
        if is_stored and not graph_choice.why_kernel_is_off(settings):
            logger.warning("The %s runs more slowly, without specdec's CUDA kernel: %s", self.name, cause)

    def _session(self, stream: Stream | None) -> Any:
        content = None
        if self.pages_for_kernel:
            stored = self.bundle.path(self.variant.graph).read_bytes()
            content = with_paging(stored, self.variant.cache if self.int8_cache else None)
        cuda_ops = None
        if self.on_cuda_kernel and stream:
            cuda_ops = support.custom_ops(self.variant.cache.dtype, self.settings, stream)
        return open_session(
            *(self.bundle, self.entry, self.variant, self.outline, self.provider, self.settings, self.role),
            graph=self.paged_graph,
            content=content,
            capture=self.capture,
            kernel=self.kernel,
            cuda_ops=cuda_ops,
            stream=stream,
        )

    def _device(self, session: Any, stream: Stream | None) -> AnyDevice:
        provider = self.provider
        vocab_size = self.entry.vocab_size
        max_logits = self.settings.max_logits(paged=self.paged_graph is not None)
        if stream:
            kind = EngineDevice if isinstance(session, EngineSession) else CudaDevice
            return kind(session, stream, vocab_size, max_logits)
        # An Optimum graph that returns a new cache from each pass has that cache on the host.
        if provider.on_host or (
            self.variant.kind == "stock" and not updates_in_place(self.outline, self.variant)
        ):
            return HostDevice(session, vocab_size, max_logits)
        index = self.settings.device_id if provider.device_option else 0
        return OpaqueDevice(session, provider.device, index, vocab_size)

    def _layout(self, session: Any, device: AnyDevice) -> Layout:
        entry, variant, provider, settings = self.entry, self.variant, self.provider, self.settings
        if variant.kind == "stock":
            slots = self._slots(device, group=1)
            return OptimumLayout(session, slots, self.outline, self.name, entry, variant, provider, settings)
        kind: PagedKind | None = "kernel" if self.on_cuda_kernel else "paged" if self.paged_graph else None
        inputs = check_graph(session, entry, variant, self.name, kind, self.role == "head")
        if kind and isinstance(device, CudaDevice):
            layout = CudaKernelLayout if self.on_cuda_kernel else PagedAttentionLayout
            return layout(device.memory, variant.cache, entry, settings, self.causal)
        if BLOCK_TABLE in inputs and isinstance(device, HostDevice):
            return KernelLayout(device.memory, variant.cache, entry, provider, settings, self.width_invariant)
        return ContiguousLayout(
            self._slots(device, group=batch_size(inputs, provider, settings)),
            *(inputs, entry, variant, provider, settings),
            capture=self.capture,
            batches=self.causal or self.kernel is not None,  # GroupQueryAttention's ragged batch is causal
            on_kernel=self.kernel is not None,
        )

    def _slots(self, device: AnyDevice, group: int) -> Slots:
        num_sides = 2 if self.variant.kind == "standard" else 1
        sizes = (self.variant.cache, self.settings.slots, self.settings.capacity_of(self.entry), num_sides)
        if isinstance(device, OpaqueDevice):
            return OpaqueSlots(device, *sizes, group)
        return AddressedSlots(device.memory, *sizes)

    def _states(self, session: Any, device: AnyDevice, layout: Layout) -> list[State]:
        settings = self.settings
        head = self.bundle.manifest.head
        recurrent = self.variant.cache.state
        variant_of_head = head_variant(self.bundle, self.provider) if self.role != "draft" else None
        takes_images = any(argument.name == IS_TEXT for argument in session.get_inputs())
        if not (recurrent or variant_of_head or takes_images):
            return []
        assert not isinstance(device, OpaqueDevice), "the exporter writes none of these for WebGPU"
        memory = device.memory
        widest = max(self.provider.max_batch_tokens, MAX_STEP)
        states: list[State] = [ImageInputs(memory, session, widest)] if takes_images else []
        if recurrent:
            states.append(
                RecurrentStates(memory, recurrent, settings.slots, settings.snapshots, bool(self.kernel))
            )
        if head and self.target_hidden_states:
            states.append(HeadInputs(memory, self.target_hidden_states, settings.slots, not head.block))
            if head.transitions:
                states.append(TransitionInputs(memory, head.transitions.width))
        elif head and variant_of_head:
            # A head's cache has the type of the activations, except that our kernel's are always float32.
            dtype = "float32" if variant_of_head.provider == "cpu" else variant_of_head.cache.dtype
            states.append(HiddenStateCache(memory, layout.storage, head.size, dtype, widest))
        return states


@contextlib.contextmanager
def _closed_on_failure(model: ModelRunner) -> Iterator[None]:
    try:
        yield
    except BaseException:
        model.close()
        raise


def _settle_rounding(model: ModelRunner, loader: _Loader) -> None:
    """Make the target's scores repeat to the bit, where that can be done, and otherwise say so."""
    settings = loader.settings
    cause = None
    if model.provider.device == "cuda":
        cause = cuda_operators.why_not_reproducible(loader.outline, nvidia.gpus()[settings.device_id])
    if cause and settings.reproducible:
        raise ProviderError(f"The {model.name} cannot run with reproducible=True: {cause}")
    if not cause:
        settle_padding(model, loader.bundle.files_of(loader.variant), settings)
    if model.reproducible:
        logger.debug("The %s gives the same scores with %s.", model.name, model.padding)
    elif settings.reproducible:
        raise ProviderError(
            f"The {model.name} cannot run with reproducible=True: no padding makes its passes round alike.\n"
            "Leave reproducible out, or export it for the CPU kernel or in another precision."
        )
    elif settings.forces_same_text(model.provider.on_host):
        logger.warning("The %s rounds differently from pass to pass: a text may not repeat.", model.name)
    else:
        logger.warning(
            "The %s runs at full speed, so a greedy or seeded text may differ between runs where two tokens "
            "nearly tie. reproducible=True (--reproducible) prevents that, at some cost.",
            model.name,
        )


def kernel_for(name: str) -> Kernel | None:
    try:
        return find_kernel()
    except KernelUnavailable as cause:
        logger.warning("The %s runs more slowly, without specdec's CPU kernel: %s", name, cause)
        return None
