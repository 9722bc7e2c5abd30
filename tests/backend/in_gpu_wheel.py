"""Runs in the environment that has onnxruntime-gpu, on the null driver, and prints what it saw as JSON."""

import ctypes
import dataclasses
import json
import sys

from specdec.backend import PROVIDERS, LoadSettings, choose_provider, load_decoder
from specdec.backend.library import ort
from specdec.backend.session import nodes_left_over
from specdec.bundle import Bundle
from specdec.errors import SpecdecError
from specdec.model import Row

COUNTERS = ("captures", "replays", "launches", "allocated", "uploaded", "downloaded", "captured_copies")


def counters():
    runtime = ctypes.CDLL("libcudart.so.13")
    return {name: ctypes.c_long.in_dll(runtime, f"null_{name}").value for name in COUNTERS}


def counted(action):
    before = counters()
    result = action()
    return result, {name: count - before[name] for name, count in counters().items()}


def run(bundle, provider="cuda", passes=(), options=None, **settings):
    opened = Bundle.open(bundle)
    chosen = choose_provider(provider)
    chosen = dataclasses.replace(chosen, options={**chosen.options, **(options or {})})
    # Otherwise it would ask the null TensorRT for plugins before it has read its options.
    ort().capi._pybind_state.register_tensorrt_plugins_as_custom_ops = lambda *_: None
    load = LoadSettings(reproducible=False, **settings)
    try:
        model, loading = counted(lambda: load_decoder(opened, opened.manifest.target, chosen, load, "target"))
        counts = [counted(lambda rows=rows: model.forward([Row(*row) for row in rows]))[1] for rows in passes]
    except SpecdecError as error:
        return {"error": f"{type(error).__name__}: {error}"}
    report = {
        "left_over": nodes_left_over(model.session, chosen),
        "options": model.session.get_provider_options()[chosen.runtime_names[0]],
        "loading": loading,
        "passes": counts,
    }
    model.close()
    return report


def kernels():
    """The CUDA provider's own table: [operator, domain, first and last opset, types by constraint]."""
    choose_provider("cuda")
    return [
        [kernel.op_name, kernel.domain, *kernel.version_range, kernel.type_constraints]
        for kernel in ort().capi._pybind_state.get_all_opkernel_def()
        if kernel.provider == PROVIDERS["cuda"].runtime_names[0]
    ]


if __name__ == "__main__":
    print(json.dumps([kernels() if job == "kernels" else run(**job) for job in json.loads(sys.argv[1])]))
