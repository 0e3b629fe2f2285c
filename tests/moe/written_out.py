"""A mixture of experts written out token by token, and a net of ours to hold against it."""

import torch
import torch.nn.functional as F
from torch import nn

from mindspeed_mm.models.common.moe import MixtureOfExperts, load_balancing_loss
from mindspeed_mm.parallel import recompute

DIM, INNER = 6, 5
ROUTER_FACTOR = 0.3


def mixture(weights, x, top_k):
    """Return the output for `[n, DIM]`, and each token's probabilities and picks."""
    outputs, probabilities, picks = [], (x @ weights["router.weight"].T).softmax(1), []
    for token, scores in zip(x, probabilities, strict=True):
        best = scores.argsort(descending=True)[:top_k]
        total = torch.zeros_like(token)
        for expert in best:
            gate, up = (weights["experts.gate_up_proj"][expert] @ token).chunk(2)
            result = weights["experts.down_proj"][expert] @ (F.silu(gate) * up)
            total = total + scores[expert] / scores[best].sum() * result
        if "shared_expert_gate.weight" in weights:
            up, gate = (weights["shared_expert.net.0.proj.weight"] @ token).chunk(2)
            result = weights["shared_expert.net.2.weight"] @ (F.silu(gate) * up)
            total = total + (weights["shared_expert_gate.weight"] @ token).sigmoid() * result
        outputs.append(total)
        picks.append(F.one_hot(best, len(scores)).sum(0))
    return torch.stack(outputs), probabilities, torch.stack(picks).double()


def written_out_loss(weights, batches, top_k):
    """The mean of the replicas' losses, with the router's loss over all their real tokens."""
    losses, probabilities, picks = [], [], []
    for x, padding, upstream in batches:
        tokens, real = x.flatten(0, 1), ~padding.flatten()
        for prefix in ("layers.0.", "layers.1."):
            own = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
            update, scores, picked = mixture(own, tokens, top_k)
            tokens = tokens + update
            probabilities.append(scores[real])
            picks.append(picked[real])
        losses.append((tokens * upstream.flatten(0, 1)).sum())
    shares = torch.cat(probabilities).mean(0) * torch.cat(picks).mean(0)
    return torch.stack(losses).mean() + ROUTER_FACTOR * len(shares) * shares.sum()


class Net(nn.Module):
    """Two residual mixtures. It maps a replica's batch to that replica's loss."""

    def __init__(self, num_experts=7, top_k=3, recomputes=False, **options):
        super().__init__()
        options = {"shared_inner_dim": 3, "shared_gate": True} | options
        self.layers = nn.ModuleList(
            MixtureOfExperts(DIM, INNER, num_experts, top_k, **options) for _ in range(2)
        )
        self.recomputes, self.parallel = recomputes, self.layers[0].parallel

    def forward(self, x, padding, upstream):
        parallel, statistics = self.parallel, 0
        x, padding = (parallel.split_sequence(each, 0) for each in (x, padding))
        for layer in self.layers:
            keywords = {"padding": padding, "return_statistics": True}
            call = recompute if self.recomputes else lambda f, *a, **k: f(*a, **k)
            update, own = call(layer, x, **keywords)
            x, statistics = x + update, statistics + own
        loss = (parallel.gather_sequence(x, 0) * upstream).sum()
        return loss + ROUTER_FACTOR * load_balancing_loss(statistics, parallel=parallel)


def batch(replica, step=0, length=None):
    """Tokens, padding and an upstream gradient. Replicas differ in their length too."""
    generator = torch.Generator().manual_seed(100 * step + replica)
    shape = (length or 5 + 2 * replica, 2, DIM)
    x, upstream = torch.randn(2, *shape, dtype=torch.float64, generator=generator)
    padding = torch.rand(shape[:2], generator=generator) < 0.3
    padding[0, 0] = False
    return x, padding, upstream
