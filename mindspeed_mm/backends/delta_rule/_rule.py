"""Choose the form in which the rule runs."""

from __future__ import annotations

import torch
from torch import Tensor

from mindspeed_mm.backends.kernel import at_least_float32
from mindspeed_mm.backends.tracing import constant

from . import _fla
from ._chunked import in_chunks
from ._tokens import Tokens, unit_length, without_autocast


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    bounds: tuple[int, ...] | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Run the rule over the tokens. Any size may be zero, and the host never waits.

    Args:
        q: [s, b, hk, ek], of any length. Each key head serves h / hk consecutive value heads.
        k: the same for the keys.
        v: [s, b, h, ev], in the dtype of `q` and `k`.
        log_decay: [s, b, h], at most 0 and in at least float32.
        beta: [s, b, h], between 0 and 1 and in the dtype of `log_decay`.
        bounds: the borders of documents, each of which starts from a state of zeros.
        state: [b, h, ek, ev], to start from. It excludes `bounds`.

    Returns:
        The outputs, which are like `v`, and the last state if a first one was given.
    """
    assert bounds is None or state is None
    tokens = Tokens(q, k, v, log_decay, beta)
    if v.numel() == 0:  # the other ranks wait for this one's gradients
        return v + sum(x.sum().to(v.dtype) for x in tokens), state
    if _fla.takes(tokens):
        return _fla.run(tokens, bounds, state)
    if bounds is not None:
        starts = constant(_starts, v, bounds)[:, None, None]
        tokens = tokens._replace(log_decay=log_decay.masked_fill(starts, -torch.inf))
    dtype = at_least_float32(v.dtype)
    with without_autocast(v):
        if state is None:
            zeros = v.new_zeros(*v.shape[1:3], k.shape[3], v.shape[3], dtype=dtype)
            return in_chunks(tokens, zeros)[0], None
        return (_one_token if v.shape[0] == 1 else in_chunks)(tokens, state.to(dtype))


def _starts(bounds: tuple[int, ...], device: torch.device) -> Tensor:
    tokens = torch.arange(bounds[-1] + 1, device=device)
    starts = torch.zeros_like(tokens, dtype=torch.bool)
    return starts.index_fill(0, tokens.new_tensor(bounds), True)[:-1]


def _one_token(tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    """A decoding step, whose time goes into passes over the state. One matmul reads it twice."""
    q, k, v, log_decay, beta = (x[0] for x in tokens)
    both = unit_length(torch.stack((q, k), 2).to(state.dtype))  # [b, hk, 2, ek]
    both = both[:, :, None].expand(-1, -1, v.shape[1] // k.shape[1], -1, -1).flatten(1, 2)
    (q, k), decay = both.unbind(2), log_decay.exp()[..., None]
    read_by_query, read_by_key = (both @ state * decay[..., None]).unbind(2)
    update = (v - read_by_key) * beta[..., None]
    out = read_by_query.addcmul((q * k).sum(-1, keepdim=True), update) * k.shape[2] ** -0.5
    state = (state * decay[..., None]).addcmul_(k[..., None], update[:, :, None])
    return out.to(v.dtype)[None], state
