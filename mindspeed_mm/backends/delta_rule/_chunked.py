"""The rule in plain operators, as matmuls on chunks of tokens.

A token adds outer(k, u) to the state, where its update u depends on the updates before it. Within
a chunk those form a triangular system, whose solution is linear in the chunk's first state S:

    updates = values - erasers S

All chunks get their `values` and `erasers` at once. Only S then goes from chunk to chunk. The
method is that of Yang, Kautz and Hatamizadeh's gated delta networks.

Shapes: n chunks, c tokens in a chunk, r value heads for each key head.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mindspeed_mm.backends.derivatives import is_transformed
from mindspeed_mm.backends.tracing import constant

from ._inverse import unit_triangular_inverse
from ._scan import scan
from ._tokens import Tokens, unit_length

_CHUNK, _LONG_CHUNK = 64, 128
_FEW_STATES = 16  # up to so many, a device waits for the launches of each chunk
# The values in a section. A CPU wants its cache to hold them, and a device wants few launches.
_SECTION_ON_CPU, _SECTION_ON_DEVICE = 2**19, 2**24


def in_chunks(tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs and the last state, computed in the dtype of `state`.

    The intermediate results are many times the size of the inputs. So they exist for one section
    of the sequence at a time, and backward computes them again.
    """
    recomputes = torch.is_grad_enabled() and not is_transformed()
    size, outputs = _chunk_size(tokens.v), []
    for section in _sections(tokens, size):
        if recomputes:
            out, state = checkpoint(
                _section, size, *section, state, use_reentrant=False, preserve_rng_state=False
            )
        else:
            out, state = _section(size, *section, state)
        outputs.append(out)
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0], state


def _chunk_size(v: Tensor) -> int:
    """Return a power of two. Longer chunks take more arithmetic, but fewer launches."""
    if torch.compiler.is_compiling():
        return _CHUNK
    length, batch, heads, _ = v.shape
    longest = _CHUNK if v.is_cpu or batch * heads > _FEW_STATES else _LONG_CHUNK
    return min(longest, 1 << (length - 1).bit_length())


def _sections(tokens: Tokens, size: int) -> list[Tokens]:
    if torch.compiler.is_compiling():
        return [tokens]  # one graph serves all lengths
    budget = _SECTION_ON_CPU if tokens.v.is_cpu else _SECTION_ON_DEVICE
    length = size * max(1, budget // (size * math.prod(tokens.v.shape[1:])))
    if len(tokens.v) <= length:
        return [tokens]
    return [Tokens(*section) for section in zip(*(x.split(length) for x in tokens), strict=True)]


def _section(
    size: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    (length, batch, heads, _), key_heads, dtype = v.shape, k.shape[2], v.dtype

    def chunked(x: Tensor) -> Tensor:
        """Map [s, b, heads, e] to [n, b, hk, r or 1, c, e]. Tokens of zeros change no state."""
        count = (length + size - 1) // size
        if torch.compiler.is_compiling() or length % size:
            x = F.pad(x, (0, 0, 0, 0, 0, 0, 0, count * size - length))
        x = x.unflatten(2, (key_heads, -1)).unflatten(0, (count, size)).movedim(1, 4)
        return x.to(state.dtype, memory_format=torch.contiguous_format).contiguous()

    q, k, v = unit_length(chunked(q)), unit_length(chunked(k)), chunked(v)
    beta, scale = chunked(beta[..., None]), k.shape[-1] ** -0.5
    between, since_start = _decays(chunked(log_decay[..., None]))
    until_end, whole = between[..., -1:, :].mT, since_start[..., -1:, :]

    # The decays factor out of the system's inverse, which then has no tiny entries.
    solver = unit_triangular_inverse(k @ k.mT * beta) * beta.mT
    values = (solver * between) @ v
    erasers = ((solver * since_start).flatten(3, 4) @ k.squeeze(3)).unflatten(3, v.shape[3:5])

    values, erasers, keys, whole = (
        x.flatten(1, 3) for x in (values, erasers, k * until_end, whole)
    )
    updates, firsts, state = scan(values, erasers, keys, whole, state.flatten(0, 1))

    readers, scores = q * (since_start * scale), q @ k.mT * between
    out = readers.flatten(0, 3) @ firsts.flatten(0, 1)
    out = out.baddbmm(scores.flatten(0, 3), updates.flatten(0, 1), alpha=scale)
    out = out.unflatten(0, (-1, batch, heads)).movedim(3, 1)
    out = out.to(dtype, memory_format=torch.contiguous_format).flatten(0, 1)
    return out[:length], state.unflatten(0, (batch, heads))


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Map [..., c, 1] to what is left at token i: of token j, [..., c, c], and of the first state.

    Each span of tokens is summed on its own. A difference of running sums would lose the weak
    decays that follow a strong one.
    """
    # Far below rounding, a decay counts as 0. Subnormal numbers would slow a CPU's matmuls down.
    floor = 2 * math.log(torch.finfo(log_decay.dtype).eps)
    up_to, after = constant(_triangles, log_decay, log_decay.shape[-2], log_decay.dtype)
    terms = log_decay.clamp(min=2 * floor).mT * up_to

    def decay(total: Tensor) -> Tensor:
        return F.threshold(total.clamp(min=floor - 1).exp(), math.exp(floor), 0.0)

    return decay(terms @ after) * up_to, decay(terms.sum(-1, keepdim=True))


def _triangles(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    ones = torch.ones(size, size, dtype=dtype, device=device)
    return torch.stack((ones.tril(), ones.tril(-1)))
