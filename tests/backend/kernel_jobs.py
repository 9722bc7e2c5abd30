"""Jobs as in null_jobs.py, for models on our CUDA kernel. The null driver runs its kernels on the CPU."""

import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor

from null_jobs import counted

from specdec import Engine
from specdec.backend import LoadSettings, choose_provider, load_decoder
from specdec.backend.layouts import cuda_kernel
from specdec.bundle import Bundle
from specdec.doctor.examination import examine
from specdec.errors import SpecdecError
from specdec.kv_cache import Scorer, SequenceInput

cuda_kernel.WIDTHS = (1, 8, 48)  # each further width brings kernels to compile, and a pass to emulate
SMALL = {"max_context": 400, "max_sequences": 2}


def logits(bundle, passes):
    """The logits of each pass, and what CUDA was asked for in all. An input ends in its parents."""
    opened = Bundle.open(bundle)
    settings = LoadSettings(slots=2, context_length=400)
    model = load_decoder(opened, opened.manifest.target, choose_provider("cuda"), settings, "target")
    scorer = Scorer(model)

    def forward(inputs):
        scores = scorer.forward([SequenceInput(*item, 1.0, parents) for *item, parents in inputs])
        return [scores.logits(index).tolist() for index in range(len(scores.denominator))]

    with contextlib.closing(model):
        found, counts = counted(lambda: [forward(inputs) for inputs in passes])
    return {"logits": found, "counts": counts}


def texts(bundle, prompts, requests, **load):
    """For each set of options, the greedy tokens after each prompt and how many were drafted."""
    try:
        engine = Engine.load(bundle, provider="cuda", **SMALL | load)
    except SpecdecError as error:
        return {"error": str(error)}
    with engine:
        report = {"kernel": engine.kernel, "reproducible": engine.reproducible, "tokens": [], "accepted": []}
        for options in requests:
            results = engine.generate_batch(prompts, max_tokens=8, temperature=0, ignore_eos=True, **options)
            report["tokens"].append([result.token_ids for result in results])
            report["accepted"].append(sum(result.stats.accepted for result in results))
    return report


def on_two_gpus(**job):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda device_id: texts(**job, device_id=device_id), (0, 1)))


def doctor(bundle):
    """Its findings, up to that about the target's kernel."""
    findings = {}
    for finding in examine(bundle, provider="cuda", **SMALL):
        findings[finding.check] = [finding.status, finding.summary]
        if finding.check == "target kernel":
            break
    return findings


if __name__ == "__main__":
    print(json.dumps([globals()[job.pop("job")](**job) for job in json.loads(sys.argv[1])]))
