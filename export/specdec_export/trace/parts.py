"""The parts of a decoder that become fused operators. They hold functions that read their weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from specdec_export.checkpoint.integers import Integers

Array = NDArray[np.float32]
Reader = Callable[[], Array]
Role = Literal["qkv", "o", "gate_up", "down", "head", "router", "expansion", "other"]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "xielu"]

PLACEHOLDER = "Part"
"""The type of the node that stands for a part in a trace."""


@dataclass(frozen=True)
class Linear:
    """A linear layer, y = x @ weight.T + bias. Projections of one input, like q, k and v, are merged."""

    name: str
    """Unique in a model: the path of the first module that it merges."""
    role: Role
    """`gate_up` is the up projection alone where the feed-forward has no gate. A `router` is never
    quantised: it is small, and an error in it picks another expert, or in a head another token. Nor is latent
    attention's `expansion`, which is multiplied head by head."""
    layer: int | None
    shape: tuple[int, int]
    """(N, K): outputs, inputs."""
    weight: Reader
    """Reads the [N, K] weight from the checkpoint, anew on every call."""
    bias: Reader | None
    integers: Callable[[], Integers | None] | None = None
    """Reads the same weight as a quantised checkpoint stores it, if it does so in groups of integers."""
    modules: tuple[str, ...] = field(default=(), compare=False)
    """The paths of the modules that it merges, if it stands for whole ones."""
    order: NDArray[np.intp] | None = field(default=None, compare=False)
    """For each output, its place among those modules' outputs. None if they come in the same order."""


@dataclass(frozen=True)
class Embedding:
    """A table of token embeddings, or of learned position embeddings."""

    name: str
    shape: tuple[int, int]
    """(rows, hidden size)."""
    weight: Reader
    tied_to: Linear | None = None
    """The LM head, if the two share their weight."""
    scale: float = 1.0


@dataclass(frozen=True)
class Norm:
    """An RMSNorm or a LayerNorm."""

    name: str
    size: int
    epsilon: float
    centred: bool
    """LayerNorm subtracts the mean; RMSNorm does not."""
    weight: Reader
    bias: Reader | None
    groups: int = 1
    """A token has so many vectors side by side, each normalised by itself."""
    heads: int = 1
    """So many heads, or groups of Mamba's, have a weight each, and `weight` gives them one after another."""


@dataclass(frozen=True)
class Rotary:
    """Rotary position embeddings (RoPE)."""

    name: str
    size: int
    """How many of a head's channels are rotated."""
    tables: Callable[[], tuple[Array, Array]]
    """Cosines and sines, each [positions, size / 2]."""
    axes: tuple[int, ...] = ()
    """For M-RoPE, where a token has three positions: the one that turns each pair of channels."""


@dataclass(frozen=True)
class Latent:
    """What multi-head latent attention adds to an `Attention`, whose one key head is the key's rotary part.

    Its `qkv` gives the query, the latent vector and that part. A query is the rotary parts of all heads, and
    then their other parts.
    """

    size: int
    norm: Norm
    expansion: Linear
    """From the latent vector, head after head: the rest of the key, and the value."""
    key_size: int
    """Of that rest."""
    query_norm: Norm | None = None
    query_up: Linear | None = None
    """If set, `qkv` gives the query in a low rank, and it goes through the norm above and this."""


@dataclass(frozen=True)
class Attention:
    """One layer's self-attention, with its input and output projections."""

    layer: int
    """Counts the attention layers alone, and so names this one's place in the KV cache."""
    qkv: Linear
    out: Linear
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None
    """The sliding window: how many positions a token attends to, its own included."""
    softcap: float | None
    rotary: Rotary | None
    query_norm: Norm | None
    key_norm: Norm | None
    value_norm: Norm | None = None
    chunk: int | None = None
    """A token attends only to its own chunk of this many positions."""
    sinks: Reader | None = None
    """[heads]: a score that takes part in each head's softmax, and has no value."""
    query_scales: Reader | None = None
    """[positions, 1]: a factor for the queries at each position."""
    gated: bool = False
    """The output of `qkv` ends with a gate, whose sigmoid multiplies the attention's output."""
    shares: int | None = None
    """The layer whose keys and values this one reads. `qkv` then gives only the query."""
    causal: bool = True
    """If not, a token also attends to the later ones of its pass."""
    whole_images: bool = False
    """An image's tokens also attend to its later ones."""
    norms_after_rotary: bool = False
    latent: Latent | None = None

    @property
    def value_size(self) -> int:
        """Of one head in the cache."""
        return self.latent.size if self.latent else self.head_size

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The widths of query, key and value."""
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size


@dataclass(frozen=True)
class FeedForward:
    """One layer's MLP."""

    up: Linear
    down: Linear
    activation: Activation
    coefficients: Reader | None = None
    """xIELU's (p, n, b, c): b * x + (p * x * x if x > 0 else n * (exp(min(x, c)) - 1 - x))."""

    @property
    def gated(self) -> bool:
        """Whether `up` holds the rows of gate_proj, and then those of up_proj."""
        return self.up.shape[0] == 2 * self.down.shape[1]


