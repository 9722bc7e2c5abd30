"""The kinds of head that can be trained, and what a run needs of each."""

from collections.abc import Callable
from typing import Any, NamedTuple

from specdec_export.train import folder, objective, start
from specdec_export.train.dspark import DSpark
from specdec_export.train.head import Head
from specdec_export.train.network import Network


class Kind(NamedTuple):
    network: Callable[[int, int], Network]
    initialise: Callable[..., None]
    loss: Callable[..., Any]
    acceptance: Callable[..., list[float]]
    describe: Callable[..., dict[str, Any]]


def find_kind(name: str) -> Kind:
    if name == "dspark":
        return Kind(
            DSpark,
            start.initialise_dspark,
            objective.block_loss,
            objective.block_acceptance,
            folder.describe_dspark,
        )
    return Kind(Head, start.initialise, objective.loss, objective.acceptance, folder.describe)
