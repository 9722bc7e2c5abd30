"""Stand-ins for CUDA that compute: a stream in host memory, PagedAttention in NumPy, an engine on the CPU.

With them the CUDA runner, the block tables and the TensorRT session give real logits on any machine.
"""

import ctypes
import dataclasses
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from specdec.backend import PROVIDERS, load
from specdec.backend.library import ort
from specdec.backend.providers import nvidia
from specdec.engine import sizing


def pretend_a_gpu(monkeypatch, free_memory=1 << 30):
    monkeypatch.setattr(nvidia, "gpus", lambda: (nvidia.Gpu("Host", "9.0", free_memory),))
    monkeypatch.setattr(nvidia, "tensorrt_version", lambda: 101601)
    monkeypatch.setattr(sizing, "free_memory", lambda _: free_memory)
    monkeypatch.setattr(load, "Stream", HostStream)
    for name in ("cuda", "tensorrt"):
        monkeypatch.setitem(
            PROVIDERS, name, dataclasses.replace(PROVIDERS[name], why_unavailable=lambda: None)
        )


def at(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(address))


class HostStream:
    captures = 0

    def __init__(self, device_id):
        self.device_id, self.handle, self._memory = device_id, 0, []

    def allocate_pinned(self, size):
        block = np.zeros(size + 256, np.uint8)
        self._memory.append(block[-block.ctypes.data % 256 :][:size])
        return self._memory[-1]

    def allocate(self, size):
        return self.allocate_pinned(size).ctypes.data

    def clear(self, address, size):
        ctypes.memset(address, 0, size)

    def copy(self, destination, source, size, direction):
        ctypes.memmove(destination, source, size)

    def copy_2d(self, destination, destination_pitch, source, source_pitch, width, height, direction):
        assert width <= min(destination_pitch, source_pitch)
        for row in range(height):
            ctypes.memmove(destination + row * destination_pitch, source + row * source_pitch, width)

    def capture(self, enqueue):
        HostStream.captures += 1
        return enqueue

    def select(self): ...
    def synchronize(self): ...
    def close(self): ...


class LateStream(HostStream):
    """Like a GPU, it is behind the host: nothing that is enqueued happens before the stream is waited for."""

    def __init__(self, device_id):
        super().__init__(device_id)
        self.waits, self._queue = 0, []
        for name in ("clear", "copy", "copy_2d"):
            setattr(self, name, self._late(getattr(self, name)))

    def capture(self, enqueue):
        return self._late(super().capture(enqueue))

    def synchronize(self):
        self.waits += 1
        self.catch_up()

    def catch_up(self):
        queue, self._queue = self._queue, []
        for function, arguments in queue:
            function(*arguments)

    def _late(self, function):
        return lambda *arguments: self._queue.append((function, arguments))


class Contrib(OpRun):
    op_domain = "com.microsoft"


def rms_norm(x, weight, epsilon):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon) * weight


class OnCpuProvider(OpRun):
    """Runs one node in ONNX Runtime, for the operators that only its CPU provider implements here."""

    _session = None

    def _run(self, *inputs, **_):
        node = self.onnx_node
        feed = {name: np.ascontiguousarray(x) for name, x in zip(node.input, inputs, strict=True) if name}
        self._session = self._session or self._open(feed)
        results = iter(self._session.run(None, feed))
        return tuple(next(results) if name else np.zeros(1) for name in node.output)

    def _open(self, feed):
        helper, node = onnx.helper, self.onnx_node
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for name, x in feed.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opsets = [helper.make_opsetid(*opset) for opset in self.run_params["opsets"].items()]
        graph = helper.make_graph([node], "node", inputs, outputs)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        options = ort().SessionOptions()
        options.intra_op_num_threads = 1
        return ort().InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


class SimplifiedLayerNormalization(OpRun):
    op_domain = ""

    def _run(self, x, weight, epsilon, **_):
        return (rms_norm(x, weight, epsilon),)


class SkipSimplifiedLayerNormalization(Contrib):
    def _run(self, x, skip, weight, epsilon):
        return rms_norm(x + skip, weight, epsilon), np.zeros(1), np.zeros(1), x + skip


class SwiGLU(Contrib):
    def _run(self, x, **_):
        gate, up = np.split(x, 2, axis=-1)
        return (gate / (1 + np.exp(-gate)) * up,)


