"""Every kernel that a planner can choose compiles with the real NVRTC, with no warning and no spill."""

import itertools
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from cuda import test_attention, test_linear
from cuda.choices import BITS, attention_schedules, linear_schedules
from cuda.machines import A100, H100, RTX_4090
from cuda.test_primitives import Probe
from cuda.test_reduce_logits import reduction
from cuda.test_rows import embedding, norm
from specdec.backend.kernels.cuda.call import FLOAT_TYPES

WHEEL = Path(os.environ.get("SPECDEC_TEST_GPU_WHEEL", ""))
pytestmark = pytest.mark.skipif(not WHEEL.name, reason="needs `. .ci/gpu-wheel.sh`")

CARDS = {(8, 0): A100, (8, 6): RTX_4090, (8, 9): RTX_4090, (9, 0): H100, (10, 0): H100, (12, 0): RTX_4090}
"""For each compute capability, a card with as much shared memory."""
FORMATS = [(16, 32), *itertools.product(BITS[1:], (32, 64, 128, 256))]
"""The bits of a weight, and the size of a block."""

COMPILE = """
import json, sys, types
from specdec.backend.kernels.cuda.compiler import compile_with_log

for name, program, capability in json.load(sys.stdin):
    kernel = types.SimpleNamespace(name=name, program=program)
    print(json.dumps(compile_with_log(kernel, capability, "--ptxas-options=--verbose")[1]))
"""


def kernels_of(node):
    return [launch.kernel for launch in node.plan()[0]]


def linear_kernels(card):
    """Pairs of a kernel and its family, whose members differ only in the types of their numbers."""
    for dtype, (bits, block) in itertools.product(FLOAT_TYPES, FORMATS):
        for schedule, has in itertools.product(linear_schedules(bits, (card,)), ("", "norm")):
            with test_linear.scheduled(schedule):
                *before, kernel = kernels_of(test_linear.linear(dtype, bits, size=256, block=block, has=has))
            yield kernel, schedule.tile._replace(stages=0)
            yield from ((each, each.source) for each in before)


def attention_kernels(card):
    for dtype, size in itertools.product(FLOAT_TYPES, test_attention.HEAD_SIZES):
        node = test_attention.Layer((1,), dtype, size, kv_heads=1).node(test_attention.Run(0, 1, 1))
        for schedule in attention_schedules(size, (card,)):
            with test_attention.scheduled(schedule):
                *before, kernel = kernels_of(node)
            yield kernel, (size, schedule.query_warps) if size in (64, 128, 256) else kernel.source
            yield from ((each, each.source) for each in before)


def other_kernels(card):
    nodes = [reduction(np.zeros((1, size))) for size in (100, 262_208)]
    for dtype in FLOAT_TYPES:
        nodes += [embedding(dtype, bits, 256, block) for bits, block in FORMATS]
        nodes += [norm(dtype, size) for size in (64, 4096)]
    probes = [Probe("probes.cuh", f"EachPrimitive<{number}>") for number in FLOAT_TYPES.values()]
    for kernel in (*itertools.chain(*map(kernels_of, nodes)), *probes):
        yield kernel, kernel.name.partition("<")[0]


KINDS = {"linear": linear_kernels, "attention": attention_kernels, "other": other_kernels}


def faults(pairs):
    """What is wrong with each pair of a kernel and a compute capability."""
    done = subprocess.run(
        [WHEEL / "bin/python", "-c", COMPILE],
        input=json.dumps([(kernel.name, kernel.program, capability) for kernel, capability in pairs]),
        env=os.environ | {"LD_LIBRARY_PATH": str(WHEEL / "nvrtc/nvidia/cu13/lib"), "PYTHONPATH": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found = []
    for (kernel, capability), log in zip(pairs, map(json.loads, done.stdout.splitlines()), strict=True):
        spills = re.findall(r"(\d+) bytes spill", log)
        assert spills, f"the compiler does not tell of spills: {log}"
        if "warning" in log.lower() or any(map(int, spills)):
            found.append(f"{kernel.name} for {capability}: {log}")
    return found


def test_one_kernel_of_each_family_compiles_cleanly():
    """The families take the compute capabilities in turn."""
    families = {}
    for capability, card in CARDS.items():
        for kernel, family in itertools.chain(*(kind(card) for kind in KINDS.values())):
            families.setdefault(family, {}).setdefault(capability, []).append(kernel)
    pairs = []
    for turn, family in enumerate(families.values()):
        capability, kernels = list(family.items())[turn % len(family)]
        pairs.append((kernels[7 * turn % len(kernels)], capability))
    assert {capability for _, capability in pairs} == set(CARDS)
    assert not (found := faults(pairs)), "\n".join(found)


def test_a_spill_and_a_warning_are_noticed():
    kernels = [Probe("probes.cuh", name) for name in ("Spilling", "Careless<0>")]
    spill, warning = faults([(kernel, (8, 0)) for kernel in kernels])
    assert "warning" not in spill and "never referenced" in warning


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("capability", CARDS, ids=lambda capability: "{}.{}".format(*capability))
def test_every_kernel_compiles_cleanly(capability, kind):
    pairs = [(kernel, capability) for kernel in dict(KINDS[kind](CARDS[capability]))]
    assert not (found := faults(pairs)), "\n".join(found)
