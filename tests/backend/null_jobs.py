"""Jobs for the environment that has onnxruntime-gpu, on the null driver. They drive a stream or one graph.

The argument is a JSON list of jobs, each with the name of a function here under "job". The reports are
printed as JSON. in_gpu_wheel.py does the same for whole models, and null_engines.py for engines.
"""

import ctypes
import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

import numpy as np
import onnx

from specdec.backend import LoadSettings, choose_provider, pick_variant
from specdec.backend.devices.cuda_stream import (
    MAX_PITCH,
    ON_DEVICE,
    TO_DEVICE,
    TO_HOST,
    CudaError,
    Stream,
    free_memory,
)
from specdec.backend.library import ort
from specdec.backend.session import check_device, nodes_left_over, open_session
from specdec.bundle import BLOCK_SIZE, Bundle
from specdec.bundle.outline import read_outline
from specdec.errors import ProviderError

COUNTERS = (
    "captures",
    "replays",
    "launches",
    "timings",
    "waits",
    "allocated",
    "held",
    "uploaded",
    "downloaded",
)
CUDA = ctypes.CDLL("libcudart.so.13")
KERNELS = (ctypes.c_char * (1 << 20)).in_dll(CUDA, "null_kernels")


def counter(name):
    return ctypes.c_long.in_dll(CUDA, f"null_{name}").value


def counted(action):
    """The action's result, and how far it has moved each counter."""
    before = {name: counter(name) for name in COUNTERS}
    result = action()
    return result, {name: counter(name) - before[name] for name in COUNTERS}


def refusal(action):
    try:
        action()
    except (CudaError, RuntimeError) as error:
        return str(error)
    return None


def copies():
    """Sends a 3 x 4 corner of a table up, across and down, with another pitch at each stop."""
    stream = Stream(0)
    source, result = stream.allocate_pinned(50), stream.allocate_pinned(18)
    source[:] = range(50)
    first, second = stream.allocate(21), stream.allocate(15)

    def round_trip():
        stream.copy_2d(first, 7, source.ctypes.data, 10, 4, 3, TO_DEVICE)
        stream.copy_2d(second, 5, first, 7, 4, 3, ON_DEVICE)
        stream.copy_2d(result.ctypes.data, 6, second, 5, 4, 3, TO_HOST)
        stream.synchronize()

    with ThreadPoolExecutor(1) as new_thread:
        _, counts = new_thread.submit(counted, round_trip).result()
    report = {"result": result.reshape(3, 6).tolist(), "counts": counts}
    far_apart = np.zeros(MAX_PITCH + 5, np.uint8)  # only two of its pages are ever touched
    stream.copy_2d(far_apart.ctypes.data, MAX_PITCH + 1, second, 5, 4, 2, TO_HOST)
    report["far apart"] = [far_apart[:4].tolist(), far_apart[-4:].tolist()]
    return report | {"closing": counted(stream.close)[1]}


def devices():
    """The GPU on which each allocation lands, while the host program and another stream switch GPUs."""
    streams, landed = [Stream(0), Stream(1)], []
    for index in (0, 1, 0, 0):
        CUDA.cudaSetDevice(1 - index)
        streams[index].allocate(16)
        landed.append(counter("device"))
    streams[1].select()
    CUDA.cudaGetDevice(ctypes.byref(current := ctypes.c_int()))
    return {"landed": landed, "current": current.value, "missing": refusal(lambda: free_memory(2))}


def captures():
    """For some things that a pass might do, the error that capturing it gives."""
    stream = Stream(0)
    host, device = stream.allocate_pinned(8).ctypes.data, stream.allocate(8)

    def copying(*directions):
        for direction in directions:
            ends = (host, device) if direction == TO_HOST else (device, host)
            stream.copy(*ends, 8, direction)

    actions = {
        "two copies up": lambda: copying(TO_DEVICE, TO_DEVICE),
        "two copies down": lambda: copying(TO_HOST, TO_HOST),
        "a wait for the stream": stream.synchronize,
        "a wait for an event": CUDA.cudaEventSynchronize,
        "a host callback": CUDA.cudaLaunchHostFunc,
        "a pass": lambda: copying(TO_DEVICE, ON_DEVICE, ON_DEVICE, TO_HOST),
    }
    return {name: refusal(lambda a=action: stream.capture(a)()) for name, action in actions.items()}


