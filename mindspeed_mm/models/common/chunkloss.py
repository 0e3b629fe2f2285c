"""A language model's loss on a replicated head, computed one chunk of tokens at a time.

For a head that is sharded over the TP ranks, use `VocabParallelHead` with `tile_tokens`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .normalize import at_least_float32
from .tiles import run_tile

__all__ = ["ChunkLoss", "calculate_lm_loss", "chunk_loss", "fixed_cross_entropy"]


def fixed_cross_entropy(
    source: Tensor,
    target: Tensor,
    alpha: Tensor | float | None = None,
    ignore_index: int = -100,
    reduction: str = "sum",
    **kwargs: Any,
) -> Tensor:
    """Return the sum of the tokens' cross entropies, divided by `alpha`.

    Args:
        source: `[tokens, vocabulary]`, the logits.
        target: `[tokens]`, the labels.
        alpha: the divisor, such as the number of labels in the batch. None means 1. With
            `reduction="none"` it may be `[b]`: each of `b` equal runs of tokens then has its own.
        ignore_index: the label of tokens that do not count.
        reduction: "sum" or "none". Both give a scalar.
        **kwargs: `weight` or `label_smoothing`, as for torch's `cross_entropy`.
    """
    if reduction not in ("sum", "none"):
        raise ValueError(
            f"reduction={reduction!r} must be 'sum' or 'none'. For a mean, pass the number of "
            "labels as alpha."
        )
    loss = F.cross_entropy(source, target, ignore_index=ignore_index, reduction=reduction, **kwargs)
    if not isinstance(alpha, Tensor):
        return loss.sum() if alpha is None else loss.sum() / alpha
    if alpha.dim() > 0 or alpha.device != torch.device("cpu"):  # a host scalar needs no copy
        alpha = alpha.to(loss.device)
    if alpha.numel() == 1:
        return loss.sum() / alpha.reshape(())
    if reduction == "sum" or alpha.dim() != 1 or len(loss) % len(alpha):
        raise ValueError(
            f"alpha has the shape {list(alpha.shape)}, for {target.numel()} tokens and "
            f"reduction={reduction!r}. Pass a scalar, or one value per sample with "
            "reduction='none'."
        )
    return (loss.view(len(alpha), len(loss) // len(alpha)).sum(1) / alpha).sum()


def calculate_lm_loss(
    hidden_states: Tensor,
    head_weight: Tensor,
    head_bias: Tensor | None = None,
    *,
    shift_labels: Tensor,
    alpha: Tensor | float | None = None,
    ignore_index: int = -100,
    reduction: str | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Apply a head, then `fixed_cross_entropy`. It fits `chunk_loss` as its `loss_forward`.

    Args:
        hidden_states: `[b, s, d]`.
        head_weight: `[vocabulary, d]`, the full weight.
        head_bias: `[vocabulary]`, or None.
        shift_labels: `[b, s]`, the token that follows each position.
        alpha: as for `fixed_cross_entropy`.
        ignore_index: the label of tokens that do not count.
        reduction: as for `fixed_cross_entropy`. None means "sum".
        **kwargs: passed to `fixed_cross_entropy`.

    Returns:
        The loss, a scalar.
        The logits, `[b s, vocabulary]`, in at least float32.
    """
    logits = at_least_float32(F.linear(hidden_states.flatten(0, -2), head_weight, head_bias))
    reduction = "sum" if reduction is None else reduction
    labels = shift_labels.flatten()
    return fixed_cross_entropy(logits, labels, alpha, ignore_index, reduction, **kwargs), logits


def chunk_loss(
    hidden_states: Tensor,
    head_weight: Tensor,
    head_bias: Tensor | None,
    loss_forward: Callable[..., tuple[Tensor, Any]],
    loss_kwargs_chunks: Sequence[Mapping[str, Any]],
    chunk_size: int,
) -> Tensor:
    """Sum a loss over chunks of the sequence, so that the logits exist for one chunk at a time.

    Backward computes each chunk again. Nothing is sent, so the result covers this rank's tokens.

    Args:
        hidden_states: `[b, s, d]`.
        head_weight: `[vocabulary, d]`, the full weight.
        head_bias: `[vocabulary]`, or None.
        loss_forward: takes a chunk, the weight, the bias and that chunk's keywords. It returns a
            pair, whose first entry is the loss.
        loss_kwargs_chunks: the keywords of each chunk, such as its `shift_labels`.
        chunk_size: the number of positions in a chunk. The last may have fewer.
    """
    if chunk_size < 1:
        raise ValueError(f"chunk_size={chunk_size} must be 1 or more.")
    chunks = hidden_states.split(chunk_size, 1)
    if len(chunks) != len(loss_kwargs_chunks):
        raise ValueError(
            f"loss_kwargs_chunks has {len(loss_kwargs_chunks)} entries, but "
            f"{hidden_states.shape[1]} positions make {len(chunks)} chunks of "
            f"chunk_size={chunk_size}. Split the labels with labels.split({chunk_size}, dim=1)."
        )
    losses = [
        run_tile(partial(_loss_alone, loss_forward, keywords), chunk, head_weight, head_bias)
        for chunk, keywords in zip(chunks, loss_kwargs_chunks, strict=True)
    ]
    return at_least_float32(torch.stack(losses)).sum(0)


def _loss_alone(
    loss_forward: Callable[..., tuple[Tensor, Any]], keywords: Mapping[str, Any], *inputs: Any
) -> Tensor:
    loss, _ = loss_forward(*inputs, **keywords)
    return loss


class ChunkLoss:
    """`ChunkLoss.apply` is `chunk_loss`, for code that calls it as an autograd function."""

    apply = staticmethod(chunk_loss)
