"""Images in the engine: the cache, the drafters, and what a request can do to its neighbours."""

import threading

import pytest

import adapters
import heads
import tiny
from specdec import Engine, InvalidRequest, ProviderError
from specdec.backend.encoder import VisionEncoder
from specdec.vision import reader
from specdec_export import export_bundle
from vision import models
from vision.models import IMAGE, as_file, picture, question

GREEDY = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
FILE = as_file(picture(1))


@pytest.fixture
def encoded(monkeypatch):
    """The encoder of each tile that is encoded from now on."""
    calls, encode = [], VisionEncoder.encode

    def counted(self, patches):
        calls.append(self)
        return encode(self, patches)

    monkeypatch.setattr(VisionEncoder, "encode", counted)
    return calls


@pytest.mark.parametrize("caller", [{"cache_key": "asks twice"}, {"cache_key": "crowd", "anonymous": True}])
def test_a_second_question_is_not_encoded_again(engine, encoded, caller):
    options = GREEDY | caller | {"speculate": "off"}
    engine.generate(question(FILE, "What is this?"), **options)
    assert len(encoded) == 10  # three rows of three tiles, and the overview
    second = engine.generate(question(FILE, "How many are there?"), **options)
    assert len(encoded) == 10 and second.stats.cached_tokens > 160
    alone = engine.generate(question(FILE, "How many are there?"), **options | {"cache_key": f"not {caller}"})
    assert len(encoded) == 20 and alone.token_ids == second.token_ids


def test_two_images_share_no_block(engine):
    changed = picture(1)
    changed.putpixel((39, 29), (0, 0, 0))
    first, second = (
        engine.generate(question(as_file(image), "What is this?"), **GREEDY, cache_key="two", logprobs=0)
        for image in (picture(1), changed)
    )
    assert second.stats.cached_tokens == engine.tokenize(question(FILE)).index(IMAGE)
    assert first.logprobs != second.logprobs


def test_an_image_is_found_on_disk_after_a_restart(smolvlm, encoded, tmp_path):
    answers = []
    for image in (FILE, FILE, as_file(picture(2))):
        with Engine.load(smolvlm, threads=1, prefix_cache_dir=tmp_path, prefix_cache_size=10**8) as engine:
            encoded.clear()
            result = engine.generate(question(image, "Say what it is. " * 12), **GREEDY, speculate="off")
            answers.append((result.token_ids, len(encoded)))
    assert [count for _, count in answers] == [10, 0, 10] and answers[0][0] == answers[1][0]


@pytest.mark.parametrize("options", [GREEDY, GREEDY | {"temperature": 0.9, "seed": 5}])
def test_a_draft_that_sees_the_image_changes_no_token(engine, encoded, options):
    chat, options = question(as_file(picture(4)), "Describe it."), options | {"max_tokens": 400}
    plain = engine.generate(chat, **options, speculate="off", cache_key=f"plain {options}")
    drafted = engine.generate(chat, **options, speculate="draft", draft_tokens=3, cache_key=str(options))
    assert drafted.token_ids == plain.token_ids == engine.generate(chat, **options).token_ids
    assert len(set(encoded)) == 2 and drafted.stats.accepted > drafted.stats.drafted / 3


def test_a_draft_goes_blind_where_its_encoder_does_not_pay(engine, encoded, monkeypatch):
    monkeypatch.setattr(VisionEncoder, "seconds_per_vector", 100.0)
    engine.generate(question(FILE, "Describe it."), **GREEDY, speculate="draft", cache_key="slow")
    assert len(set(encoded)) == 1


@pytest.mark.parametrize("tokenizer_size", [tiny.VOCAB_SIZE, 400])
def test_a_text_model_drafts_around_the_image(smolvlm, engine, tmp_path, tokenizer_size):
    draft = tiny.checkpoint(tmp_path / "draft", tokenizer_size=tokenizer_size)
    options = {"providers": "cpu", "precision": "fp32", "draft_precision": "fp32"}
    export_bundle(smolvlm.parent / "target", tmp_path / "bundle", draft=draft, **options)
    chat = question("Here:", FILE, "Describe it.")
    with Engine.load(tmp_path / "bundle", threads=1) as blind:
        result = blind.generate(chat, **GREEDY, speculate="draft", draft_tokens=2)
    assert result.stats.drafted and result.token_ids == engine.generate(chat, **GREEDY).token_ids


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_head_drafts_after_an_image(tmp_path, monkeypatch, caplog, kind):
    heads.listen(monkeypatch)
    monkeypatch.setattr(tiny, "VOCAB_SIZE", models.VOCAB_SIZE)
    monkeypatch.setitem(heads.LAYERS, "vocab_size", models.VOCAB_SIZE)
    target = models.save(
        tmp_path / "target", "mistral3", models.model("mistral3", num_hidden_layers=heads.DEPTH)
    )
    head = getattr(heads, kind)(tmp_path / "head")
    export_bundle(target, tmp_path / "bundle", draft=head, providers="cpu", precision="fp32")
    chat, options = question(FILE, "Describe it."), GREEDY | heads.FEW_TOKENS
    with Engine.load(tmp_path / "bundle", threads=1) as engine:
        plain, drafted = (engine.generate(chat, **options, speculate=mode) for mode in ("off", "head"))
    assert drafted.token_ids == plain.token_ids and drafted.stats.drafted_by["head"]
    assert "failed" not in caplog.text