def graph(bundle, file="model.onnx", passes=((4, 1),), slots=1, capacity=512, capture=True, **settings):
    """Runs a graph of the target's folder on zeros. A pass is (tokens, scored positions) of `slots` rows.

    With `capture`, each pass is then captured too. Nothing is allocated between the counts but by the graph.
    """
    opened, provider, stream = Bundle.open(bundle), choose_provider("cuda"), Stream(0)
    entry = opened.manifest.target
    (variant,) = (variant for variant in entry.variants if variant.provider == "cuda")
    name = PurePosixPath(variant.graph).with_name(file).as_posix()
    arguments = (opened, entry, variant, read_outline(opened.path(name)), provider, LoadSettings(**settings))
    try:
        session, loading = counted(lambda: open_session(*arguments, "target", graph=name, stream=stream))
    except ProviderError as error:
        return {"error": str(error)}
    ports = onnx.load(opened.path(name), load_external_data=False).graph
    options = ort().RunOptions()
    options.log_severity_level = 4
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    report = {"loading": loading, "left_over": nodes_left_over(session, provider), "passes": []}
    buffers = {}
    for tokens, scored in passes:
        binding, staging, address = _bind(session, ports, stream, buffers, tokens, scored, slots, capacity)

        def enqueue(binding=binding, staging=staging, address=address):
            stream.copy(address, staging.ctypes.data, staging.nbytes, TO_DEVICE)
            session.run_with_iobinding(binding, options)
            stream.copy(staging.ctypes.data, address, staging.nbytes, TO_HOST)

        KERNELS.value = b""
        _, counts = counted(enqueue)
        kernels = [line.split() for line in KERNELS.value.decode().splitlines()]
        counts["kernels"] = [[kernel, *map(int, grid)] for *grid, kernel in kernels]
        counts["capture_error"] = refusal(lambda e=enqueue: stream.capture(e)) if capture else None
        report["passes"].append(counts)
    stream.close()
    return report


def card(bundle, provider):
    """What `check_device` says of the null GPU, for the bundle's graph on that provider."""
    try:
        chosen = choose_provider(provider)
        check_device(chosen, 0, pick_variant(Bundle.open(bundle).manifest.target, chosen))
    except ProviderError as error:
        return str(error)
    return None


def _bind(session, ports, stream, buffers, tokens, scored, slots, capacity):
    """Returns the binding, and a host and a device buffer that stand for a pass's upload and download."""
    blocks = -(-capacity // BLOCK_SIZE)
    sizes = {"tokens": tokens, "width": tokens, "wanted": scored, "capacity": capacity}
    sizes |= {"slots": slots, "slots + 1": slots + 1, "rows": slots, "rows + 1": slots + 1}
    sizes |= {"blocks": slots * blocks, "blocks_in_a_row": blocks}
    sizes |= {"run": 18 * slots + tokens + 4, "settled": 15 * slots + tokens, "open": 15 * slots}
    widest = 1 if tokens == slots else tokens
    host_values = {"total_sequence_length": [capacity], "attention_bounds": [widest, capacity, 0]}
    places = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
    on_host = {argument.name for argument, place in places if place.name == "Cpu"}
    binding = session.io_binding()
    for port in (*ports.input, *ports.output):
        tensor = port.type.tensor_type
        shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in tensor.shape.dim]
        values = np.array(host_values.get(port.name, 0), np.int32)
        if port.name in on_host:
            binding.bind_ortvalue_input(port.name, ort().OrtValue.ortvalue_from_numpy(values))
            continue
        size = math.prod(shape) * onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
        past = port.name.replace("present.", "past_key_values.").replace("present_", "past_")
        if (past, size) not in buffers:
            buffers[past, size] = stream.allocate(size)
        stream.copy(buffers[past, size], values.ctypes.data, min(size, values.nbytes), TO_DEVICE)
        bind = binding.bind_input if port in ports.input else binding.bind_output
        bind(port.name, "cuda", 0, tensor.elem_type, shape, buffers[past, size])
    return binding, stream.allocate_pinned(16), stream.allocate(16)


if __name__ == "__main__":
    print(json.dumps([globals()[job.pop("job", "graph")](**job) for job in json.loads(sys.argv[1])]))
