"""The few facts about architectures that their modules do not show. trace/ recognises all the rest."""

STACKED_BY_INPUT = {"gpt_oss", "llama4_text"}
"""Their stacked experts are [experts, inputs, outputs], unlike a matrix that is stored for one expert."""

TEXT_MODELS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "llama4": "llama4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "smolvlm": "llama",
}
"""Multimodal architectures, and the text model inside each unless its `text_config` names another."""

WITHOUT_IMAGES = {"qwen3_vl_text": "qwen3"}
"""Text models that transformers runs only inside a multimodal one, and what each equals on text alone."""

SAME_AS = {"kimi_k2": "deepseek_v3"}
"""Types whose checkpoints bring a copy of another's code. transformers' own for that other runs them."""