@dataclass(frozen=True)
class ExpertGroups:
    """The experts lie in `count` equal groups, and a token's are chosen among its best `chosen` groups."""

    count: int
    chosen: int
    scored_by: int
    """A group's score is the sum of this many of its best experts' weights, with any `choice_bias`."""


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. Each token goes through the `top_k` that its router scores highest."""

    name: str
    router: Linear
    experts: tuple[FeedForward, ...]
    """All have one shape."""
    top_k: int
    scoring: Literal["softmax", "sigmoid"]
    """What turns the router's logits into weights. The softmax is over all experts."""
    normalized: bool
    """The chosen experts' weights are scaled to sum to 1."""
    choice_bias: Reader | None = None
    """[experts]: added to the weights to choose the experts, but not to mix them."""
    factors: Reader | None = None
    """[experts]: multiplies each expert's weight, after any normalisation."""
    weighs_input: bool = False
    """The weight multiplies the expert's input, and not its output."""
    clamp: tuple[float, float] | None = None
    """gpt-oss's (alpha, limit): g * sigmoid(alpha * g) * (u + 1), with g and |u| at most the limit."""
    shared: FeedForward | None = None
    """An expert that every token goes through as well."""
    shared_gate: Linear | None = None
    """Has one output, whose sigmoid weighs the shared expert."""
    groups: ExpertGroups | None = None
    margin: float | None = None
    """Phi-MoE's sparsemixer. A chosen expert's weight is its softmax among itself and those below it that are
    near: (chosen - other) / max(chosen, |other|) is at most this, in logits."""


@dataclass(frozen=True)
class Convolution:
    """A causal convolution over the last few positions, of each channel by itself."""

    name: str
    shape: tuple[int, int]
    """(channels, taps). The last tap meets the current position."""
    weight: Reader
    bias: Reader | None


@dataclass(frozen=True)
class ShortConvolution:
    """LFM2's layer in place of attention: out(c * convolution(b * x))."""

    layer: int
    """Counts the recurrent layers alone."""
    projection: Linear
    """Gives b, c and x."""
    convolution: Convolution
    out: Linear


@dataclass(frozen=True)
class DeltaNet:
    """Qwen's linear attention, by the gated delta rule (Yang et al., 2024).

    Query, key and value go through the convolution and a SiLU, and the first two are scaled to length 1.
    The state decays by exp(-exp(a_log) * softplus(a + dt_bias)), and is updated at the rate sigmoid(b).
    The result is out(norm(attended) * silu(z)).
    """

    layer: int
    """Counts the recurrent layers alone."""
    projection: Linear
    """Gives query, key, value and z, and then b and a, which have one channel for each value head."""
    convolution: Convolution
    norm: Norm
    out: Linear
    key_heads: int
    value_heads: int
    """A multiple of `key_heads`. Consecutive value heads share a key head."""
    key_size: int
    value_size: int
    a_log: Reader
    dt_bias: Reader


@dataclass(frozen=True)
class Mamba:
    """Mamba-2 (Dao and Gu, 2024), as linear attention: C is the query, B the key and x the value.

    All three go through the convolution and a SiLU. With step = softplus(dt + dt_bias), the state decays by
    exp(-exp(a_log) * step), and gains step * key * value. The result is out(norm(y * silu(z))), where y is
    attended + skip * value.
    """

    layer: int
    """Counts the recurrent layers alone."""
    projection: Linear
    """Gives query, key, value and z, and then dt, which has one channel for each value head."""
    convolution: Convolution
    norm: Norm | None
    """Its `heads` are the groups of channels that are normalised together."""
    out: Linear
    key_heads: int
    """Mamba's groups."""
    value_heads: int
    key_size: int
    """Mamba's state size."""
    value_size: int
    a_log: Reader
    dt_bias: Reader
    skip: Reader
    """Mamba's D."""
    step_limits: tuple[float, float]
    norm_before_gate: bool


WithMatrix = DeltaNet | Mamba
"""The recurrent layers whose state has a matrix for each head."""

Recurrent = ShortConvolution | WithMatrix
"""The layers that keep a state of fixed size in place of keys and values."""

Part = Embedding | Norm | Attention | FeedForward | Experts | Recurrent | Linear


