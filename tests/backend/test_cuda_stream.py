"""Our CUDA stream, through the real cuda-bindings, on the null driver."""

import sys

import pytest

from backend.support import needs_gpu_wheel, null_jobs
from specdec.backend.devices import cuda_stream
from specdec.errors import ProviderError


@pytest.fixture(scope="module")
def reports(null_driver):
    jobs = ("copies", "devices", "captures")
    found = null_jobs(null_driver, *({"job": job} for job in jobs), NULL_GPU_COUNT=2)
    return dict(zip(jobs, found, strict=True))


@needs_gpu_wheel
def test_rows_are_copied_in_all_directions_from_a_new_thread(reports):
    report = reports["copies"]
    assert report["result"] == [[0, 1, 2, 3, 0, 0], [10, 11, 12, 13, 0, 0], [20, 21, 22, 23, 0, 0]]
    assert (report["counts"]["uploaded"], report["counts"]["downloaded"]) == (12, 12)
    assert report["far apart"] == [[0, 1, 2, 3], [10, 11, 12, 13]]
    assert report["closing"]["held"] == -(21 + 15)


@needs_gpu_wheel
def test_memory_lands_on_the_streams_gpu_whatever_the_thread_used_last(reports):
    report = reports["devices"]
    assert (report["landed"], report["current"]) == ([0, 1, 0, 0], 1)
    assert report["missing"].startswith("cuDeviceGet: ")


@needs_gpu_wheel
def test_a_capture_fails_on_what_a_pass_must_not_do_and_the_stream_lives_on(reports):
    errors = dict(reports["captures"])
    assert errors.pop("a pass") is None
    assert {name: error.partition(":")[0] for name, error in errors.items()} == {
        "two copies up": "cuMemcpyHtoDAsync",
        "two copies down": "cuMemcpyDtoHAsync",
        "a wait for the stream": "cuStreamSynchronize",
        "a wait for an event": "cuStreamEndCapture",
        "a host callback": "cuStreamEndCapture",
    }


def test_a_missing_cuda_bindings_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(ProviderError, match=r"cuda-bindings cannot be imported.*\n.*extra `gpu`"):
        cuda_stream.driver_api.__wrapped__()
