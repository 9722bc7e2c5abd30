"""Takes one architecture through the real export in fp32, and compares its logits with transformers'."""

import contextlib
import copy
import logging
import multiprocessing
import resource
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM

from specdec.backend import LoadSettings, choose_provider, load_decoder
from specdec.bundle import Bundle
from specdec.errors import SpecdecError
from specdec.kv_cache import Scorer, SequenceInput
from specdec_export.api import plan_jobs, run_jobs
from specdec_export.job import Job
from specdec_export.plan.extras import has_transformers_5
from specdec_export.preflight import check_job

from . import models

if has_transformers_5():
    from transformers.initialization import no_init_weights
else:
    from transformers.modeling_utils import no_init_weights

_TOLERANCE = 2e-4
"""Of the largest logit."""
_LENGTH = 48  # four windows
_PREFILL = 40


class Outcome(NamedTuple):
    graph: Literal["fused", "optimum", "refused", "wrong", "untried"]
    """`wrong` is for logits that differ. `untried` is a failure of the small model, not of the export."""
    reason: str = ""


def warm_up() -> None:
    """Export once in this process, so that all that is imported on first use is imported only once."""
    torch.set_num_threads(1)
    logging.getLogger("specdec").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        _try("llama", Path(folder))


def run(model_type: str, seconds: int, gigabytes: int) -> Outcome:
    """In a fork of this process, which has these limits."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=_limited, args=(model_type, Path(folder), seconds, gigabytes, sender))
        child.start()
        sender.close()
        outcome = Outcome("untried", "it passed the limit on time or memory")
        with contextlib.suppress(EOFError):
            if receiver.poll(5 * seconds):
                outcome = receiver.recv()
        child.kill()
        child.join()
    return outcome


def _limited(model_type: str, folder: Path, seconds: int, gigabytes: int, sender: Connection) -> None:
    pages = int(Path("/proc/self/statm").read_text(encoding="ascii").split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (gigabytes << 30),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    try:
        sender.send(_try(model_type, folder))
    except Exception as error:  # whatever the export or transformers raises
        sender.send(Outcome("untried", f"no small model of it runs: {error!r:.300}"))


def _try(model_type: str, folder: Path) -> Outcome:
    try:
        try:
            config = models.small_config(model_type)
            _check_buildable(config)
        except Exception:  # the small sizes do not suit it, but its usual ones may still be refused
            config = models.default_config(model_type)
            _check_buildable(config)
            _plan(config, folder)
            raise
        return _export(config, folder)
    except SpecdecError as error:
        return Outcome("refused", str(error).replace(str(folder / "model"), "model"))


def _check_buildable(config: Any) -> None:
    """Raises what transformers does. Such a configuration would be refused, whatever its architecture."""
    with init_empty_weights(), no_init_weights(), contextlib.suppress(ImportError):
        if not config.is_encoder_decoder:
            AutoModelForCausalLM.from_config(copy.deepcopy(config))


def _plan(config: Any, folder: Path) -> Job:
    """A refusal needs no weights."""
    config.save_pretrained(folder / "model")
    (job,) = plan_jobs(folder / "model", providers="cpu", precision="fp32", max_context=models.CONTEXT)
    check_job(job, folder / "bundle")
    return job


def _export(config: Any, folder: Path) -> Outcome:
    source, bundle = folder / "model", folder / "bundle"
    job, model = _plan(config, folder), models.random_model(config)
    ids = torch.randint(3, 256, (1, _LENGTH))
    with torch.no_grad():
        wanted = model(ids, use_cache=False).logits[0].numpy()
    model.save_pretrained(source)
    models.save_tokenizer(source)
    run_jobs([job], bundle, force=False)
    error_size = np.abs(_logits(bundle, ids[0].tolist()) - wanted).max() / np.abs(wanted).max()
    if not error_size <= _TOLERANCE:
        return Outcome("wrong", f"its logits differ by {error_size:.1g} of the largest")
    return Outcome("optimum", job.why_not_fused) if job.why_not_fused else Outcome("fused")


def _logits(folder: Path, ids: list[int]) -> np.ndarray:
    """From a prefill, a single step and a wider one."""
    bundle, rows = Bundle.open(folder), []
    settings = LoadSettings(threads=1, reproducible=False, slots=1)
    decoder = load_decoder(bundle, bundle.manifest.target, choose_provider("cpu"), settings, "target")
    with contextlib.closing(decoder):
        scorer = Scorer(decoder)
        for start, end in ((0, _PREFILL), (_PREFILL, _PREFILL + 1), (_PREFILL + 1, len(ids))):
            result = scorer.forward([SequenceInput(0, start, ids[start:end], end - start)])
            rows += [np.array(result.logits(row)) for row in range(end - start)]
    return np.array(rows)
