"""transformers' logits and the calibration, both from one forward pass."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

import tiny
from exported import expected, text_ids
from specdec.bundle import Bundle
from specdec_export.check.reference import reference_logits
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source
from specdec_export.trace import modules


def test_the_stored_reference_is_transformers(tiny_bundle: Path) -> None:
    bundle = Bundle.open(tiny_bundle)
    stored = np.load(bundle.path(bundle.manifest.target.reference))
    logits = expected(tiny.model(), stored["token_ids"].tolist())
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert stored["top_ids"].shape == (tiny.CONTEXT, 64)
    np.testing.assert_allclose(stored["top_logprobs"], -np.sort(-logprobs)[:, :64], atol=1e-4)


def test_calibration_shows_each_linear_layer_its_own_inputs(tiny_bundle: Path) -> None:
    checkpoint = Checkpoint(Source.find(tiny_bundle.parent / "target"))
    seen = []
    logits = reference_logits(
        checkpoint,
        text_ids(20),
        calibration_ids=text_ids(50)[5:],
        parts=modules.find_parts(checkpoint),
        observer=SimpleNamespace(observe=lambda *observed: seen.append(observed)),
    )
    np.testing.assert_allclose(logits, expected(tiny.model(), text_ids(20)), atol=1e-4)
    assert [linear.role for linear, _, _ in seen] == ["qkv", "o", "gate_up", "down"] * 2 + ["head"]
    assert all(weight.shape == p.shape and inputs.shape == (45, p.shape[1]) for p, weight, inputs in seen)
    _, head, hidden = seen[-1]
    np.testing.assert_allclose(hidden[:20] @ head.T, expected(tiny.model(), text_ids(25)[5:]), atol=1e-4)
