"""Tiny hybrids: with the gated delta rule, with short convolutions, and with Mamba-2."""

from functools import cache

import pytest

import tiny
from once import made_once
from specdec_export.plan.extras import has_transformers_5

_QWEN = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 40,  # a whole panel of the kernel, and part of another
}
FIELDS = {
    "qwen3_next": _QWEN | {"mlp_only_layers": [0, 1, 2]},
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True},
    "bamba": {
        "num_hidden_layers": 3,
        "attn_layer_indices": [1],
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_n_groups": 2,
        "mamba_chunk_size": 16,
    },
}
if has_transformers_5():
    FIELDS["qwen3_5_text"] = _QWEN
each_family = pytest.mark.parametrize("family", FIELDS)


@cache
def model(family, noise=0.0):
    built = tiny.model(family, noise=noise, **FIELDS[family])
    for name, parameter in built.named_parameters():
        if name.endswith("A_log"):  # so that a state remembers for longer than its history
            parameter.data.copy_(parameter.data.new_tensor([-5, -3, -1, 1]))
    return built


def bundle(tmp_path_factory, family, provider="cpu", precision="fp32", draft=False):
    """Exported once in a test run. The draft is a hybrid too."""
    from specdec_export import export_bundle

    def export(folder):
        options = {"providers": provider, "precision": precision}
        if draft:
            options |= {
                "draft": tiny.save(folder / "draft", model(family, 0.03)),
                "draft_precision": precision,
            }
        export_bundle(tiny.save(folder / "target", model(family)), folder / "bundle", **options)

    return made_once(tmp_path_factory, f"hybrid-{family}-{provider}-{precision}-{draft}", export) / "bundle"
