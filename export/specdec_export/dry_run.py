"""`specdec-export --dry-run`: an export's refusals, and its needs, without fetching a weight."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from specdec.backend import available_memory
from specdec.bundle.hf_config import read_config, sampling_defaults
from specdec.errors import BundleError
from specdec_export.checkpoint.source import Source
from specdec_export.checkpoint.tokenizer import write_tokenizers
from specdec_export.estimate import Estimate, estimate
from specdec_export.job import Job
from specdec_export.preflight import check_job, refuse_unchecked_defaults

log = logging.getLogger("specdec.export")


def report(jobs: Sequence[Job], output: str | os.PathLike[str] | None, allow_pickle: bool) -> str:
    """Raises what the export would raise before it fetches the weights, but for lack of room."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "bundle")
        for job in jobs:
            check_job(job, output or folder)
        sampling_defaults(jobs[0].checkpoint.generation_folder)
        write_tokenizers([job.checkpoint for job in jobs], folder, Path(temporary))
        small_files = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    download = sum(_download_bytes(job.checkpoint.base, allow_pickle) for job in jobs)
    download += sum(_download_bytes(job.head.base, allow_pickle) for job in jobs if job.head)
    estimates = [estimate(job) for job in jobs]
    bundle = small_files + sum(graph.file_bytes for model in estimates for graph in model.graphs)
    bundle += sum(sum(job.encoder_bytes) for job in jobs)
    disk, memory = sum(job.disk_bytes for job in jobs), max(model.memory_bytes for model in estimates)
    _warn_of_shortage(jobs, Path(output or "."), download, disk, memory)

    lines = [line for job, model in zip(jobs, estimates, strict=True) for line in _describe(job, model)]
    lines += [
        f"download  {_size(download)} into the hub's cache" if download else "download  nothing",
        f"export    {_size(disk)} of free disk, and about {_size(memory)} of memory",
        f"bundle    {_size(bundle)} on disk",
    ]
    for graphs in zip(*(model.graphs for model in estimates), strict=True):
        state = sum(graph.state_bytes for graph in graphs)
        lines.append(
            f"run       on {graphs[0].build.provider}: {_size(sum(g.file_bytes for g in graphs))} of memory "
            f"for weights, and {_size(1000 * sum(g.token_bytes for g in graphs))} for each 1,000 tokens"
            + (f", and at least {_size(state)} for each sequence" if state else "")
        )
    return "\n".join(lines)


def _describe(job: Job, model: Estimate) -> Iterator[str]:
    checkpoint = job.checkpoint
    yield (
        f"{job.role:<10}{checkpoint.source.name} is supported: {checkpoint.config.model_type}, "
        f"{checkpoint.parameter_count / 1e6:,.0f}M parameters, {checkpoint.context_length:,} tokens"
    )
    for graph in model.graphs:
        build = graph.build
        finer = f" ({build.finer.precision} if it loses too much)" if build.finer else ""
        size = _size(graph.file_bytes)
        yield f"{'':<10}{build.provider}: {graph.kind} graph, {size} in {build.precision}{finer}"
    for build, encoder in zip(job.builds, job.encoder_bytes, strict=True):
        if encoder:
            yield f"{'':<10}{build.provider}: vision encoder, {_size(encoder)}"
    if job.head:
        yield f"{'head':<10}{job.head.source.name} is supported: {job.head.options.kind}"


def _download_bytes(source: Source, allow_pickle: bool) -> int:
    """The size of the weight files that are still on the hub. Refuses a checkpoint that has none."""
    remote: dict[str, int] | None = None
    for whole in ("model.safetensors", "pytorch_model.bin")[: 1 + allow_pickle]:
        shards = read_config(source.folder / f"{whole}.index.json").get("weight_map")
        is_sharded = isinstance(shards, dict) and not (source.folder / whole).is_file()
        names = set(map(str, dict(shards or {}).values())) if is_sharded else {whole}
        missing = {name for name in names if not (source.folder / name).is_file()}
        if missing and remote is None:
            remote = _file_sizes(source) if source.revision else {}
        if all(name in (remote or {}) for name in missing):
            return sum((remote or {})[name] for name in missing)
    cure = "" if allow_pickle else " If it has pytorch_model.bin and you trust it, pass --allow-pickle."
    raise BundleError(f"{source.name!r} lacks model.safetensors, or a shard of it.{cure}")


def _file_sizes(source: Source) -> dict[str, int]:
    from huggingface_hub import list_repo_tree

    try:
        return {f.path: getattr(f, "size", 0) for f in list_repo_tree(source.name, revision=source.revision)}
    except Exception as error:  # the versions of huggingface_hub use different HTTP libraries
        raise BundleError(
            f"The weights of {source.name!r} are not here, and the hub does not list them "
            f"({type(error).__name__}). Check the network and HF_HUB_OFFLINE."
        ) from error


def _warn_of_shortage(jobs: Sequence[Job], output: Path, download: int, disk: int, memory: int) -> None:
    """Only warnings, since the export may be meant for another machine."""
    nearest = next(parent for parent in (output.resolve() / "_").parents if parent.exists())
    needs = {nearest: disk}
    if download:
        cache = next(job.checkpoint.base.folder for job in jobs if job.checkpoint.base.revision)
        place = nearest if cache.stat().st_dev == nearest.stat().st_dev else cache
        needs[place] = needs.get(place, 0) + download
    for place, needed in needs.items():
        if (free := shutil.disk_usage(place).free) < needed:
            log.warning("The disk of %s has %s free, and would need %s.", place, _size(free), _size(needed))
    if (have := available_memory()) < memory:
        log.warning("This machine has %s of memory, and would need about %s.", _size(have), _size(memory))
    try:
        refuse_unchecked_defaults(jobs[0])
    except BundleError as error:
        log.warning("On this machine the export would be refused. %s", error)


def _size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:.{int(count < 1e7)}f} MB"
