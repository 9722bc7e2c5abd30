"""A model that needs the other extra gets the command that installs it, from its configuration alone."""

import json
from pathlib import Path

import pytest

import tiny
from specdec.errors import BundleError
from specdec.installing import extra_hint
from specdec_export import export_bundle
from specdec_export.checkpoint.configuration import make_config
from specdec_export.plan.extras import OPTIMUM_DECODERS, has_transformers_5


def refusal(folder: Path, **config: object) -> str:
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(BundleError) as caught:
        export_bundle(folder, folder.with_name(f"{folder.name}-bundle"), providers="cpu")
    return str(caught.value)


@tiny.needs_optimum
@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe_text", "gemma4", "ministral3"])
def test_a_newer_family_names_export_latest(model_type: str, tmp_path: Path) -> None:
    message = refusal(tmp_path, model_type=model_type)
    assert message.endswith(extra_hint("export-latest")) and " optimum optimum-onnx && " in message


@tiny.needs_optimum
def test_a_clamp_that_transformers_4_ignores_names_export_latest(tmp_path: Path) -> None:
    message = refusal(tmp_path, model_type="gpt_oss", swiglu_limit=1.5)
    assert "swiglu_limit" in message and message.endswith(extra_hint("export-latest"))


@pytest.mark.parametrize("name", ["num_experts", "num_local_experts"])
def test_qwen3_moe_has_its_experts_under_either_releases_name(name: str) -> None:
    assert make_config("model", {"model_type": "qwen3_moe", name: 6}).num_experts == 6


@pytest.mark.skipif(not has_transformers_5(), reason="needs the export-latest extra")
def test_a_stock_graph_names_export(tmp_path: Path) -> None:
    assert refusal(tmp_path, model_type="gptj", n_layer=1).endswith(extra_hint("export"))


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("mamba2", "no attention layer"), ("falcon_mamba", "a recurrent state"), ("jamba", "a recurrent state")],
)
def test_other_mamba_models_are_refused_under_either_extra(
    model_type: str, reason: str, tmp_path: Path
) -> None:
    message = refusal(tmp_path, model_type=model_type, num_hidden_layers=2)
    assert reason in message and "pip install" not in message


@tiny.needs_optimum
def test_the_list_of_decoders_is_optimums() -> None:
    import optimum.exporters.onnx.model_configs  # noqa: F401 (registers them)
    from optimum.exporters.tasks import TasksManager

    known = TasksManager._SUPPORTED_MODEL_TYPE
    decoders = {name for name in known if "text-generation-with-past" in known[name].get("onnx", ())}
    assert decoders == OPTIMUM_DECODERS
