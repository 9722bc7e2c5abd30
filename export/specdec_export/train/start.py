"""A head's first weights, which already do two things that would take long to learn.

In EAGLE-3 the newest token reaches the layer through attention alone. So most attention heads start with
equal queries and keys, which makes a position attend to itself. The others start as induction heads: they
find where the newest token stood before, and pass on the token that followed it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from specdec_export.train.head import NORM_EPSILON, Head
from specdec_export.train.store import Record

_SAMPLE_TOKENS = 16384


@torch.no_grad()
def initialise(head: Head, records: Sequence[Record], embedding: Any, output_weight: Any) -> None:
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

    for layer in (head.fc, head.q, head.k, head.v, head.gate, head.up):
        layer.weight.normal_(std=layer.in_features**-0.5)
    head.k.weight.copy_(head.q.weight)
    head.down.weight.zero_()
    identity = torch.eye(hidden, device=device)
    head.v.weight.copy_(torch.cat([identity, 0 * identity], 1))
    head.o.weight.copy_(identity)
    head.out.weight.copy_(0.3 * identity)

    # The hidden state's first channels name the token that the target read, as far as a linear map can.
    size = hidden // head.heads
    slow = torch.arange(size, device=device).view(2, -1)[:, size // 8 :].flatten()
    known = (embedded @ head.embedding_map)[:, : 2 * size]
    lowest = taps[0] @ head.tap_map[0]
    fit = torch.linalg.solve(
        lowest.T @ lowest / len(lowest) + 0.05 * identity, lowest.T @ known / len(lowest)
    )
    head.fc.weight[: 2 * size] = functional.pad(fit.T, (0, 2 * hidden))
    for index in range(head.heads - head.heads // 3, head.heads):
        view = torch.nn.init.orthogonal_(torch.empty(len(slow), 2 * size, device=device))
        for layer, start in ((head.q, 0), (head.k, hidden)):
            layer.weight[index * size : (index + 1) * size] = 0
            layer.weight[index * size + slow, start : start + 2 * size] = 1.3 * view


def _whitening(rows: Any) -> Any:
    """The symmetric matrix that gives `rows` about the same mean square, 1, in every direction."""
    values, vectors = torch.linalg.eigh((rows.T @ rows).double() / len(rows))
    floor = 0.3 * values.median() + 1e-4 * values.mean()  # or the weakest directions' noise would be raised
    gains = (values + floor).rsqrt()
    gains /= (values * gains**2).mean().sqrt()
    return ((vectors * gains) @ vectors.T).float()
