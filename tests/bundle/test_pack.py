"""What `specdec pack` takes, and what it refuses."""

import json
import shutil
import subprocess
import sys
from contextlib import nullcontext

import onnx
import pytest
from click.testing import CliRunner
from onnx import TensorProto, helper

import stock_models
from specdec import BundleError, Engine, SpecdecError, __version__
from specdec.bundle import Bundle, CacheShape, SamplingDefaults
from specdec.bundle.pack import pack
from specdec.cli.main import main


@pytest.fixture
def source(tmp_path):
    return stock_models.save(tmp_path / "source")


def edit_json(path, change):
    tree = json.loads(path.read_text())
    change(tree)
    path.write_text(json.dumps(tree))


def test_the_manifest_describes_the_graph(source, tmp_path):
    (source / "notes.txt").write_text("not part of the model")
    manifest = pack(source, tmp_path / "bundle")
    (variant,) = manifest.target.variants
    assert Bundle.open(tmp_path / "bundle").manifest == manifest
    assert (variant.provider, variant.precision, variant.kind) == ("cpu", "fp32", "stock")
    assert (variant.cache, variant.check.status) == (CacheShape(1, 2, 16, "float32"), "not run")
    assert (manifest.target.vocab_size, manifest.target.context_length) == (400, 96)
    assert manifest.exporter_version == __version__
    assert (manifest.end_tokens, manifest.sampling) == ((2, 0), SamplingDefaults())
    assert {name.rpartition("/")[2] for name in manifest.files} == {
        "model.onnx",
        "model.onnx.data",
        "source.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }


def test_provider_and_sampling_come_from_the_builders_settings(source, tmp_path):
    def change(tree):
        tree["model"]["decoder"]["session_options"]["provider_options"] = [{"cuda": {}}]
        tree["search"] = {"do_sample": True, "temperature": 0.6, "top_k": 20}

    edit_json(source / "genai_config.json", change)
    manifest = pack(source, tmp_path / "a")
    assert [variant.provider for variant in manifest.target.variants] == ["cuda"]
    assert manifest.sampling == SamplingDefaults(True, 0.6, 20)
    variants = pack(source, tmp_path / "b", providers=["cpu", "cuda"]).target.variants
    assert [variant.provider for variant in variants] == ["cpu", "cuda"]


FACTORS = {"short_factor": [1.0], "long_factor": [2.0]}
ORIGINAL = {"original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({"rope_scaling": {"type": "longrope", **FACTORS}, **ORIGINAL}, 32),
        ({"text_config": {"rope_scaling": {"type": "su", **FACTORS}, **ORIGINAL}}, 32),
        ({"rope_parameters": {"rope_type": "longrope", **FACTORS, **ORIGINAL}}, 32),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 48}, 48),
        (
            {"rope_parameters": {"full_attention": {"rope_type": "dynamic"}}, "max_position_embeddings": 48},
            48,
        ),
        ({"use_dynamic_ntk": True, "seq_length": 40, "max_position_embeddings": 96}, 40),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 3.0, **ORIGINAL}}, 96),
    ],
)
def test_the_context_ends_where_the_rotary_frequencies_change(source, tmp_path, config, context):
    (source / "config.json").write_text(json.dumps(config))
    assert pack(source, tmp_path / "bundle").target.context_length == context


def test_the_builders_long_phi_needs_the_checkpoints_configuration(source, tmp_path):
    edit_json(
        source / "genai_config.json", lambda tree: tree["model"].update(type="phi3", context_length=8192)
    )
    with pytest.raises(BundleError, match=r"Copy the checkpoint's config\.json"):
        pack(source, tmp_path / "bundle")
    (source / "config.json").write_text(json.dumps({"model_type": "phi3", "rope_scaling": FACTORS}))
    assert pack(source, tmp_path / "bundle").target.context_length == 4096


@pytest.mark.parametrize(
    ("config", "softcap", "lacking"),
    [
        ({"attn_logit_softcapping": 50.0}, 0.0, "attn_logit_softcapping"),
        ({"model_type": "gemma2"}, 0.0, "attn_logit_softcapping"),
        ({"model_type": "gemma2"}, 50.0, "final_logit_softcapping"),
        ({"model_type": "gemma2", "final_logit_softcapping": None}, 50.0, None),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, 0.0, None),
    ],
)
def test_a_graph_must_have_the_soft_caps_of_its_configuration(tmp_path, config, softcap, lacking):
    model = stock_models.graph()
    model.graph.node[8].attribute.append(helper.make_attribute("softcap", softcap))
    source = stock_models.save(tmp_path / "source", model)
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(BundleError, match=f"{lacking}.*specdec-export") if lacking else nullcontext():
        pack(source, tmp_path / "bundle")


def test_the_hubs_layout_with_links_and_several_graphs(source, tmp_path):
    (source / "genai_config.json").unlink()
    (source / "config.json").write_text('{"model_type": "llama", "n_positions": 64}')
    model = onnx.load(source / "model.onnx", load_external_data=False)
    for port in model.graph.input[2:]:
        port.type.tensor_type.shape.dim[3].dim_value = 16
    (source / "model.onnx").unlink()
    (source / "onnx").mkdir()
    for name in ("model_a.onnx", "model_b.onnx"):
        (source / "onnx" / name).write_bytes(model.SerializeToString())
    (source / "onnx/model.onnx.data").symlink_to((source / "model.onnx.data").rename(tmp_path / "blob"))
    with pytest.raises(BundleError, match="several graphs"):
        pack(source, tmp_path / "bundle")
    assert pack(source / "onnx/model_b.onnx", tmp_path / "bundle").end_tokens == (2,)
    (tmp_path / "blob").unlink()
    with Engine.load(tmp_path / "bundle", cache_dir=tmp_path) as engine:
        assert len(engine.generate("The ferry", max_tokens=5).token_ids) == 5