def test_an_adapter_on_the_encoder_is_merged(tmp_path):
    """The self-check compares our merge with PEFT's, and refuses an encoder that differs."""
    whole = models.model("gemma3")
    models.save(tmp_path / "base", "gemma3", whole)
    adapted = adapters.adapt(tmp_path, whole, target_modules=["q_proj", "fc1"])
    export_bundle(tmp_path / "adapter", tmp_path / "bundle", providers="cpu", precision="fp32")
    chat = question(picture(1), "Describe it.")
    with Engine.load(tmp_path / "bundle", threads=1) as engine:
        (first,) = engine.generate(chat, max_tokens=1, logprobs=0).logprobs
    expected = adapted(**models.inputs("gemma3", chat)).logits[0, -1].log_softmax(-1)
    assert first.logprob == pytest.approx(expected[first.token_id].item(), abs=1e-3)


def test_others_decode_while_an_image_is_encoded_and_outlive_its_failure(engine, monkeypatch):
    entered, released = threading.Event(), threading.Event()

    def failing(self, patches):
        entered.set()
        released.wait(30)
        raise ProviderError("The encoder broke.")

    monkeypatch.setattr(VisionEncoder, "encode", failing)
    waiting = engine.stream(question(FILE, "Describe it."), **GREEDY, cache_key="fails")
    assert entered.wait(30)
    assert len(engine.generate("Once upon a time", **GREEDY).token_ids) == 24
    released.set()
    with pytest.raises(ProviderError, match="encoder broke"):
        list(waiting)
    assert len(engine.generate("Once upon a time", **GREEDY).token_ids) == 24


def test_a_text_cannot_spell_an_image(engine):
    chat = question("<image> \ufdd0" + "0" * 20 + "\ufdd1", FILE, "<image><image>")
    assert engine.tokenize(chat).count(IMAGE) == 160


def test_smaller_images_take_fewer_tokens(smolvlm, engine):
    low = [{"role": "user", "content": [{"type": "image", "image": FILE, "detail": "low"}]}]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "LOW_DETAIL", 16)
        assert engine.tokenize(low).count(IMAGE) == 16
    with Engine.load(smolvlm, threads=1, max_image_size=32) as smaller:
        assert smaller.tokenize(question(FILE)).count(IMAGE) == 5 * 16


def test_bad_images_are_refused_by_their_place(engine, tiny_bundle, monkeypatch):
    with pytest.raises(InvalidRequest, match=r"messages\[0\].content\[1\]: The image is damaged"):
        engine.check(question("Look", FILE[:-200]))
    with pytest.raises(InvalidRequest, match="prompt_logprobs"):
        engine.check(question(FILE), prompt_logprobs=0)
    with pytest.raises(InvalidRequest, match="too many for a context"):
        engine.check(question(*[FILE] * 7))
    with pytest.raises(InvalidRequest, match="over 100 images"):
        engine.check(question(*[FILE] * 101))
    monkeypatch.setattr(reader, "MAX_TOTAL_PIXELS", 2000)
    with pytest.raises(InvalidRequest, match="pixels in all"):
        engine.check(question(FILE, FILE))
    with Engine.load(tiny_bundle) as blind, pytest.raises(InvalidRequest, match="takes no images"):
        blind.check(question(FILE))


def test_gemma_takes_no_image_without_the_paged_kernel(exported):
    with Engine.load(exported("gemma3")[1], threads=1, paged_cache=False) as engine:
        assert not engine.takes_images and engine.generate("Hello", **GREEDY).token_ids
        with pytest.raises(InvalidRequest, match="paged cache"):
            engine.check(question(FILE))


def test_without_our_kernel_the_answer_is_the_same(exported, monkeypatch):
    answers = []
    for kernel in ("", "off"):
        monkeypatch.setenv("SPECDEC_KERNEL", kernel)
        with Engine.load(exported("qwen3_vl")[1], threads=1) as engine:
            answers.append(engine.generate(question(FILE, "Describe it."), **GREEDY).token_ids)
    assert answers[0] == answers[1]


def test_the_export_says_what_it_leaves_out(smolvlm, tmp_path, caplog):
    target = smolvlm.parent / "target"
    other = models.save(tmp_path / "other", "gemma3", models.model("gemma3"))
    options = {"providers": ["cuda", "tensorrt"], "precision": "fp16", "draft_precision": "fp16"}
    manifest = export_bundle(target, tmp_path / "gpu", draft=other, **options)
    assert [encoder.provider for encoder in manifest.target.vision.encoders] == ["cuda"]
    assert manifest.format == 3 and manifest.draft.vision is None
    assert "takes no images on tensorrt" in caplog.text and "takes none on cuda or tensorrt" in caplog.text
    text_only = export_bundle(target, tmp_path / "text", providers="cpu", precision="fp32", text_only=True)
    assert text_only.target.vision is None and text_only.format == 1
