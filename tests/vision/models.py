"""A small random model of each multimodal family, with transformers' own processor for it."""

import copy
import importlib
import io
import json
from functools import cache
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import families
import tiny
from specdec_export.plan.extras import has_transformers_5
from specdec_export.plan.vision import VISION_FAMILIES

TOKENS = [
    "<image>",
    "<start>",
    "<stop>",
    "[IMG_BREAK]",
    "[IMG_END]",
    "<fake_token_around_image>",
    "<global-img>",
]
TOKENS += ["<end_of_utterance>", "<video>", "<|video|>"]
TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
IMAGE, START, STOP = range(tiny.VOCAB_SIZE, tiny.VOCAB_SIZE + 3)
VOCAB_SIZE = tiny.VOCAB_SIZE + 32

_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_SQUARES = _TOWER | {"image_size": 16, "patch_size": 2}
_QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]}
_QWEN_IDS = {"vision_start_token_id": START, "vision_end_token_id": STOP, "video_token_id": IMAGE + 8}
_QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 80 * 64}}
_MROPE = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_GEMMA_IDS = {
    "boi_token_id": START,
    "eoi_token_id": STOP,
    "video_token_id": IMAGE + 8,
    "audio_token_id": IMAGE + 9,
}
_GEMMA_TOWER = _TOWER | {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 2,
    "position_embedding_size": 1024,
}
_GEMMA_TEXT = {"vocab_size_per_layer_input": VOCAB_SIZE, "sliding_window": 300, "pad_token_id": 7}
_WHOLE = _GEMMA_TEXT | {"use_bidirectional_attention": "vision"}
_SMOLVLM = (
    {"vision_config": _SQUARES, "scale_factor": 2},
    {"max_image_size": {"longest_edge": 16}, "size": {"longest_edge": 48}},
)

CASES = {
    "idefics3": ("idefics3", "smollm", {}, *_SMOLVLM),
    "smolvlm": ("smolvlm", "smollm", {}, *_SMOLVLM),
    "gemma3": (
        "gemma3",
        "gemma3",
        {"sliding_window": 24},
        {
            "vision_config": _SQUARES | {"vision_use_head": False},
            "mm_tokens_per_image": 16,
            "boi_token_index": START,
            "eoi_token_index": STOP,
        },
        {"size": {"height": 16, "width": 16}},
    ),
    "mistral3": (
        "mistral3",
        "mistral",
        {},
        {
            "vision_config": _TOWER | {"model_type": "pixtral", "patch_size": 4, "image_size": 64},
            "tie_word_embeddings": False,
        },
        {"size": {"longest_edge": 56}, "patch_size": 4},
    ),
    "qwen3_vl": (
        "qwen3_vl",
        "qwen3_vl",
        {},
        {"vision_config": _QWEN_TOWER, **_QWEN_IDS},
        _QWEN_PIXELS,
    ),
    "qwen3_5": ("qwen3_5", "qwen3_5", {}, {"vision_config": _QWEN_TOWER, **_QWEN_IDS}, _QWEN_PIXELS),
    "gemma4": (
        "gemma4",
        "gemma4",
        _GEMMA_TEXT,
        {"vision_config": _GEMMA_TOWER | {"use_clipped_linears": True}, **_GEMMA_IDS},
        {"patch_size": 2, "max_soft_tokens": 70},
    ),
    "gemma4 with images wider than a pass": (
        "gemma4",
        "gemma4 with keys for values",
        _WHOLE,
        {"vision_config": _GEMMA_TOWER | {"standardize": True}, **_GEMMA_IDS},
        {"patch_size": 2, "max_soft_tokens": 280},
    ),
    "gemma4_unified": (
        "gemma4_unified",
        "gemma4 with keys for values",
        _WHOLE,
        {"vision_config": {"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32}, **_GEMMA_IDS},
        {"patch_size": 2, "max_soft_tokens": 70},
    ),
}
"""The model type, its text model's case and further fields, its own fields, and its processor's."""


def picture(seed, width=40, height=30):
    coarse = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def as_file(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def question(*parts):
    """A chat of one message, from texts and images."""
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts
    ]
    return [{"role": "user", "content": content}]


def _text_config(text_case, fields):
    if text_case == "smollm":
        return tiny.model("llama", **fields).config.to_dict()
    if text_case == "qwen3_vl":
        config = tiny.model("qwen3", head_dim=16, **fields).config.to_dict() | {"model_type": "qwen3_vl_text"}
        rope = "rope_parameters" if has_transformers_5() else "rope_scaling"
        return config | {rope: (config[rope] or {}) | _MROPE}
    config = families.model(text_case, **fields).config.to_dict()
    if text_case == "qwen3_5":
        config["rope_parameters"] |= _MROPE
    return config


def model(case, seed=0, noise=0.0, **text_changes):
    """Skips the test if the installed transformers is older than the family."""
    import torch
    from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForImageTextToText

    model_type, text_case, text_fields, fields, _ = copy.deepcopy(CASES[case])
    if model_type not in CONFIG_MAPPING:
        pytest.skip("needs the export-latest extra")
    text = _text_config(
        text_case, text_fields | text_changes | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 1024}
    )
    image_id = "image_token_index" if model_type in ("gemma3", "mistral3") else "image_token_id"
    config = AutoConfig.for_model(model_type, text_config=text, **fields, **{image_id: IMAGE})
    whole = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    tiny.randomise(whole, VOCAB_SIZE, seed, noise)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        whole.get_output_embeddings().weight[IMAGE:] *= 0.01  # transformers cannot go on after an image token
        for name, buffer in whole.named_buffers():
            if name.endswith(("std_bias", "std_scale", "put_min", "put_max")):
                values = 1.5 + torch.rand(buffer.shape, generator=generator)
                buffer.copy_(-values if name.endswith("_min") else values)
    return whole


@cache
def tokenizer_of(case):
    family = VISION_FAMILIES[CASES[case][0]]
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    names = {
        "image_token": "<image>",
        "boi_token": "<start>",
        "eoi_token": "<stop>",
        "video_token": "<video>",
    }
    names |= dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<end_of_utterance>")
    for name, token in (names | {"vision_start_token": "<start>", "vision_end_token": "<stop>"}).items():
        setattr(tokenizer, name, token)
        setattr(tokenizer, f"{name}_id", tokenizer.convert_tokens_to_ids(token))
    markup = {"gemma3": "<start>", "qwen": "<start><image><stop>"}.get(family.processor, "<image>")
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace(
        "{{ message.content or '' }}",
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{{{ '{markup}' if part.type == 'image' else part.text | trim }}}}{{% endfor %}}{{% endif %}}",
    )
    return tokenizer


