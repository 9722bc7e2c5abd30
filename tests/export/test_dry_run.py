"""`specdec-export --dry-run`, and the recipes that ship."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import tiny
from specdec.bundle import Bundle
from specdec_export.api import plan_jobs, run_jobs
from specdec_export.cli import main
from specdec_export.estimate import estimate
from specdec_export.plan.recipe import read_recipe, recipe_for, shipped_recipes


def run(*arguments: object, code: int = 0) -> str:
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.stderr
    return result.stderr if code else result.stdout


@pytest.fixture
def target(tiny_bundle: Path, tmp_path: Path) -> Path:
    return shutil.copytree(tiny_bundle.parent / "target", tmp_path / "target")


@pytest.mark.long
def test_the_estimate_is_near_the_real_graphs(tmp_path: Path) -> None:
    model = tiny.checkpoint(tmp_path / "model", hidden_size=256, intermediate_size=1024)
    jobs = plan_jobs(model, providers=["cpu", "webgpu"], precision=["cpu=int4", "webgpu=fp16"])
    run_jobs(jobs, tmp_path / "bundle", force=False)
    bundle = Bundle.open(tmp_path / "bundle")
    for graph, variant in zip(estimate(jobs[0]).graphs, bundle.manifest.target.variants, strict=True):
        assert graph.kind == variant.kind
        size = sum(file.size for file in bundle.files_of(variant).values())
        assert graph.file_bytes == pytest.approx(size, rel=0.1)


def test_a_dry_run_writes_nothing(target: Path, tmp_path: Path) -> None:
    assert "cpu: fused graph" in run(target, "--dry-run", "-o", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [target]
    assert "--output" in run(target, code=2)


@pytest.mark.parametrize(
    ("lost", "reason"), [("model.safetensors", "lacks model.safetensors"), ("tokenizer.json", "no tokenizer")]
)
def test_a_dry_run_refuses_half_a_checkpoint(target: Path, lost: str, reason: str) -> None:
    (target / lost).unlink()
    assert reason in run(target, "--dry-run", code=1)


def test_a_dry_run_refuses_mamba(target: Path) -> None:
    (target / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    assert "(MambaMixer) keeps a recurrent state" in run(target, "--dry-run", code=1)


def test_a_recipe_by_name_or_by_path(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    recipe = read_recipe("smollm2")
    assert recipe["draft"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert "Cannot read" in run("--recipe=models/smollm2.toml", "--dry-run", code=1)
    assert recipe_for(recipe["target"].lower()) == "smollm2"
    assert "--list-recipes" in run("--recipe=smolm2", "--dry-run", code=1)
    Path("models").mkdir()
    Path("models/smollm2.toml").write_text('target = "my/own"')
    assert read_recipe("models/smollm2.toml") == {"target": "my/own"}


def test_only_the_draft_of_an_automatic_recipe_may_be_left_out(
    target: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    recipe = read_recipe("qwen3-8b")
    for role in ("target", "draft"):  # a folder of that name is taken before the hub is asked
        shutil.copytree(target, recipe[role])
    Path(recipe["draft"], "model.safetensors").unlink()
    result = CliRunner().invoke(main, [recipe["target"], "--recipe=auto", "--provider=cpu", "-o", "out"])
    assert result.exit_code == 0 and "Warning: The recipe's draft is left out" in result.stderr
    assert Bundle.open("out").manifest.draft is None
    assert "model.safetensors" in run("--recipe=qwen3-8b", "--provider=cpu", "-o", "named", code=1)


def test_the_list_says_whether_each_recipe_has_run() -> None:
    rows = {line.split()[0]: line for line in run("--list-recipes").splitlines() if line[0] != " "}
    assert {name: "not run" not in row for name, row in rows.items()} == {
        name: fields["run"] for name, fields in shipped_recipes().items()
    }
