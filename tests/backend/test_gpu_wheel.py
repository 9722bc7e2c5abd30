"""The real onnxruntime-gpu wheel with no GPU: how it fails, and all that it can do on a null driver.

`. .ci/gpu-wheel.sh` installs it. No kernel runs here, so nothing below looks at a logit.
"""

import itertools
import json
import re
from importlib import metadata
from pathlib import Path

import onnx
import pytest

import tiny
from backend.support import LIBRARIES, WHEEL, needs_gpu_wheel
from backend.support import python_with_gpu_wheel as python
from specdec.backend import PROVIDERS
from specdec.bundle import Bundle
from specdec_export import export_bundle

HERE = Path(__file__).parent
pytestmark = needs_gpu_wheel


def generate(bundle, provider, **environment):
    main = "from specdec.cli.main import main; main()"
    return python(
        "-c", main, "generate", bundle, "Hi", "--max-tokens=3", "--provider", provider, **environment
    )


def on_null_driver(folder, *jobs, **environment):
    done = python(
        HERE / "in_gpu_wheel.py", json.dumps(jobs, default=str), LD_LIBRARY_PATH=folder, **environment
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("provider", "present", "named"),
    [
        ("cuda", (), ["no NVIDIA driver", "driver 580"]),
        ("tensorrt", (), ["no NVIDIA driver", "TensorRT 10 is missing"]),
        ("cuda", LIBRARIES[:2], ["libcublasLt.so.13 is missing", "extra `gpu`"]),
        ("tensorrt", LIBRARIES, ["load: TensorRT 10 is missing", "extra `tensorrt`"]),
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
    for folder, graph in itertools.product(gpu_bundles.values(), ("model.onnx", "paged.onnx")):
        bundle = Bundle.open(folder)
        (variant,) = (v for v in bundle.manifest.target.variants if v.provider == "cuda")
        model = onnx.load(bundle.path(variant.graph).with_name(graph), load_external_data=False)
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


@pytest.mark.parametrize("paged", [True, False])
def test_the_cuda_provider_takes_every_node_and_captures_only_at_load(null_driver, gpu_bundles, paged):
    passes = [[(0, 0, [1] * 40, 1)], [(0, 40, [1, 2, 3], 3)], [(0, 41, [1], 1), (1, 0, [1] * 5, 2)]]
    jobs = [{"bundle": f, "slots": 2, "passes": passes, "paged_cache": paged} for f in gpu_bundles.values()]
    for name, report in zip(gpu_bundles, on_null_driver(null_driver, *jobs), strict=True):
        assert report.get("error") is None, name
        assert report["left_over"] == {}, name
        # The passes run on another thread than the load did.
        assert [counts["replays"] for counts in report["passes"]] == [paged, 1, paged], name
        assert [(counts["captures"], counts["allocated"]) for counts in report["passes"]] == [(0, 0)] * 3, (
            name
        )


def test_a_replay_launches_no_kernel_and_brings_only_the_candidates(null_driver, full_bundle):
    passes = [[(0, 0, [1] * 40, 0)], [(0, 40, [1, 2, 3], 3)], [(0, 41, [4], 1), (1, 0, [7, 8, 9], 3)]]
    job = {"bundle": full_bundle, "slots": 2, "passes": passes, "drafts_by_token": True}
    captured, plain = on_null_driver(null_driver, job, job | {"graph_capture": False})
    assert [(counts["replays"], counts["launches"]) for counts in captured["passes"]] == [(1, 0)] * 3
    assert all(counts["launches"] and not counts["replays"] for counts in plain["passes"])
    assert plain["passes"][2]["downloaded"] == 4 * (2 * 64 + 1) * 4 and plain["passes"][2]["uploaded"] < 200


def launches(null_driver, bundle, passes, **settings):
    """(grid, name) of each kernel of the last pass."""
    job = {"bundle": bundle, "passes": passes, "graph_capture": False, "drafts_by_token": True} | settings
    (report,) = on_null_driver(null_driver, job)
    return [(tuple(map(int, line.split()[:3])), line.split()[3]) for line in report["kernels"].splitlines()]


def test_one_request_splits_a_long_context_and_pays_for_no_idle_slot(null_driver, tmp_path):
    source = tiny.checkpoint(tmp_path / "source", "qwen3", head_dim=64, max_position_embeddings=4096)
    export_bundle(source, tmp_path / "bundle", providers="cuda")
    passes = [[(0, start, [1] * 250, 0)] for start in range(0, 4000, 250)] + [[(0, 4000, [1] * 4, 4)]]
    alone, of_many = (launches(null_driver, tmp_path / "bundle", passes, slots=n) for n in (1, 32))
    assert alone == of_many
    names = " ".join(name for _, name in alone)
    assert names.count("splitkv_combine") == names.count("SwiGLU") == 2
    assert names.count("LayerNorm") == 5 and names.count("QkNormRotary") == 4  # the q/k norms are fused


def test_a_head_of_an_odd_size_is_not_expanded_in_every_step(null_driver, gpu_bundles):
    kernels = launches(null_driver, gpu_bundles["gpt2 int4"], [[(0, 0, [1], 1)]], tuning={})
    assert [name for _, name in kernels if "Dequantize" in name] == []
    assert sum("MatMulFloatInt4" in name or "MatMulFloat4" in name for _, name in kernels) == 9


def test_the_cuda_provider_reads_every_option_as_meant(null_driver, full_bundle):
    job = {"bundle": full_bundle, "memory_limit": 1 << 30}
    right, misspelled = on_null_driver(null_driver, job, job | {"options": {"use_tf_32": "0"}})
    assert right["options"].items() >= {
        ("device_id", "0"),
        ("gpu_mem_limit", str(1 << 30)),
        ("has_user_compute_stream", "1"),
        ("use_tf32", "0"),
        ("arena_extend_strategy", "kSameAsRequested"),
    }
    assert "use_tf_32" in misspelled["error"]
    (library,) = WHEEL.glob("lib/*/site-packages/onnxruntime/capi/*providers_cuda.so")
    known = library.read_bytes() + next(library.parent.glob("*pybind11*.so")).read_bytes()
    cuda = PROVIDERS["cuda"]  # a session takes any key without a word
    assert [key for key in (*cuda.session_config, *cuda.tuning) if key.encode() + b"\0" not in known] == []


@pytest.mark.parametrize(
    ("sm", "bundle", "words"),
    [
        (
            70,
            "llama fp16",
            "the Null GPU has compute capability 7.0, and onnxruntime-gpu has code only for 7.5",
        ),
        (100, "llama fp16", "compute capability 10.0, and onnxruntime-gpu has code only"),
        (75, "llama bf16", "bf16 needs 8.0"),
        (120, "llama fp16", None),
        (75, "llama fp16", None),
    ],
)
def test_a_card_is_refused_by_name(null_driver, gpu_bundles, sm, bundle, words):
    (report,) = on_null_driver(null_driver, {"bundle": gpu_bundles[bundle]}, NULL_GPU_SM=sm)
    if words:
        assert words in report["error"]
    else:
        assert report["layout"] == ("PagedAttentionLayout" if sm >= 80 else "ContiguousLayout")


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
    needed = 50 * 512 * cache.bytes_per_token
    job = {"bundle": full_bundle, "slots": 50}
    fits, too_little, no_device = on_null_driver(
        null_driver, job, job | {"memory_limit": 400_000}, job | {"device_id": 1}
    )
    assert (
        needed < fits["loading"]["held"] < 2 * needed and fits["closing"]["held"] == -fits["loading"]["held"]
    )
    assert re.match("ProviderError.*out of memory on cuda.\nLower max_context", too_little["error"])
    assert "no cuda device 1: this machine has 1" in no_device["error"]
