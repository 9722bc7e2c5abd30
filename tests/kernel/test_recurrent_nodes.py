"""What the recurrent operators do with damaged inputs. tests/backend/test_recurrent.py has their results."""

import contextlib
import random

import pytest

from kernel.test_operators import REFUSALS, Node, damaged, ints, normal

# Two slots with three rows of history each, and three tokens: row 9 is the neutral one.
RUN = {
    "x": normal(3, 68),
    "history": normal(2, 3, 68),
    "weight": normal(2, 40),
    "bias": normal(40),
    "history_index": ints([[0, 6, 7], [8, 4, 5]]),
    "run_index": ints([0, 6, 7, 4, 5, 8, 9, 9]),
    "run_offsets": ints([0, 8]),
}
RULE = {
    "matrix": normal(2, 2, 12, 8),
    "a_log": normal(2),
    "dt_bias": normal(2),
    "settled_index": ints([1, 4, 7]),
    "settled_offsets": ints([0, 1, 3]),
    "open_index": ints([2, 5]),
    "open_offsets": ints([0, 1, 2]),
    "result_index": ints([0, 3, 4]),
}
NODES = [Node("Convolve", RUN | {"token_index": ints([1, 2, 5])}, {}), Node("DeltaNet", RUN | RULE, {})]


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@pytest.mark.parametrize("node", NODES, ids=lambda node: node.kind)
def test_random_damage_ends_in_a_result_or_an_error(node):
    node.run()
    chance, results = random.Random(0), 0
    for name in chance.choices(list(node.inputs), k=200):
        with contextlib.suppress(*REFUSALS):
            node.changed(**{name: damaged(node.inputs[name], chance)}).run()
            results += 1
    assert 0 < results < 100
