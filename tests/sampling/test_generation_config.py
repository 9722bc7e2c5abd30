"""Each field of a generation config does what it does in transformers, has no effect, or is refused."""

import dataclasses
import json
import math
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, GenerationMixin

import bundles
from scripted import Loop, NoRepeats, ScriptedModel, near, random_logits
from specdec import BundleError, Engine, InvalidRequest
from specdec.bundle import Bundle, SamplingDefaults, write_manifest
from specdec.bundle.generation_config import HONOURED, NO_EFFECT, REFUSED, read_defaults
from specdec.bundle.hf_config import sampling_defaults
from specdec.core.accept import choose
from specdec.kv_cache import Scorer, SequenceInput
from specdec.options import MAX_STOP_STRINGS, Options
from specdec.sampling.sampler import Sampler

SIZE = 12
END = 11


def random_config(rng):
    """A small vocabulary, and sequences of its first few tokens, so that the rules often apply."""

    def tokens(most):
        return rng.integers(1, 5, rng.integers(1, most + 1)).tolist()

    fields = {
        "suppress_tokens": [*tokens(1), SIZE + 3],
        "begin_suppress_tokens": tokens(3),
        "bad_words_ids": [tokens(3), tokens(3), [END]],
        "sequence_bias": [[tokens(3), float(rng.choice([-math.inf, -2.5, 1.5, 4.0]))] for _ in range(4)],
        "no_repeat_ngram_size": int(rng.integers(1, 4)),
        "min_new_tokens": int(rng.integers(0, 5)),
        "min_length": int(rng.integers(0, 10)),
        "repetition_penalty": float(rng.choice([0.7, 1.6])),
    }
    return {name: value for name, value in fields.items() if rng.random() < 0.5} | {"eos_token_id": END}


def transformers_logits(config, prompt, answer, logits):
    settings = GenerationConfig(**config)
    settings._eos_token_tensor = torch.tensor([END])
    mixin = GenerationMixin()
    mixin._prepare_generated_length(settings, False, True, "input_ids", len(prompt), None)
    processors = mixin._get_logits_processor(settings, len(prompt), device="cpu")
    return processors(torch.tensor([prompt + answer]), torch.tensor(logits)[None])[0]


def test_every_field_of_transformers_has_one_place():
    assert set(vars(GenerationConfig())) <= HONOURED | NO_EFFECT | REFUSED.keys()
    assert len(HONOURED | NO_EFFECT | REFUSED.keys()) == len(HONOURED) + len(NO_EFFECT) + len(REFUSED)


def test_leftovers_of_older_releases_of_transformers_ask_for_nothing():
    assert read_defaults({"generation_kwargs": {}, "_name_or_path": "runs/7"}) == SamplingDefaults()


def test_p_is_that_of_transformers_from_the_candidates_and_after_a_rewind():
    rng = np.random.default_rng(0)
    for _ in range(400):
        config = random_config(rng)
        prompt, answer, rejected = (rng.integers(1, 5, n).tolist() for n in (3, rng.integers(0, 7), 3))
        logits = rng.normal(0, 2, SIZE) + 2 * (np.arange(SIZE) < 5)
        expected = transformers_logits(config, prompt, answer, logits)
        scores = Scorer(ScriptedModel(lambda _, row=logits: row, SIZE, top=5)).forward(
            [SequenceInput(0, 0, [0], 1, 1.0)]
        )
        for top_k in (1, 2, 0):
            options = Options.resolve({"top_k": top_k}, read_defaults(config))
            sampler = Sampler(options, prompt, SIZE, end_tokens=[END])
            for token in answer + rejected:
                sampler.advance(token)
            sampler.rewind(len(prompt + answer))
            if top_k == 1:
                assert choose(sampler, scores, 0)[0] == expected.argmax(), config
                continue
            kept = expected.where(expected >= expected.topk(top_k or SIZE).values[-1], -math.inf)
            p = sampler.target_distribution(scores, 0)
            found = [p.probability(token) for token in range(SIZE)]
            assert found == pytest.approx(kept.softmax(0).tolist(), abs=1e-6), config


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 3}], ids=["greedy", "seeded"])
def test_speculation_leaves_the_text_as_it_is(sampling):
    rng = np.random.default_rng(1)
    logits = random_logits(SIZE, 0)
    loop = Loop(ScriptedModel(logits, SIZE, top=5), ScriptedModel(near(logits, SIZE, 1), SIZE, top=5))
    for config in ({"suppress_tokens": [0, 3, 6, 9]}, *(random_config(rng) for _ in range(15))):
        if config.get("no_repeat_ngram_size") == 1:  # that would use up the vocabulary
            config["no_repeat_ngram_size"] = 2
        options = {"model_defaults": read_defaults(config), "max_tokens": 20, **sampling}
        plain = loop.generate([1, 2, 3], speculate="off", **options)
        drafted = loop.generate([1, 2, 3], speculate="draft", draft_tokens=4, **options)
        assert drafted.token_ids == plain.token_ids and drafted.stats.drafted


