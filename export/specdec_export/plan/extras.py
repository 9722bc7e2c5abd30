"""The two ways to install the exporter, which exclude each other: Optimum pins transformers below 4.58."""

from functools import cache
from importlib import metadata

OPTIMUM_DECODERS = frozenset(
    """
    arcee bart bigbird_pegasus blenderbot blenderbot-small bloom codegen cohere deepseek_v3 falcon gemma
    gemma2 gemma3 gemma3_text glm gpt2 gpt_bigcode gpt_neo gpt_neox gpt_oss gptj granite helium internlm2
    llama marian mbart mistral mpt nemotron olmo olmo2 opt pegasus phi phi3 qwen2 qwen3 qwen3_moe smollm3
    stablelm
    """.split()  # noqa: SIM905
)
"""The architectures that Optimum exports with a KV cache. Listed, since only one extra can ask it."""

UNFIT_DECODERS = frozenset({"deepseek_v3"})
"""Those among them whose keys and values differ in size, so that the runtime cannot take their graph."""


@cache
def has_transformers_5() -> bool:
    """Whether this is the `export-latest` extra, which has no Optimum."""
    return int(metadata.version("transformers").partition(".")[0]) >= 5
