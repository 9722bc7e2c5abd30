"""The operators Embedding and Norm."""

import numpy as np
import pytest

from cuda import reference
from cuda.machines import H100
from cuda.nodes import BY_NAME, Node, assert_close, assert_same_bits, generator, normal, random_matrix
from specdec.backend.kernels.cuda.call import FLOAT_TYPES, Call, Refusal, Tensor


def embedding(dtype="float16", bits=16, size=72, block=32):
    inputs = random_matrix(generator(), dtype, 11, size, bits, block)
    return Node("Embedding", dtype, inputs | {"ids": np.int32([10, 0, 3, 3])}, {"output_size": size})


def norm(dtype="float16", size=72, **attributes):
    random = generator()
    x = normal(random, dtype, 3, size, spread=np.array([[0.1], [1], [3000]]), mean=0.5)
    inputs = {"x": x, "weight": normal(random, dtype, size), "bias": normal(random, dtype, size)}
    return Node("Norm", dtype, inputs, {"epsilon": 0.01} | attributes)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(
    ("bits", "size", "block"),
    [
        (16, 8, 0),
        (16, 1032, 0),
        *((bits, 5 * block, block) for bits in (8, 4) for block in (32, 64, 128, 256)),
    ],
)
def test_an_embedding_is_its_row_rounded_once(machine, dtype, bits, size, block):
    node = embedding(dtype, bits, size, block)
    assert_same_bits(node.run(machine), node.expected(reference.embedding).astype(dtype))


def test_an_id_that_is_no_row_reads_no_foreign_memory(machine):
    assert np.isfinite(embedding().but(ids=np.int32([-1, 11, 2**31 - 1, -(2**31)])).run(machine)).all()


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("size", [8, 256, 264, 4104])
@pytest.mark.parametrize("changes", [{"bias": None}, {"centred": 1}], ids=["rms", "layer"])
def test_a_norm(machine, dtype, size, changes):
    node = norm(dtype, size).but(**changes)
    y = node.run(machine)
    assert_close(y, node.expected(reference.norm), dtype, roundings=0.01)
    assert_same_bits(node.but(x=node.inputs["x"][1:2]).run(machine, backwards=True), y[1:2])


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        (embedding(size=12), "no multiple of 8"),
        (embedding().but(output_size=64), "values has the wrong shape"),
        (embedding().but(ids=np.int64([1])), "ids is no tensor"),
        (embedding()._replace(dtype="bfloat16"), "another type"),
        (embedding(bits=4, size=64).but(output_size=128), "neither 8 bits nor 4"),
        (norm(size=12), "no multiple of 8"),
        (norm("float32"), "not of floats of 16 bits"),
        (norm().but(weight=np.ones(64, np.float16)), "weight has the wrong shape"),
        (norm().but(bias=np.ones(64, np.float16)), "bias has the wrong shape"),
    ],
)
def test_what_does_not_fit_is_refused(node, complaint):
    with pytest.raises(Refusal, match=complaint):
        node.plan()


def test_a_misaligned_tensor_is_refused():
    operator = BY_NAME["Norm"]
    inputs = [Tensor(4096 + 8, (1, 8), "float16"), Tensor(8192, (8,), "float16"), None]
    with pytest.raises(Refusal, match="x is misaligned"):
        operator.plan(Call(inputs, operator.attributes, None, H100))
