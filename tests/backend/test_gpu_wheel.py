"""The real onnxruntime-gpu wheel with no GPU: how it fails, and all that it can do on a null driver.

`. .ci/gpu-wheel.sh` installs it. No kernel runs here, so nothing below looks at a logit.
"""

import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import onnx
import pytest

from specdec.backend import nvidia
from specdec.bundle import Bundle

HERE = Path(__file__).parent
WHEEL = Path(os.environ.get("SPECDEC_TEST_GPU_WHEEL", ""))
LIBRARIES = (nvidia.DRIVER, *nvidia.CUDA_LIBRARIES, nvidia.CUDNN)

pytestmark = pytest.mark.skipif(
    not WHEEL.name or sys.platform != "linux" or nvidia.driver() is not None,
    reason="needs `. .ci/gpu-wheel.sh`, on Linux with no NVIDIA driver",
)


@pytest.fixture(scope="module")
def null_driver(tmp_path_factory):
    """A folder of libraries that stand in for NVIDIA's."""
    folder, work = tmp_path_factory.mktemp("null-driver"), tmp_path_factory.mktemp("null-sources")
    providers = WHEEL.glob("lib/*/site-packages/onnxruntime/capi/libonnxruntime_providers_*.so")
    needed = subprocess.check_output(["nm", "-D", "-u", *providers], text=True)
    rest = sorted(set(re.findall(r"\b(?:__)?cu\w+|\bcreate\w+_INTERNAL", needed)))
    (work / "rest.c").write_text(
        "".join(f"__attribute__((weak)) int {n}(void) {{ return 0; }}\n" for n in rest)
    )
    subprocess.check_call(["cc", "-c", "-fPIC", HERE / "null_cuda.c", "rest.c"], cwd=work)
    for name in (*LIBRARIES, *nvidia.TENSORRT_LIBRARIES):
        link = f"-Wl,-soname,{name},--default-symver"
        subprocess.check_call(["cc", "-shared", "-o", folder / name, "null_cuda.o", "rest.o", link], cwd=work)
    return folder


def python(*arguments, **environment):
    command = [WHEEL / "bin/python", *map(str, arguments)]
    environment = {"LD_LIBRARY_PATH": "", "PYTHONPATH": ""} | {k: str(v) for k, v in environment.items()}
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)


def generate(bundle, provider, **environment):
    main = "from specdec.cli.main import main; main()"
    return python(
        "-c", main, "generate", bundle, "Hi", "--max-tokens=3", "--provider", provider, **environment
    )


def on_null_driver(folder, *jobs):
    done = python(HERE / "in_gpu_wheel.py", json.dumps(jobs, default=str), LD_LIBRARY_PATH=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("provider", "present", "named"),
    [
        ("cuda", (), ["no NVIDIA driver", "driver 580"]),
        ("tensorrt", (), ["no NVIDIA driver", "TensorRT 10 is missing"]),
        ("cuda", LIBRARIES[:2], ["libcublasLt.so.13 is missing", "`gpu` extra"]),
        ("tensorrt", LIBRARIES, ["load: TensorRT 10 is missing", "`tensorrt` extra"]),
    ],
)
def test_what_is_missing_is_named_in_two_lines(full_bundle, null_driver, tmp_path, provider, present, named):
    for name in present:
        (tmp_path / name).symlink_to(null_driver / name)
    done = generate(full_bundle, provider, LD_LIBRARY_PATH=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 2), done.stderr
    assert all(words in done.stderr for words in named), done.stderr


def test_both_wheels_at_once_are_named(full_bundle, tmp_path):
    record = tmp_path / "onnxruntime-1.32.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(metadata.distribution("onnxruntime").read_text("METADATA"))
    done = generate(full_bundle, "cuda", PYTHONPATH=tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 2)
    assert "both installed" in done.stderr


def test_auto_takes_the_cpu_and_says_why(full_bundle):
    done = generate(full_bundle, "auto")
    assert done.returncode == 0
    assert "took cpu, because cuda cannot load: there is no NVIDIA driver" in done.stderr


