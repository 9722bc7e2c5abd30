"""Runs in the environment that has onnxruntime-gpu, on the null driver, and prints what it saw as JSON."""

import dataclasses
import json
import sys
from concurrent.futures import ThreadPoolExecutor

from null_jobs import KERNELS, counted

from specdec.backend import PROVIDERS, LoadSettings, choose_provider, load_decoder, load_head
from specdec.backend.library import ort
from specdec.backend.session import nodes_left_over
from specdec.bundle import Bundle
from specdec.errors import SpecdecError
from specdec.kv_cache import Scorer, SequenceInput


def run(bundle, provider="cuda", passes=(), options=None, tuning=None, head=False, **settings):
    opened = Bundle.open(bundle)
    if reason := PROVIDERS[provider].why_unavailable():
        return {"error": reason}
    chosen = PROVIDERS[provider]
    chosen = dataclasses.replace(chosen, options={**chosen.options, **(options or {})})
    chosen = chosen if tuning is None else dataclasses.replace(chosen, tuning=tuning)

    def forward(inputs):
        KERNELS.value = b""
        return counted(lambda: scorer.forward([SequenceInput(*each) for each in inputs]))[1]

    # Otherwise it would ask the null TensorRT for plugins before it has read its options.
    ort().capi._pybind_state.register_tensorrt_plugins_as_custom_ops = lambda *_: None
    load = LoadSettings(reproducible=False, **{"cuda_kernel": False} | settings)
    try:
        model, loading = counted(lambda: load_decoder(opened, opened.manifest.target, chosen, load, "target"))
        scorer = Scorer(model)
        if head:  # the rest is then about the head
            model, _ = load_head(opened, model, load)
            scorer.prefill(0, [1] * 20)
            scorer = Scorer(model, target=scorer)
        with ThreadPoolExecutor(1) as elsewhere:
            counts = list(elsewhere.map(forward, passes))
    except SpecdecError as error:
        return {"error": f"{type(error).__name__}: {error}"}
    report = {
        "left_over": nodes_left_over(model.session, chosen),
        "options": model.session.get_provider_options()[chosen.runtime_names[0]],
        "loading": loading,
        "passes": counts,
        "kernels": KERNELS.value.decode(),
        "layout": type(model.layout).__name__,
        "recurrent": model.recurrent_states is not None,
        "max_batch_sequences": model.max_batch_sequences,
    }
    return report | {"closing": counted(model.close)[1]}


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