class PagedAttention(Contrib):
    """After the operator's schema. Like the real kernels, it multiplies a block's unused end by zero."""

    def _run(self, qkv, _k, _v, keys, values, offsets, past, table, cos, sin, *more, **attributes):
        _, sinks, query_norm, key_norm, _, _, (widest, longest, shortest) = more
        heads, kv_heads, size = attributes["num_heads"], attributes["kv_num_heads"], keys.shape[1]
        widths = np.diff(offsets)
        assert offsets[0] == 0 and offsets[-1] == len(qkv) and 0 <= widths.min() <= widths.max() <= widest
        assert (past + widths).max() <= min(longest, table.shape[1] * size)
        assert shortest <= (past + widths).max() or not table.any()
        assert 0 <= table.min() <= table.max() < len(keys)
        row = np.repeat(np.arange(len(past)), widths)
        position = past[row] + np.arange(len(qkv)) - offsets[row]
        q, k, v = np.split(qkv.reshape(len(qkv), heads + 2 * kv_heads, -1), [heads, heads + kv_heads], axis=1)
        if "qk_norm_epsilon" in attributes:
            q, k = (
                rms_norm(x, w, attributes["qk_norm_epsilon"]) for x, w in ((q, query_norm), (k, key_norm))
            )
        if attributes["do_rotary"]:
            q, k = (_rotate(x, cos[position, None], sin[position, None]) for x in (q, k))
        cells = table[row, position // size], position % size
        keys[cells], values[cells] = k, v
        mixed = np.zeros_like(q)
        for index in np.flatnonzero(table[:, 0] * widths):  # not the padding, which lies in block 0
            own, blocks = row == index, table[index, : -(-(past[index] + widths[index]) // size)]
            k, v = (np.concatenate(x[blocks]).repeat(heads // kv_heads, axis=1) for x in (keys, values))
            scores = np.einsum("thd,lhd->htl", q[own], k) * attributes["scale"]
            if cap := attributes.get("softcap"):
                scores = cap * np.tanh(scores / cap)
            distance = position[own, None] - np.arange(len(k))
            visible = np.arange(len(k)) < past[index] + widths[index]
            if attributes.get("is_causal", 1):
                visible = visible & (distance >= 0)
            if window := attributes.get("local_window_size"):
                visible = visible & (distance < window)
            scores = np.where(visible, scores, -np.inf)
            largest = scores.max(-1, keepdims=True)
            weights = np.exp(scores - largest)
            total = weights.sum(-1, keepdims=True)
            if sinks is not None:
                total += np.exp(sinks[:, None, None] - largest)
            mixed[own] = np.einsum("htl,lhd->thd", weights / total, v)
        return mixed.reshape(len(qkv), -1), keys, values


def _rotate(x, cos, sin):
    half = cos.shape[-1]
    a, b, unrotated = np.split(x, [half, 2 * half], -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, unrotated], -1)


class PagedSession:
    """Runs an fp32 paged graph of a target or a head, on buffers that are bound by their addresses."""

    def __init__(self, path):
        model = onnx.load(path)
        self._graph = model.graph
        operators = [SimplifiedLayerNormalization, SkipSimplifiedLayerNormalization, SwiGLU, PagedAttention]
        others = {node.op_type for node in model.graph.node if node.domain} - {c.__name__ for c in operators}
        operators += [type(name, (OnCpuProvider,), {"op_domain": Contrib.op_domain}) for name in others]
        self._evaluator = ReferenceEvaluator(model, new_ops=operators)

    def run(self, names, feed):
        """As `InferenceSession.run`. The blocks in `feed` are written in place."""
        with np.errstate(all="ignore"):
            return self._evaluator.run(names, feed)

    def get_inputs(self):
        return [_argument(value) for value in self._graph.input]

    def get_outputs(self):
        return [_argument(value) for value in self._graph.output]

    def get_input_memory_infos(self):
        return [
            SimpleNamespace(name="Cpu" if v.name == "attention_bounds" else "Cuda") for v in self._graph.input
        ]

    def io_binding(self):
        def binder(arrays):
            return lambda name, _, __, kind, shape, address: arrays.update(
                {name: at(address, shape, onnx.helper.tensor_dtype_to_np_dtype(kind))}
            )

        inputs, outputs = {}, {}
        return SimpleNamespace(
            inputs=inputs,
            outputs=outputs,
            bind_input=binder(inputs),
            bind_output=binder(outputs),
            bind_ortvalue_input=lambda name, value: inputs.update(
                {name: at(value.data_ptr(), value.shape(), np.int32)}
            ),
        )

    def run_with_iobinding(self, binding, _):
        names = [name for name in binding.outputs if not name.startswith("present_blocks.")]
        for name, result in zip(names, self.run(names, binding.inputs), strict=True):
            binding.outputs[name][...] = result


def on_the_cpu(bundle, entry, variant, *_, **__):
    """In place of `open_session`: the CPU provider, which takes the stream's buffers for the host's."""
    session = ort().InferenceSession(bundle.path(variant.graph), providers=["CPUExecutionProvider"])

    def io_binding():
        binding = session.io_binding()
        return SimpleNamespace(
            real=binding,
            bind_input=lambda name, _, *buffer: binding.bind_input(name, "cpu", *buffer),
            bind_output=lambda name, _, *buffer: binding.bind_output(name, "cpu", *buffer),
        )

    return SimpleNamespace(
        get_inputs=session.get_inputs,
        get_outputs=session.get_outputs,
        get_input_memory_infos=lambda: [SimpleNamespace(name="Cuda") for _ in session.get_inputs()],
        io_binding=io_binding,
        run_with_iobinding=lambda binding, _: session.run_with_iobinding(binding.real),
    )


def _argument(value):
    tensor = value.type.tensor_type
    kind = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
    shape = [d.dim_param or d.dim_value for d in tensor.shape.dim]
    return SimpleNamespace(name=value.name, shape=shape, type=f"tensor({kind})")


class HostEngine:
    """Has the interface of TensorRT's engine, and refuses a shape outside the profile as that does."""

    device_memory_size_v2 = 0

    def __init__(self, graph: Path, profile):
        self.session, self.profile = (
            ort().InferenceSession(graph, providers=["CPUExecutionProvider"]),
            profile,
        )

    def create_execution_context(self, _):
        shapes, addresses = {}, {}

        def set_input_shape(name, shape):
            shapes[name], (least, _, most) = shape, self.profile[name]
            return all(a <= size <= b for a, size, b in zip(least, shape, most, strict=True))

        def set_tensor_address(name, address):
            addresses[name] = address
            return address % 256 == 0

        def execute_async_v3(_):
            types = {"tensor(int32)": np.int32, "tensor(float)": np.float32}
            feed = {
                a.name: at(addresses[a.name], shapes[a.name], types[a.type])
                for a in self.session.get_inputs()
            }
            for output, result in zip(self.session.get_outputs(), self.session.run(None, feed), strict=True):
                at(addresses[output.name], result.shape, result.dtype)[...] = result
            return True

        return SimpleNamespace(
            set_device_memory=lambda *_: None,
            **{f.__name__: f for f in (set_input_shape, set_tensor_address, execute_async_v3)},
        )
