"""The graphs themselves on the real CUDA provider, over a null driver that poses as a T4, an A100 or an H100.

No kernel runs, so these tests look at launches, captures and allocations, and at no logit.
"""

import dataclasses
from functools import cache

import onnx
import pytest

import families
import heads
import tiny
from backend.support import altered, needs_gpu_wheel, null_jobs
from specdec.backend.providers import cuda_operators, nvidia
from specdec.backend.scratch import FIXED_BYTES, scratch_bytes
from specdec.bundle import MAX_STEP, Bundle
from specdec.bundle.outline import read_outline
from specdec_export import export_bundle

CAPACITY = 4096
WIDE = {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": CAPACITY}
MANY_EXPERTS = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 32, "head_dim": 64}
MODELS = {
    "dense": (lambda: tiny.model(head_dim=64, vocab_size=4099, **WIDE), "fp16"),
    "heads of 512": (lambda: tiny.model(head_dim=512, **WIDE), "fp16"),
    "llama4": (lambda: families.model("llama4", **WIDE), "fp16"),
    "experts": (lambda: families.model("qwen3_moe", **MANY_EXPERTS), "fp16"),
    "int4 experts": (lambda: families.model("qwen3_moe", **MANY_EXPERTS), "int4"),
    "lfm2": (lambda: families.model("lfm2"), "fp16"),
    "qwen3_next": (lambda: families.model("qwen3_next"), "int8"),
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    @cache
    def export(name):
        folder = tmp_path_factory.mktemp("card")
        if name in MODELS:
            model, precision = MODELS[name]
            options = {"precision": precision}
            source = tiny.save(folder / "source", model())
        else:
            options = {"draft": getattr(heads, name)(folder / "head")}
            source = heads.target(folder / "source")
        with pytest.MonkeyPatch.context() as patch:  # the self-check is slow, and is tested elsewhere
            # `head` comes first: imported under the other patch, it would keep the stand-in for good.
            for module in ("head", "compare"):
                patch.setattr(f"specdec_export.check.{module}.why_not_checked", lambda *_: "it is left out")
            export_bundle(source, folder / "bundle", providers="cuda", **options)
        return folder / "bundle"

    return export


def graph_of(folder, file="model.onnx"):
    opened = Bundle.open(folder)
    return opened.path(opened.manifest.target.variants[0].graph).with_name(file)


def kernels(counts):
    return " ".join(name for name, *_ in counts["kernels"])


@needs_gpu_wheel
@pytest.mark.parametrize("sm", [*(pytest.param(sm, marks=pytest.mark.long) for sm in (75, 80)), 90])
def test_every_kind_of_graph_is_placed_and_captured(null_driver, bundle, sm):
    graphs = [("dense", "model.onnx"), ("lfm2", "model.onnx"), ("eagle3", "head.onnx")]
    if sm >= 80:
        graphs += [(name, "paged.onnx") for name in ("dense", "lfm2", "qwen3_next", "experts", "eagle3")]
        graphs += [("eagle3", "paged_head.onnx"), ("dflash", "paged_head.onnx"), ("llama4", "model.onnx")]
    jobs = [{"bundle": bundle(n), "file": f, "slots": 2, "passes": [(10, 8), (2, 2)]} for n, f in graphs]
    for graph, report in zip(graphs, null_jobs(null_driver, *jobs, sm=sm), strict=True):
        width = {"CPUExecutionProvider": {"Gather": 1, "Cast": 1}}  # Llama 4's mask reads it from a shape
        assert report["left_over"] == (width if graph[0] == "llama4" else {}), graph
        for counts in report["passes"]:
            assert (counts["capture_error"], counts["uploaded"], counts["downloaded"]) == (None, 16, 16), (
                graph
            )
        assert not read_outline(graph_of(bundle(graph[0]), graph[1])).waits_for_device, graph
        assert ("flash" in kernels(report["passes"][0])) == (sm >= 80), graph


@needs_gpu_wheel
def test_an_older_llama_4_runs_but_is_not_captured(null_driver, bundle, tmp_path):
    def squeeze_the_length(copy, _):
        path = next(copy.rglob("model.onnx"))
        model = onnx.load(path, load_external_data=False)
        nodes = [onnx.helper.make_node("Squeeze", ["total_sequence_length"], ["total"]), *model.graph.node]
        for node in nodes:
            if node.op_type == "Range" and node.input[1] == "total_sequence_length":
                node.input[1] = "total"
        graph = model.graph
        graph.CopyFrom(onnx.helper.make_graph(nodes, "older", graph.input, graph.output, graph.initializer))
        path.write_bytes(model.SerializeToString())

    older = altered(bundle("llama4"), tmp_path / "older", squeeze_the_length)
    assert read_outline(graph_of(older)).waits_for_device
    ((counts,),) = (report["passes"] for report in null_jobs(null_driver, {"bundle": older}))
    assert counts["launches"] and counts["downloaded"] > 16 and "capture" in counts["capture_error"]
    job = {"bundle": older, "passes": [[(0, 0, [1] * 40, 1)], [(0, 40, [1], 1)]]}
    (loaded,) = null_jobs(null_driver, job, script="in_gpu_wheel.py")
    assert loaded.get("error") is None and loaded["loading"]["captures"] == 0
    assert [(counts["replays"], counts["launches"] > 0) for counts in loaded["passes"]] == [(0, True)] * 2


@needs_gpu_wheel
def test_the_softmax_denominator_is_summed_alike_for_one_position_and_for_many(null_driver, bundle):
    (report,) = null_jobs(null_driver, {"bundle": bundle("dense"), "passes": [(4, 1), (4, 4)]})
    one, many = ([k for k in counts["kernels"] if "reduce_matrix" in k[0]] for counts in report["passes"])
    ((name, blocks_in_a_row, rows, _),) = one
    assert "reduce_matrix_columns" in name  # reduce_matrix_rows is the one with atomic adds
    assert (rows, many) == (2, [[name, blocks_in_a_row, 8, 1]])


@needs_gpu_wheel
def test_experts_are_timed_once_for_each_power_of_two_and_never_if_reproducible(null_driver, bundle):
    job = {"bundle": bundle("experts"), "passes": [(n, 1) for n in (8, 5, 4, 3)], "capture": False}
    quantised = job | {"bundle": bundle("int4 experts"), "reproducible": True}
    reports = null_jobs(null_driver, job, quantised, job | {"reproducible": True}, sm=90)
    timed = [[counts["timings"] > 0 for counts in report["passes"]] for report in reports]
    assert timed == [[True, False, True, False], [False] * 4, [False] * 4]
    # This is the kernel that `why_not_reproducible` knows of.
    assert ["FusedFinalize" in kernels(report["passes"][0]) for report in reports[1:]] == [False, True]


def test_experts_that_may_not_repeat_are_named(bundle, monkeypatch):
    floats, integers, dense = (
        read_outline(graph_of(bundle(n))) for n in ("experts", "int4 experts", "dense")
    )
    top_two = dataclasses.replace(floats, experts={dataclasses.replace(e, top_k=2) for e in floats.experts})

    def reason(outline, capability):
        return cuda_operators.why_not_reproducible(outline, nvidia.Gpu("Card", capability, 0))

    monkeypatch.setenv(cuda_operators.UNTIMED_EXPERTS, "0")
    assert "timing" in reason(integers, "9.0") and reason(dense, "9.0") is None
    cuda_operators.stop_timing_experts()
    assert "order that varies" in reason(floats, "9.0")
    assert {reason(floats, "8.0"), reason(integers, "9.0"), reason(top_two, "9.0")} == {None}


@needs_gpu_wheel
def test_experts_are_refused_below_8_0(null_driver, bundle):
    (report,) = null_jobs(null_driver, {"bundle": bundle("experts")}, sm=75)
    assert "experts of the target" in report["error"] and "8.0, and the Null GPU has 7.5" in report["error"]


@needs_gpu_wheel
def test_a_tensorrt_engine_is_not_held_to_onnx_runtimes_cards(null_driver, in_place_bundle, full_bundle):
    cases = [(in_place_bundle, "tensorrt"), (full_bundle, "tensorrt"), (in_place_bundle, "cuda")]
    jobs = [{"job": "card", "bundle": folder, "provider": provider} for folder, provider in cases]
    engine, *others = null_jobs(null_driver, *jobs, sm=130)
    assert engine is None and all("onnxruntime-gpu has code only" in refusal for refusal in others)


@pytest.mark.parametrize(
    ("platform", "accepted"),
    [
        ("linux-x86_64", "7.5 8.0 8.6 8.7 8.9 9.0 12.0"),
        ("linux-aarch64", "8.7 8.9 9.0 10.0 10.3 11.0 12.0 12.1"),
        ("win-amd64", "7.5 8.0 8.6 8.7 8.9 12.0"),
    ],
)
def test_each_platforms_wheel_has_its_own_cards(monkeypatch, platform, accepted):
    monkeypatch.setattr(nvidia.sysconfig, "get_platform", lambda: platform)
    monkeypatch.setattr(nvidia, "installed", lambda *_: {"onnxruntime-gpu": "1.32.0"})
    capabilities = ["7.0", "7.5", "8.0", "8.6", "8.7", "8.9", "9.0", "10.0", "10.3", "11.0", "12.0", "12.1"]
    cards = [nvidia.Gpu("Card", capability, 0) for capability in capabilities]
    assert [card.capability for card in cards if not nvidia.unfit(card)] == accepted.split()
    assert [card.capability for card in cards if nvidia.unfit(card, ort_kernels=False)] == ["7.0"]


def estimate(folder, file="model.onnx", sm=80, provider="cuda", **sizes):
    """Without the fixed part, which would hide every term of a model this small."""
    target = Bundle.open(folder).manifest.target
    outline = read_outline(graph_of(folder, file))
    place = {"provider_name": provider, "paged": file == "paged.onnx", "capability": divmod(sm, 10)}
    return scratch_bytes(outline, target, target.variants[0], **place, **sizes, num_logits=1) - FIXED_BYTES


@needs_gpu_wheel
@pytest.mark.parametrize(
    ("sm", "cases"),
    [
        (75, [("dense", "model.onnx", 3, CAPACITY)]),
        (
            90,
            [
                ("llama4", "model.onnx", 2, CAPACITY),
                ("heads of 512", "model.onnx", 3, CAPACITY),
                ("heads of 512", "paged.onnx", 3, CAPACITY),
                ("experts", "paged.onnx", 1, 512),
                ("int4 experts", "paged.onnx", 1, 512),
            ],
        ),
    ],
)
def test_scratch_covers_what_the_provider_allocates_and_little_more(null_driver, bundle, sm, cases):
    passes = [(MAX_STEP, 1), (16, 1)]
    jobs = [
        {"bundle": bundle(name), "file": file, "slots": slots, "capacity": capacity, "passes": passes}
        for name, file, slots, capacity in cases
    ]
    for job, report in zip(jobs, null_jobs(null_driver, *jobs, sm=sm), strict=True):
        allocated = sum(counts["held"] for counts in report["passes"])
        expected = estimate(job["bundle"], job["file"], sm, slots=job["slots"], capacity=job["capacity"])
        assert 8 << 20 < allocated <= expected < 2 * allocated, (job, allocated, expected)


def test_scratch_grows_with_the_cache_only_where_attention_copies_it(bundle, in_place_bundle):
    def growth(folder, **place):
        small, large = (estimate(folder, slots=4, capacity=n, **place) for n in (1000, 2000))
        assert estimate(folder, slots=5, capacity=2000, **place) >= large
        return large - small

    assert growth(bundle("dense")) == growth(bundle("dense"), file="paged.onnx") == 0
    cache = Bundle.open(in_place_bundle).manifest.target.variants[0].cache
    assert growth(in_place_bundle, provider="tensorrt") == 4 * 1000 * cache.bytes_per_token // cache.layers
    assert estimate(bundle("dense"), provider="webgpu", slots=1, capacity=1) == -FIXED_BYTES
