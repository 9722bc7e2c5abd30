"""From the providers and precisions that a user names to builds."""

import pytest

from specdec.backend import PROVIDERS
from specdec.errors import BundleError
from specdec_export.plan.precisions import plan_builds

without_gpu = pytest.mark.skipif(
    not PROVIDERS["cuda"].why_unavailable(), reason="about a machine with no GPU"
)


@without_gpu
def test_precisions_default_by_provider_and_the_draft_has_its_own() -> None:
    assert [[b.name for b in builds] for builds in plan_builds((), (), ())] == [["cpu-int8"], ["cpu-int4"]]
    target, draft = plan_builds(["cpu", "cuda", "webgpu"], ["fp32", "cuda=int4"], "webgpu=int8")
    assert [build.name for build in target] == ["cpu-fp32", "cuda-int4", "webgpu-fp32"]
    assert [build.name for build in draft] == ["cpu-int4", "cuda-fp16", "webgpu-int8"]


@pytest.mark.parametrize(
    ("providers", "precision", "message"),
    [
        ("cpu", "bf16", "cpu provider does not run bf16"),
        ("cuda", "fp32", "--precision cuda=fp16"),
        ("tensorrt", "int8", "tensorrt provider does not run int8"),
        ("cpu", "cuda=fp16", "Add --provider cuda"),
        ("cpu", ["int8", "int4"], "Both int8 and int4"),
        ("cpu", "int3", "not a precision"),
        ("cpu", "=int8", "not a provider"),
        ("metal", (), "not a provider"),
    ],
)
def test_an_impossible_precision_is_refused(providers: str, precision: str, message: str) -> None:
    with pytest.raises(BundleError, match=message):
        plan_builds(providers, precision, ())
