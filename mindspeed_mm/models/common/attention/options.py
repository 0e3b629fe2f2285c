"""Translate the options of a block into those of its attention layers. Internal."""

from __future__ import annotations

from typing import Any


def layout_name(sequence_dim: int) -> str:
    if sequence_dim not in (0, 1):
        raise ValueError(f"sequence_dim={sequence_dim} must be 0 for [s, b, d] or 1 for [b, s, d].")
    return "bsh" if sequence_dim else "sbh"


def check_rotary_dim(rotary_dim: int | None, head_dim: int, rope: Any) -> None:
    if rotary_dim is None:
        return
    if not (isinstance(rotary_dim, int) and 0 < rotary_dim <= head_dim):
        raise ValueError(
            f"rotary_dim={rotary_dim} must be an integer from 1 to the head size, {head_dim}."
        )
    if rope is None:
        raise ValueError(f"rotary_dim={rotary_dim} needs rope=RotaryEmbedding({rotary_dim}).")
    if getattr(rope, "head_dim", rotary_dim) != rotary_dim:
        raise ValueError(
            f"rotary_dim={rotary_dim}, but the rope rotates {rope.head_dim} features. Build it as "
            f"RotaryEmbedding({rotary_dim})."
        )


def projection_options(bias: bool, qk_norm: str | None, norm_eps: float) -> dict[str, Any]:
    """Return the keywords for one `bias` on all four projections, and a QK norm or None."""
    biases = {f"proj_{name}_bias": bias for name in ("q", "k", "v", "out")}
    return biases | {"use_qk_norm": qk_norm is not None, "norm_type": qk_norm, "norm_eps": norm_eps}