def test_a_bundle_answers_as_transformers_does(tiny_bundle, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_bundle.parent / "target")
    prompt = [20, 30, 40, 50]

    def reference(**fields):
        ids = model.generate(torch.tensor([prompt]), GenerationConfig(**fields), use_model_defaults=False)
        return ids[0, len(prompt) :].tolist()

    fields = {"max_new_tokens": 16, "min_new_tokens": 16, "no_repeat_ngram_size": 2}
    for name, change in {
        "begin_suppress_tokens": lambda ids: ids[:1],
        "suppress_tokens": lambda ids: ids[2:3],
        "bad_words_ids": lambda ids: [ids[4:6]],
        "sequence_bias": lambda ids: [[[ids[8], 77], 50.0]],
    }.items():
        before = reference(**fields)
        fields[name] = change(before)
        assert reference(**fields) != before
    GenerationConfig(**fields).save_pretrained(tmp_path)
    folder = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    write_manifest(
        folder, dataclasses.replace(Bundle.open(folder).manifest, sampling=sampling_defaults(tmp_path))
    )
    with Engine.load(folder, threads=1) as engine:
        for speculation in ({"speculate": "off"}, {"draft_tokens": 3}):
            assert engine.generate(prompt, **speculation).token_ids == reference(**fields)


def test_suppressed_tokens_need_no_full_logits():
    model = ScriptedModel(lambda _: -0.2 * np.arange(1000), 1000)
    scores = Scorer(model).forward([SequenceInput(0, 0, [0], 1, 1.0)])
    sampler = Sampler(Options.resolve({}, SamplingDefaults(suppress_tokens=(0, 1))), [0], 1000)
    assert (choose(sampler, scores, 0)[0], model.rows_fetched) == (2, 0)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_request_fails_where_every_token_is_barred(temperature):
    loop = Loop(ScriptedModel(random_logits(4, 0), 4))
    options = {"temperature": temperature, "max_tokens": 9}
    with pytest.raises(InvalidRequest, match="generation config bars every token"):
        loop.generate([0], model_defaults=SamplingDefaults(no_repeat_ngram_size=1), **options)
    only_zero = SamplingDefaults(suppress_tokens=(1, 2, 3))  # and the grammar wants a 1 after it
    with pytest.raises(InvalidRequest, match="generation config bars every token"):
        loop.generate([0], model_defaults=only_zero, rule=NoRepeats(4), **options)


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({"presence_penalty": 1.5, "frequency_penalty": 0.5}, {"frequency_penalty": 0}, (1.5, 0)),
        ({"min_new_tokens": 5, "max_new_tokens": 9}, {}, (5, 9)),
        ({"min_new_tokens": 5, "max_new_tokens": 9}, {"max_tokens": 2}, (2, 2)),
        ({"min_new_tokens": 5, "max_new_tokens": 9}, {"min_tokens": 20}, (20, 20)),
        ({"min_new_tokens": 5, "max_new_tokens": 9}, {"min_tokens": 0, "max_tokens": 50}, (0, 50)),
    ],
)
def test_a_request_overrules_the_models_defaults(config, given, expected):
    options = Options.resolve(given, read_defaults(config))
    lengths = (options.min_tokens, options.max_tokens)
    penalties = (options.presence_penalty, options.frequency_penalty)
    assert (lengths if "min_new_tokens" in config else penalties) == expected


def test_the_models_stop_strings_end_a_text_like_its_end_tokens():
    defaults = read_defaults({"stop_strings": "User:"})
    most = [str(number) for number in range(MAX_STOP_STRINGS)]
    for given in ([], most):
        assert Options.resolve({"stop": given}, defaults).stop == (*given, "User:")
    assert Options.resolve({"ignore_eos": True}, defaults).stop == ()


def saved(folder, **files):
    for name, fields in files.items():
        (folder / f"{name}.json").write_text(json.dumps(fields), encoding="utf-8-sig")
    return folder


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, 2) for name in REFUSED),
        ("forced_eos_token_id", 0),
        ("a_later_field", 0.5),
        ("suppress_tokens", ["<image>"]),
        ("bad_words_ids", [5]),
        ("sequence_bias", {"(5,)": 1.0}),
        ("sequence_bias", [[[5], math.nan]]),
        ("no_repeat_ngram_size", -2),
        ("presence_penalty", 9),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, name, value):
    with pytest.raises(BundleError, match=rf"In generation_config\.json of .*{name}"):
        sampling_defaults(saved(tmp_path, generation_config={name: value}))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"config": {"text_config": GenerationConfig().to_dict(), "hidden_size": 8}}, {}),
        ({"config": {"top_p": 0.5, "text_config": {"top_p": 1, "top_k": 5}}}, {"top_p": 0.5, "top_k": 5}),
        ({"config": {"top_p": 0.5}, "generation_config": {"top_k": 5}}, {"top_k": 5}),
        (
            {"config": {"top_p": 0.5}, "generation_config": {"top_k": 5, "_from_model_config": True}},
            {"top_p": 0.5, "top_k": 5},
        ),
        ({"genai_config": {"search": {"top_k": 1, "repetition_penalty": 1.1}}}, {"repetition_penalty": 1.1}),
    ],
)
def test_the_other_files_count_where_there_is_no_generation_config_of_its_own(tmp_path, files, expected):
    assert sampling_defaults(saved(tmp_path, **files)) == SamplingDefaults(**expected)


@pytest.mark.parametrize(
    ("config", "version"),
    [
        (GenerationConfig().to_dict(), 1),
        ({"suppress_tokens": [], "min_new_tokens": 0, "presence_penalty": 0.0, "guidance_scale": 1.0}, 1),
        ({"suppress_tokens": [0]}, 3),
        ({"presence_penalty": 1.5}, 3),
        ({"sequence_bias": [[[1, 2], -math.inf], [[3], 1]]}, 3),
    ],
)
def test_only_a_bundle_that_an_older_release_would_misread_has_the_new_format(tmp_path, config, version):
    manifest = Bundle.open(bundles.write(tmp_path)).manifest
    written = write_manifest(tmp_path, dataclasses.replace(manifest, sampling=read_defaults(config)))
    assert written.format == version and Bundle.open(tmp_path).manifest == written
