"""Each multimodal family against transformers: its pixels, its token ids and what it says."""

import numpy as np
import pytest

from specdec import Engine
from specdec.bundle import Bundle
from specdec.vision.layout import lay_out
from specdec.vision.patches import resized, tile_pixels, to_patches
from specdec_export.checkpoint.vision import _count_patches
from specdec_export.plan.extras import has_transformers_5
from vision import models
from vision.models import picture, question

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "cache_key": "first"}
CHAT = question(
    "Compare", picture(1), "with", picture(2, 23, 57), "and say which of the two is the brighter one."
)


def bundle_of(exported, case):
    return exported(case, with_draft=case == "idefics3")


def transformers_logprobs(whole, case, chat, answer):
    import torch

    if "vision_model" in dict(whole.model.named_children()) and not has_transformers_5():
        whole.model.vision_model.embeddings.position_embedding.register_forward_pre_hook(_count_patches)
    inputs = models.inputs(case, chat)
    length = inputs["input_ids"].shape[1]
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([answer])], dim=1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(answer)))
    with torch.no_grad():
        return whole(**inputs).logits[0, length - 1 : -1].log_softmax(-1).numpy()


@pytest.mark.parametrize("case", models.CASES)
def test_a_chat_with_two_images_gets_transformers_ids_and_tokens(exported, case):
    whole, bundle = bundle_of(exported, case)
    with Engine.load(bundle, threads=1) as engine:
        assert engine.tokenize(CHAT) == models.inputs(case, CHAT)["input_ids"][0].tolist()
        plain = engine.generate(CHAT, **GREEDY, logprobs=0, speculate="off")
        expected = transformers_logprobs(whole, case, CHAT, plain.token_ids)
        assert plain.token_ids == expected.argmax(axis=1).tolist()
        np.testing.assert_allclose(
            [entry.logprob for entry in plain.logprobs], expected.max(axis=1), atol=1e-3
        )

        # Beside a request that decodes, a prompt comes in short chunks.
        with engine.stream("Once upon a time", **GREEDY | {"max_tokens": 900}) as other:
            next(iter(other))
            again = engine.generate(CHAT, **GREEDY | {"cache_key": "second"}, logprobs=0)
        assert again.logprobs == plain.logprobs and not again.stats.cached_tokens

        # The second lookup finds the first one's answer, so its tokens are verified several at a time.
        for _ in range(2):
            drafted = engine.generate(CHAT, **GREEDY, logprobs=0, speculate="lookup", draft_tokens=4)
        assert drafted.logprobs == plain.logprobs and drafted.stats.accepted >= 4

        follow_up = [*CHAT, plain.as_message(), *question("And why?")]
        later = engine.generate(follow_up, **GREEDY, logprobs=0)
        assert later.stats.image_seconds == 0 < plain.stats.image_seconds
        assert (
            later.logprobs
            == engine.generate(follow_up, **GREEDY | {"cache_key": "third"}, logprobs=0).logprobs
        )


@pytest.mark.parametrize("case", ["idefics3", "gemma3", "mistral3", "qwen3_vl", "gemma4"])
def test_any_shape_gets_transformers_pixels(exported, case):
    processor = Bundle.open(bundle_of(exported, case)[1]).manifest.target.vision.processor
    random = np.random.default_rng(0)
    shapes = [(150, 2), (2, 140), (2, 2), (48, 48), *random.integers(5, 130, size=(25, 2)).tolist()]
    for width, height in shapes[case == "mistral3" and 2 :]:  # transformers scales a thin one to nothing
        image = picture(0, width, height)
        layout = lay_out(processor, (height, width), None)
        tiles = [tile_pixels(processor, resized(processor, image, layout), tile) for tile in layout.tiles]
        theirs = models.inputs(case, question(image))["pixel_values"].numpy()
        if processor.kind == "qwen":  # patches of [channels, two frames, rows, columns]
            theirs = theirs.reshape(len(theirs), 3, 2, -1)[:, :, 0].swapaxes(1, 2).reshape(len(theirs), -1)
            ours = to_patches(processor, tiles[0]).values
        elif processor.kind == "gemma4":  # patches row by row, padded, and before the tower's 2 * (x - 0.5)
            patches = to_patches(processor, tiles[0])
            ours = patches.values[np.lexsort(patches.coordinates.T[::-1])]
            assert not theirs[0, len(ours) :].any()
            theirs = 2 * theirs[0, : len(ours)] - 1
        else:
            ours, theirs = np.stack(tiles).transpose(0, 3, 1, 2), theirs.reshape(-1, *theirs.shape[-3:])
        np.testing.assert_allclose(ours, theirs, atol=1e-5, err_msg=f"{width} x {height}")


@pytest.mark.parametrize("case", ["qwen3_vl", "gemma4"])
def test_an_encoder_in_int8_is_checked(exported, case):
    (encoder,) = Bundle.open(exported(case, "int8")[1]).manifest.target.vision.encoders
    assert encoder.precision == "int8" and 0.001 < encoder.error < 0.05 and encoder.kl < 0.005
