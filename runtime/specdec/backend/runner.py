"""The model runner: `specdec.model.Model` over a device, a layout and a list of states.

The layout says which shape of pass serves a batch, and writes the batch into that shape's inputs. The states
add what a hybrid or a head needs. The device launches the pass, and gives scores that are waited for when
they are read.
"""

from collections.abc import Callable, Sequence
from typing import Any

from specdec.backend.devices.base import Device
from specdec.backend.graph import StateSizes
from specdec.backend.layouts.base import Layout, Move, PagedStorage, PassShape, Step
from specdec.backend.padding import Padding
from specdec.backend.providers import Provider
from specdec.backend.session import translate
from specdec.backend.side_thread import SideThread
from specdec.backend.states.base import State
from specdec.backend.states.recurrent import RecurrentStates
from specdec.errors import ProviderError
from specdec.model import ANY_LENGTH, ForwardBatch, PendingScores, Scores

MAX_STEPS = 256
"""How many IO bindings are kept, not counting captured ones. Batches come in far more shapes."""


class ModelRunner:
    """Not thread-safe: one scheduler owns it."""

    def __init__(
        self,
        name: str,
        session: Any,
        provider: Provider,
        device: Device,
        layout: Layout,
        states: Sequence[State],
        *,
        vocab_size: int,
        slots: int,
        cache_dtype: str,
        kernel: str | None,
        width_invariant: bool,
    ) -> None:
        self.name = name
        self.session = session
        self.provider = provider
        self.layout = layout
        self.states = states
        self.meter = device.meter
        self.vocab_size = vocab_size
        self.slots = slots
        self.cache_dtype = cache_dtype
        self.kernel = kernel
        """Our kernel that it runs on: "cuda", or a variant of the CPU's. None on built-in operators."""
        self.width_invariant = width_invariant
        """Every operator of its graph gives the same bits in a pass of any size, so nothing is probed."""
        self.reproducible = False
        """Its scores are known to be the same to the bit in a pass of any size."""
        self.recurrent_states = next((state for state in states if isinstance(state, RecurrentStates)), None)
        self.max_rollback = self.recurrent_states.window if self.recurrent_states else ANY_LENGTH
        self.max_chained_passes = device.max_chained_passes if layout.chains_passes else 1
        self._device = device
        self._steps: dict[tuple[PassShape, StateSizes | None], Step] = {}  # the least recently used first
        self._captured_steps: dict[tuple[PassShape, StateSizes | None], Step] = {}
        self._side_thread: SideThread | None = None
        self._last_batch: ForwardBatch | None = None
        self.set_padding(layout.padding)

    @property
    def storage(self) -> PagedStorage:
        return self.layout.storage

    def padded(self, num_tokens: int) -> int:
        return self.layout.padded(num_tokens)

    def set_padding(self, padding: Padding) -> None:
        layout = self.layout
        layout.set_padding(padding)
        self._steps.clear()
        self.padding = padding
        self.context_length = layout.context_length
        self.max_batch_sequences = layout.max_batch_sequences
        self.max_batch_tokens = layout.max_batch_tokens
        self.max_logits = layout.max_logits
        # A recurrent state cannot branch.
        self.max_branch_tokens = 0 if self.recurrent_states else layout.max_branch_tokens

    def prepare(self, first_passes: Callable[[], None]) -> None:
        """Run the passes that choose kernels and capture graphs.

        ONNX Runtime keeps cuDNN's plans with the thread that made them, and a captured graph goes on using
        them. The caller's thread may end, so on CUDA these passes run on one that lives until `close`.
        """
        if self.provider.own_stream:
            self._own_thread().submit(first_passes).result()
        else:
            first_passes()

    def warm_up(self) -> None:
        """Do now what the first pass of each shape would do later. It comes after `set_padding`."""

        def rehearse(shape: PassShape, batch: ForwardBatch) -> None:
            self._launch(shape, batch).wait()

        try:
            self.layout.warm_up(rehearse)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise translate(error, self.name, self.provider, "load") from error

    def forward(self, batch: ForwardBatch, background: bool = False) -> PendingScores:
        self._check(batch)
        if background and not self.provider.own_stream:
            return _InFlight(self, self._own_thread().submit(lambda: self.forward(batch).wait()).result)
        try:
            pending = self._launch(self.layout.shape_of(batch), batch)
        except Exception as error:
            raise translate(error, self.name, self.provider) from error
        return _InFlight(self, pending.wait) if pending.in_flight else pending

    def keep(self, slot: int, branch: Sequence[int], table: Sequence[int]) -> None:
        batch = self._last_batch
        assert batch is not None
        first = batch.offsets[batch.slots.index(slot)]
        block_size = self.storage.block_size
        moves = []
        for index in branch:
            block, offset = divmod(batch.positions[first + index], block_size)
            moves.append(Move(first + index, table[block] * block_size + offset))
        self.layout.keep(batch, moves)
        for state in self.states:
            state.keep(moves)

    def close(self) -> None:
        """Free the weights and the cache now. Bindings go first: they point into both."""
        if self.session is None:
            return
        if self._side_thread:
            self._side_thread.close()
        self._steps.clear()
        self._captured_steps.clear()
        self.session = self.recurrent_states = None
        self.states = ()
        self.layout.close()
        self._device.close()

    def _own_thread(self) -> SideThread:
        self._side_thread = self._side_thread or SideThread()
        return self._side_thread

    def _launch(self, shape: PassShape, batch: ForwardBatch) -> PendingScores:
        step = self._step_for(shape, batch)
        step.write(batch)
        self._last_batch = batch
        for state in self.states:
            state.before(step, batch)
        step.buffers.launch(len(batch.tokens) if batch.chained else 0)
        step.launched(batch)
        for state in self.states:
            state.after(step, batch)
        return step.buffers.results(len(batch.logit_indices))

    def _step_for(self, shape: PassShape, batch: ForwardBatch) -> Step:
        sizes = self.recurrent_states.sizes(batch, shape) if self.recurrent_states else None
        steps = self._captured_steps if shape.captured else self._steps
        key = shape, sizes
        step = steps[key] = steps.pop(key) if key in steps else self._open(shape, sizes)
        if len(self._steps) > MAX_STEPS:
            del self._steps[next(iter(self._steps))]
        return step

    def _open(self, shape: PassShape, sizes: StateSizes | None) -> Step:
        def bind_states(binding: Any) -> None:
            for state in self.states:
                state.bind(binding, shape)

        inputs = {**shape.inputs(), **(sizes.inputs(len(shape.span), shape.tokens) if sizes else {})}
        for state in self.states:
            inputs |= state.inputs(shape)
        return self.layout.open(shape, self._device, inputs, bind_states)

    def _check(self, batch: ForwardBatch) -> None:
        """Buffers are bound by address, so nothing that does not fit may reach them."""
        if self.session is None:
            raise ProviderError(f"The {self.name} has been closed. Load it again.")
        lengths = batch.lengths
        num_branch_tokens = len(batch.tokens) - sum(lengths)
        fits = (
            0 < len(set(batch.slots)) == len(lengths) <= self.max_batch_sequences
            and min(lengths) > 0
            and sum(map(self.layout.padded, lengths)) + num_branch_tokens <= self.max_batch_tokens
            and len(batch.logit_indices) <= self.max_logits
            and 0 <= min(batch.slots) <= max(batch.slots) < self.slots
            and min(batch.logit_indices, default=0) >= 0
            and num_branch_tokens <= self.max_branch_tokens
            and (not batch.chained or self.max_chained_passes > 1)
        )
        if not fits:
            raise ValueError(
                f"sequences of {list(lengths)} tokens with {num_branch_tokens} on branches, "
                f"{len(batch.logit_indices)} to score, are no pass of the {self.name}"
            )
        block_size = self.layout.storage.block_size
        for first, length, table in zip(batch.offsets, lengths, batch.block_tables, strict=False):
            end = batch.positions[first] + length
            if end > self.context_length or end > len(table) * block_size:
                raise ValueError(f"{end} tokens do not fit the context or the blocks of the {self.name}")
        if num_branch_tokens and max(batch.positions) >= self.context_length:
            raise ValueError(f"a branch does not fit the context of the {self.name}")
        if not 0 <= min(batch.tokens) <= max(batch.tokens) < self.vocab_size:
            # A quantised embedding would answer with zeros.
            raise ValueError(f"a token lies outside the vocabulary of the {self.name}")


class _InFlight:
    """A pass on a GPU or on another thread, which reports a failure only when it is waited for."""

    in_flight = True

    def __init__(self, runner: ModelRunner, wait: Callable[[], Scores]) -> None:
        self._runner = runner
        self._wait = wait

    def wait(self) -> Scores:
        try:
            return self._wait()
        except Exception as error:
            raise translate(error, self._runner.name, self._runner.provider) from error