@pytest.mark.parametrize(
    ("family", "folder"), [("byte-level", "tokenizer"), ("metaspace", "draft-tokenizer")]
)
def test_the_command_packs_a_pair_that_speculates(source, tmp_path, family, folder):
    draft, bundle = stock_models.save(tmp_path / "draft", family=family), tmp_path / "bundle"
    result = CliRunner().invoke(main, ["pack", str(source), "--draft", str(draft), "-o", str(bundle)])
    assert (result.exit_code, result.stdout) == (0, "")
    assert ("another tokenizer" in result.stderr) == (folder != "tokenizer")
    with Engine.load(bundle, cache_dir=tmp_path) as engine:
        assert engine.manifest.draft.tokenizer == folder
        plain = engine.generate("The ferry", speculate="off")
        drafted = engine.generate("The ferry", speculate="draft", draft_tokens=3)
    assert drafted.token_ids == plain.token_ids and drafted.stats.drafted > 0
    assert plain.finish_reason == "length"  # at the very end of the rotary tables


def test_packing_imports_no_heavy_library(source, tmp_path):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnx', 'transformers', 'optimum']));"
        "from specdec.cli.main import main; main()"
    )
    subprocess.run([sys.executable, "-c", code, "pack", source, "-o", tmp_path / "bundle"], check=True)
    assert Bundle.open(tmp_path / "bundle").altered_files() == []


def add_input(name):
    return lambda graph: graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]))


def set_dimension(port, axis, size):
    port.type.tensor_type.shape.dim[axis].dim_value = size


def move_weights(graph):
    graph.initializer[0].external_data[0].value = "../elsewhere.bin"


@pytest.mark.parametrize(
    ("bend", "reason"),
    [
        (lambda graph: set_dimension(graph.output[0], 1, 1), "last position only"),
        (lambda graph: set_dimension(graph.input[2], 2, 128), "alike in every layer"),
        (lambda graph: [graph.input.pop() for _ in range(2)], "no KV-cache inputs"),
        (lambda graph: graph.output.pop(), "lacks 'present.0.value'"),
        (add_input("inputs_embeds"), "has the input 'inputs_embeds'"),
        (add_input("past_key_values.1.conv_state"), "recurrent state"),
        (
            lambda graph: graph.node[8].attribute.append(helper.make_attribute("sliding_window_cache", 1)),
            "window",
        ),
        (lambda graph: graph.node.append(helper.make_node("If", ["long"], ["cos"])), "rotary frequencies"),
        (move_weights, "outside its folder"),
    ],
)
def test_a_graph_that_cannot_serve_gets_its_reason(source, tmp_path, bend, reason):
    model = onnx.load(source / "model.onnx", load_external_data=False)
    bend(model.graph)
    (source / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(BundleError, match=reason):
        pack(source, tmp_path / "bundle")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("model.onnx", None, "Cannot read .* as ONNX"),
        ("model.onnx", b"", "Cannot read .* as ONNX"),
        ("model.onnx", b"\x3a\xff\x01cut", "cut short"),
        ("model.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.onnx.data", None, "missing or cut short"),
        ("model.onnx.data", b"0123", "missing or cut short"),
        ("tokenizer.json", None, "Cannot load the tokenizer"),
        ("genai_config.json", None, "no config.json or genai_config.json"),
        ("genai_config.json", b"{", "not JSON"),
        ("config.json", b'{"is_encoder_decoder": true}', "encoder-decoder"),
        ("generation_config.json", b'{"top_p": 7}', "top_p must be"),
        ("generation_config.json", b'{"eos_token_id": "2"}', "eos_token_id"),
    ],
)
def test_a_damaged_folder_gets_its_reason(source, tmp_path, name, content, reason):
    if content is None:
        (source / name).unlink()
    else:
        (source / name).write_bytes(content)
    with pytest.raises(BundleError, match=reason):
        pack(source, tmp_path / "bundle")


def test_force_never_deletes_the_model_that_is_being_packed(source, tmp_path):
    pack(source, tmp_path / "bundle")
    inside = shutil.move(source, tmp_path / "bundle")
    with pytest.raises(BundleError, match="being packed"):
        pack(inside, tmp_path / "bundle", force=True)


def test_logits_for_the_last_position_only_are_found_at_load(tmp_path):
    pack(stock_models.save(tmp_path / "source", stock_models.graph(last_only=True)), tmp_path / "bundle")
    with pytest.raises(BundleError, match="last position only"):
        Engine.load(tmp_path / "bundle", reproducible=False)


@pytest.mark.parametrize("field", ["layers", "heads", "head_size"])
def test_a_manifest_that_misstates_the_cache_is_refused(source, tmp_path, field):
    pack(source, tmp_path / "bundle")
    edit_json(
        tmp_path / "bundle/specdec.json", lambda m: m["target"]["variants"][0]["cache"].update({field: 8})
    )
    with pytest.raises(SpecdecError, match=r"does not fit its manifest|got 8 expected 16"):
        Engine.load(tmp_path / "bundle", cache_dir=tmp_path)