@cache
def processor(case):
    """transformers' processor, with its Pillow backend, and without those for video and sound."""
    import transformers

    model_type, *_, settings = CASES[case]
    family = VISION_FAMILIES[model_type]
    if family.processor == "pixtral" and has_transformers_5():  # there it needs torchvision
        pytest.skip("needs the export extra")
    if model_type == "gemma4_unified":  # its own needs torchvision
        settings = settings | {"patch_size": 6, "pooling_kernel_size": 1}
    if family.processor == "qwen":  # transformers 4.57 passes over `size`
        settings = settings | {"min_pixels": 256, "max_pixels": 80 * 64}
    images = getattr(transformers, family.processor_class + "Pil" * has_transformers_5())(**settings)
    name, arguments = {
        "idefics3": ("Idefics3Processor", {"image_seq_len": 16}),
        "gemma3": ("Gemma3Processor", {"image_seq_length": 16}),
        "gemma4": ("Gemma4Processor", {"feature_extractor": None, "video_processor": None}),
        "pixtral": ("PixtralProcessor", {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<image>"}),
        "qwen": ("Qwen3VLProcessor", {}),
    }[family.processor]
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        module = "qwen3_vl" if family.processor == "qwen" else family.processor
        source = importlib.import_module(f"transformers.models.{module}.processing_{module}")
        return getattr(source, name)(image_processor=images, tokenizer=tokenizer_of(case), **arguments)


def save(folder, case, whole):
    whole.save_pretrained(folder)
    tokenizer_of(case).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(CASES[case][-1]))
    return folder


def inputs(case, chat):
    """What transformers gives the model for a chat whose images are Pillow's."""
    own = processor(case)
    parts = [
        part for message in chat if not isinstance(message["content"], str) for part in message["content"]
    ]
    text = own.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    made = own(
        text=[text], images=[[part["image"] for part in parts if "image" in part]], return_tensors="pt"
    )
    return {name: value for name, value in made.items() if name != "token_type_ids" or case == "gemma3"}