@dataclass(frozen=True)
class BlockConvolution:
    """DFlash 2's two causal convolutions over a block, before and after a sublayer."""

    name: str
    taps: int
    group_size: int
    kernels: Reader
    """[2, taps, channels]. The first tap meets the current position."""
    projection: Linear
    """From the sublayer's input, gives what is added to each of the kernels' groups of channels."""


@dataclass(frozen=True)
class HeadLayer:
    name: str
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Part
    attention_convolution: BlockConvolution | None
    mlp_convolution: BlockConvolution | None


@dataclass(frozen=True)
class Head:
    """A drafting head. checkpoint/head_model.py shows how its parts are wired."""

    wiring: Literal["eagle3", "dflash", "mtp"]
    taps: tuple[str, ...]
    """The paths of the target's modules whose inputs it reads."""
    tap_norms: tuple[Norm, ...]
    input_norm: Norm | None
    fc: Linear | None
    hidden_norm: Norm
    embedding: Embedding
    embedding_norm: Norm | None
    layers: tuple[HeadLayer, ...]
    norm: Norm
    lm_head: Linear
    target_ids: NDArray[np.int32] | None
    """The target's token for each of its logits. None if the two have one vocabulary."""
    norm_before_residual: bool
    norm_output: bool
    logit_scale: float
    logit_cap: float | None
    mask_token: int | None
    """Set if the graph must tell masks from the text's tokens. A mask then has an id of its own."""
    mask_features: Reader | None
    """P-EAGLE's features for a mask."""
    transition_projection: Linear | None
    """Gives the graph's `transition_inputs`."""

    @property
    def size(self) -> int:
        return self.norm.size

    @property
    def own_parts(self) -> dict[str, Part]:
        """Those with linear layers, less an LM head that is the target's."""
        parts: dict[str, Part] = {self.fc.name: self.fc} if self.fc else {}
        for layer in self.layers:
            parts |= {f"{layer.name}.attention": layer.attention, f"{layer.name}.mlp": layer.mlp}
            for convolution in filter(None, (layer.attention_convolution, layer.mlp_convolution)):
                parts[convolution.name] = convolution.projection
        return parts | ({self.lm_head.name: self.lm_head} if self.lm_head.name.startswith("head.") else {})


@dataclass(frozen=True)
class AssistantLayer:
    name: str
    source: int
    """Its index in `Assistant.sources`."""
    attention_norm: Norm
    query_norm: Norm
    attention: Attention
    """Its `qkv` gives only the query, and its norms are those of the target's keys and values."""
    attended_norm: Norm
    mlp_norm: Norm
    mlp: Part
    mixed_norm: Norm
    scale: float


@dataclass(frozen=True)
class Clusters:
    """Only the tokens of the `chosen` clusters that the centroids score highest can be drafted."""

    centroids: Linear
    chosen: int
    of_tokens: NDArray[np.int32]
    excluded: float
    """The logit of every other token."""


@dataclass(frozen=True)
class Assistant:
    """Gemma 4's drafting head. checkpoint/assistant_model.py shows how its parts are wired."""

    taps: tuple[str, ...]
    sources: tuple[Attention, ...]
    """The target's layers whose keys and values it reads."""
    embedding: Embedding
    pre_projection: Linear
    layers: tuple[AssistantLayer, ...]
    norm: Norm
    post_projection: Linear
    lm_head: Linear
    clusters: Clusters | None
    target_ids: None = None
    """It has the target's vocabulary."""

    @property
    def feature_sizes(self) -> tuple[int, ...]:
        """Of the target's last hidden state, and of each source's keys and values."""
        return self.embedding.shape[1], *(sum(source.sizes[1:]) for source in self.sources)

    @property
    def size(self) -> int:
        return sum(self.feature_sizes)

    @property
    def own_parts(self) -> dict[str, Part]:
        """Those with linear layers that may be quantised."""
        parts: dict[str, Part] = {
            part.name: part for part in (self.pre_projection, self.post_projection, self.lm_head)
        }
        for layer in self.layers:
            parts |= {f"{layer.name}.attention": layer.attention, f"{layer.name}.mlp": layer.mlp}
        return parts


AnyHead = Head | Assistant


def linears_of(part: Part) -> tuple[Linear, ...]:
    """The linear layers of a part that every token goes through, in the order in which they run."""
    match part:
        case Attention(latent=Latent(query_up=Linear() as query_up)):
            return part.qkv, query_up, part.out
        case Attention():
            return part.qkv, part.out
        case FeedForward():
            return part.up, part.down
        case Experts():
            return linears_of(part.shared) if part.shared else ()
        case ShortConvolution() | DeltaNet() | Mamba():
            return part.projection, part.out
        case Linear():
            return (part,)
    return ()
