"""A head's first weights, which already do two things that would take long to learn.

In EAGLE-3 the newest token reaches the layer through attention alone. So most attention heads start with
equal queries and keys, which makes a position attend to itself. The others start as induction heads: they
find where the newest token stood before, and pass on the token that followed it.

In DSpark it is the target's hidden states that come through attention alone. So most attention heads start by
looking a few positions back, and the others again as induction heads.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

from specdec_export.train.dspark import BLOCK, DSpark
from specdec_export.train.head import Head
from specdec_export.train.network import NORM_EPSILON, Network, rotate
from specdec_export.train.store import Record

_SAMPLE_TOKENS = 16384


@torch.no_grad()
def initialise(head: Head, records: Sequence[Record], embedding: Any, output_weight: Any) -> None:
    hidden, device = embedding.shape[1], embedding.device
    naming = _fit_maps(head, records, embedding, output_weight)
    for layer in (head.fc, head.q, head.k, head.v, head.gate, head.up):
        layer.weight.normal_(std=layer.in_features**-0.5)
    head.k.weight.copy_(head.q.weight)
    head.down.weight.zero_()
    identity = torch.eye(hidden, device=device)
    head.v.weight.copy_(torch.cat([identity, 0 * identity], 1))
    head.o.weight.copy_(identity)
    head.out.weight.copy_(0.3 * identity)

    size = hidden // head.heads
    head.fc.weight[: 2 * size] = naming
    for channels, slow, view in _induction_heads(head):
        for layer, start in ((head.q, 0), (head.k, hidden)):
            layer.weight[channels] = 0
            layer.weight[slow, start : start + 2 * size] = 1.3 * view


@torch.no_grad()
def initialise_dspark(head: DSpark, records: Sequence[Record], embedding: Any, output_weight: Any) -> None:
    hidden, device = embedding.shape[1], embedding.device
    size, identity = hidden // head.heads, torch.eye(hidden, device=device)
    naming = _fit_maps(head, records, embedding, output_weight)
    head.embedding_scale.copy_(embedding[torch.cat([r.tokens for r in records]).unique()].float().std())
    for name, weight in head.named_parameters():
        weight.normal_(std=0 if name.endswith("down.weight") else weight.shape[1] ** -0.5)
    head.fc.weight[: 2 * size] = naming
    head.out.weight.copy_(0.3 * identity)
    head.markov_out.weight.mul_(0.1)

    # A constant in the channels that turn fastest makes a score depend on the distance, and peak at one.
    fast = max(1, size // 8)
    constant = (torch.arange(size, device=device) < fast).expand(head.heads, -1) * (size / fast) ** 0.5
    for index, layer in enumerate(head.layers):
        distances = 1 + index * (torch.arange(head.heads, device=device) % BLOCK)
        layer.key_bias.copy_(constant.flatten())
        layer.query_bias.copy_(next(rotate(-distances, constant)).flatten())
        layer.v.weight.copy_(identity)
        layer.o.weight.copy_(identity * (0.3 if index else 1))
    first = head.layers[0]
    for channels, slow, view in _induction_heads(head):
        for tensor in (first.q.weight, first.k.weight, first.query_bias, first.key_bias):
            tensor[channels] = 0
        first.q.weight[slow] = view @ head.embedding_map[:, : 2 * size].T
        first.k.weight[slow, : 2 * size] = view


def _fit_maps(head: Network, records: Sequence[Record], embedding: Any, output_weight: Any) -> Any:
    """Sets the whitening maps. Returns rows for `fc` that name the token which the target read."""
    hidden, device = embedding.shape[1], embedding.device

    def sample(name: str) -> Any:
        # A text's first position is left out: its state is hundreds of times as large as any other.
        stride = 1 + sum(map(len, records)) // _SAMPLE_TOKENS
        return torch.cat([getattr(r, name)[max(r.shared, 1) :: stride] for r in records]).to(device)

    taps = sample("taps").float().chunk(3, 1)
    head.tap_map.copy_(torch.stack([_whitening(tap) for tap in taps]))
    embedded = functional.rms_norm(embedding[sample("tokens")].float(), [hidden], eps=NORM_EPSILON)
    head.embedding_map.copy_(_whitening(embedded))
    rows = output_weight[sample("label_ids").unique()].float()
    head.output_mean.copy_(rows.mean(0))
    whitening = _whitening(rows - head.output_mean)
    features = sample("features").float()
    scale = (features @ whitening.inverse()).square().mean().sqrt()
    head.output_map.copy_(whitening * scale)
    head.feature_map.copy_(head.output_map.inverse())  # so features, mapped, are outputs of mean square 1

    known = (embedded @ head.embedding_map)[:, : 2 * (hidden // head.heads)]
    lowest = taps[0] @ head.tap_map[0]
    ridge = 0.05 * torch.eye(hidden, device=device)
    fit = torch.linalg.solve(lowest.T @ lowest / len(lowest) + ridge, lowest.T @ known / len(lowest))
    return functional.pad(fit.T, (0, 2 * hidden))


def _induction_heads(head: Network) -> Iterator[tuple[slice, Any, Any]]:
    """For a third of the heads: their channels, those that hardly turn, and a view of a token's name."""
    size, device = len(head.output_mean) // head.heads, head.output_mean.device
    slow = torch.arange(size, device=device).view(2, -1)[:, size // 8 :].flatten()
    for index in range(head.heads - head.heads // 3, head.heads):
        view = torch.nn.init.orthogonal_(torch.empty(len(slow), 2 * size, device=device))
        yield slice(index * size, (index + 1) * size), index * size + slow, view


def _whitening(rows: Any) -> Any:
    """The symmetric matrix that gives `rows` about the same mean square, 1, in every direction."""
    values, vectors = torch.linalg.eigh((rows.T @ rows).double() / len(rows))
    floor = 0.3 * values.median() + 1e-4 * values.mean()  # or the weakest directions' noise would be raised
    gains = (values + floor).rsqrt()
    gains /= (values * gains**2).mean().sqrt()
    return ((vectors * gains) @ vectors.T).float()