def test_every_node_has_a_cuda_kernel_for_its_types(null_driver, gpu_bundles):
    (table,) = on_null_driver(null_driver, "kernels")
    from onnxruntime.capi._pybind_state import get_all_operator_schema

    schemas = sorted(get_all_operator_schema(), key=lambda schema: schema.since_version)
    for folder in gpu_bundles.values():
        bundle = Bundle.open(folder)
        (variant,) = (v for v in bundle.manifest.target.variants if v.provider == "cuda")
        model = onnx.load(bundle.path(variant.graph), load_external_data=False)
        opsets = {opset.domain: opset.version for opset in model.opset_import}
        known = [*model.graph.input, *model.graph.output, *model.graph.value_info]
        types = {value.name: value.type.tensor_type.elem_type for value in known}
        types |= {tensor.name: tensor.data_type for tensor in model.graph.initializer}
        for node in model.graph.node:
            key = (node.op_type, node.domain)
            *_, schema = (
                s for s in schemas if (s.name, s.domain) == key and s.since_version <= opsets[node.domain]
            )
            # The graph states only some types. The provider itself checks the rest, in the next test.
            given = [
                (formal.typeStr, f"tensor({onnx.TensorProto.DataType.Name(types[name]).lower()})")
                for formal, name in zip(schema.inputs, node.input, strict=False)
                if name in types
            ]
            assert any(
                (name, domain) == key
                and first <= schema.since_version <= last
                and all(kind in allowed.get(formal, [kind]) for formal, kind in given)
                for name, domain, first, last, allowed in table
            ), f"{folder}: CUDA has no kernel for {node.name} with {given}"


def test_the_cuda_provider_takes_every_node_and_captures_it(null_driver, gpu_bundles):
    passes = [[(0, 0, [1] * 40, 1)], [(0, 40, [1, 2, 3], 3)], [(0, 41, [1], 1), (1, 0, [1] * 5, 2)]]
    jobs = [{"bundle": folder, "slots": 2, "passes": passes} for folder in gpu_bundles.values()]
    for name, report in zip(gpu_bundles, on_null_driver(null_driver, *jobs), strict=True):
        assert report.get("error") is None, name
        assert report["left_over"] == {}, name
        assert [counts["captures"] for counts in report["passes"]] == [0, 1, 0], name
        # A replay would repeat such a copy from host memory that has long been given to something else.
        assert report["passes"][1]["captured_copies"] == 0, name


def test_a_replay_launches_no_kernel_and_copies_only_ids_and_candidates(null_driver, full_bundle):
    passes = [[(0, 0, [1] * 40, 0)], [(0, 40, [1, 2, 3], 3)], [(0, 41, [4, 5, 6], 3)], [(1, 0, [7, 8, 9], 3)]]
    job = {"bundle": full_bundle, "slots": 2, "passes": passes}
    captured, plain = on_null_driver(null_driver, job, job | {"graph_capture": False})
    prefill, _, again, other_slot = captured["passes"]
    assert (prefill["captures"], prefill["replays"], prefill["downloaded"]) == (0, 0, 0)
    nothing = dict.fromkeys(again, 0)
    assert again == nothing | {"replays": 1, "uploaded": 3 * 4 + 2 * 4, "downloaded": 3 * (2 * 64 + 1) * 4}
    assert (other_slot["captures"], other_slot["replays"]) == (0, 1)
    assert all(counts["launches"] and not counts["replays"] for counts in plain["passes"])


def test_the_cuda_provider_reads_every_option_as_meant(null_driver, full_bundle):
    job = {"bundle": full_bundle, "memory_limit": 1 << 30}
    right, misspelled = on_null_driver(null_driver, job, job | {"options": {"use_tf_32": "0"}})
    assert right["options"].items() >= {
        ("device_id", "0"),
        ("gpu_mem_limit", str(1 << 30)),
        ("enable_cuda_graph", "1"),
        ("use_tf32", "0"),
        ("arena_extend_strategy", "kSameAsRequested"),
    }
    assert "use_tf_32" in misspelled["error"]


def test_the_tensorrt_provider_accepts_every_option(null_driver, full_bundle, tmp_path):
    job = {"bundle": full_bundle, "provider": "tensorrt", "memory_limit": 1 << 30, "cache_dir": tmp_path}
    right = python(HERE / "in_gpu_wheel.py", json.dumps([job], default=str), LD_LIBRARY_PATH=null_driver)
    assert "null TensorRT ends here" in right.stderr  # it had read the options, and went on to the library
    assert "is wrong" not in right.stderr  # how it answers a profile that it cannot parse
    (misspelled,) = on_null_driver(null_driver, job | {"options": {"trt_engine_cache_enable_": "True"}})
    assert "trt_engine_cache_enable_" in misspelled["error"]
    assert not list(tmp_path.rglob("complete"))


def test_device_memory(null_driver, full_bundle):
    cache = Bundle.open(full_bundle).manifest.target.variants[1].cache
    needed = 50 * (512 + 256) * cache.bytes_per_token
    job = {"bundle": full_bundle, "slots": 50}
    fits, too_little, no_device = on_null_driver(
        null_driver, job, job | {"memory_limit": needed // 2}, job | {"device_id": 1}
    )
    assert needed < fits["loading"]["allocated"] < 1.2 * needed
    assert re.match("ProviderError.*out of memory on cuda.\nLower max_context", too_little["error"])
    assert "no cuda device 1: this machine has 1" in no_device["error"]
