"""Rotary positions over a grid, in the table formats of MindSpeed-MM's models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm.models.common.normalize import at_least_float32
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.parallel import ParallelContext, get_parallel_context

from ._grids import Device, angles, axis, check_width, over_grid


def get_nd_rotary_pos_embed(
    rope_dim_list: Sequence[int],
    rope_sizes: Sequence[int],
    theta: float = 10000.0,
    theta_rescale_factor: float | Sequence[float] = 1.0,
    interpolation_factor: float | Sequence[float] = 1.0,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the cosines and the sines of a grid in row-major order, each `[prod(sizes), e]`.

    Feature `2i` pairs with `2i + 1`. `torch.stack((cos, sin), 1)[:, None]` is a table for
    `RotaryEmbedding(rope_dim_list, interleaved=True)`.

    Args:
        rope_dim_list: the even number of features of each axis. They add up to the head size `e`.
        rope_sizes: the size of each axis.
        theta: the base of the frequencies.
        theta_rescale_factor: multiplies `theta` by `factor ** (n / (n - 2))` on an axis of `n`
            features. One number, or one for each axis.
        interpolation_factor: multiplies the positions. One number, or one for each axis.
        dtype: the dtype of the tables.
        device: their device. None means torch's default device.
    """
    count = len(rope_dim_list)
    if len(rope_sizes) != count:
        raise ValueError(f"rope_sizes={rope_sizes} needs a size for each of the {count} axes.")
    rescales = _for_each_axis("theta_rescale_factor", theta_rescale_factor, count)
    factors = _for_each_axis("interpolation_factor", interpolation_factor, count)
    lines = []
    for n, size, rescale, factor in zip(rope_dim_list, rope_sizes, rescales, factors, strict=True):
        # The only frequency of a single pair is 1, whatever the base.
        rope = RotaryEmbedding(n, theta * rescale ** (n / max(n - 2, 1)), interleaved=True)
        lines.append(rope.table(axis(int(size), 1, None, dtype, device) * factor, dtype)[:, 0])
    cos, sin = (torch.cat(over_grid([line[:, i] for line in lines]), -1) for i in range(2))
    return cos, sin


def _for_each_axis(name: str, value: float | Sequence[float], count: int) -> list[float]:
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) not in (1, count):
        raise ValueError(f"{name}={value} must be one number, or one for each of {count} axes.")
    return values * (count // len(values))


class _AngleRope(nn.Module):
    """A rope whose table holds angles. `RotaryEmbedding` does the rotation."""

    same_for_all_heads = True

    def __init__(
        self, dims: Sequence[int], theta: float, scales: Sequence[float], interleaved: bool
    ) -> None:
        super().__init__()
        if len(dims) != 3 or len(scales) != 3:
            raise ValueError(
                f"The widths {dims} and the interpolation scales {scales} must each have three "
                "entries, for frames, rows and columns."
            )
        self.base, self._scales = theta, tuple(scales)
        self._rope = RotaryEmbedding(
            dims, theta, interleaved=interleaved, halves_per_axis=not interleaved
        )

    def _angles(self, grid: Sequence[int | Tensor], dtype: torch.dtype, device: Device) -> Tensor:
        """Return `[prod(grid), 1, 1, e]`."""
        lines = []
        for size, width, scale in zip(grid, self._rope.dims, self._scales, strict=True):
            line = angles(axis(int(size), scale, None, dtype, device), width, self.base)
            pairs = torch.stack((line, line), -1 if self._rope.interleaved else -2)
            lines.append(pairs.flatten(1))
        return torch.cat(over_grid(lines), -1)[:, None, None]

    def apply_rotary_pos_emb(self, tokens: Tensor, freqs: Tensor) -> Tensor:
        """Rotate queries or keys, computing in at least float32.

        Args:
            tokens: `[s, b, h, e]`.
            freqs: `[s, b or 1, 1, e]`, the angles of these `s` positions.
        """
        length, batch, _, width = tokens.shape
        fits = freqs.shape in ((length, 1, 1, width), (length, batch, 1, width))
        if not fits or width != self._rope.head_dim:
            raise ValueError(
                f"Tokens of {list(tokens.shape)} do not fit angles of {list(freqs.shape)} from a "
                f"rope for heads of {self._rope.head_dim}. Build the rope for the head size, call "
                "it for the table, and shard that on dim 0 like the tokens."
            )
        freqs = at_least_float32(freqs)
        return self._rope.apply_rotary_pos_emb(tokens, torch.cat((freqs.cos(), freqs.sin()), 2))


class _HalvesRope(_AngleRope):
    def forward(
        self,
        b: int | Tensor,
        t: int | Tensor,
        h: int | Tensor,
        w: int | Tensor,
        device: torch.device | str,
        *,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Return the angles of the full video, `[t * h * w, b, 1, e]`. The samples share memory.

        Args:
            b: the batch size. Each size is a number, or a tensor on the host.
            t: the number of frames of patches.
            h: the number of rows.
            w: the number of columns.
            device: the device of the table.
            dtype: its dtype. One narrower than float32 is widened.
        """
        return self._angles((t, h, w), dtype, device).expand(-1, int(b), -1, -1)


class RoPE3DSORA(_HalvesRope):
    """Open-Sora-Plan's rope: a third of a head for each of frames, rows and columns.

    Features pair within their axis, the first half with the second. Pass it as the `rope` of an
    attention layer, and call it for the `rotary_pos_emb`. It has no state dict.

    Args:
        head_dim: the head size `e`, a multiple of 6.
        freq: the base of the frequencies.
        interpolation_scale: divides the positions of each axis.
    """

    def __init__(
        self, head_dim: int, freq: float = 10000.0, interpolation_scale: Sequence[float] = (1, 1, 1)
    ) -> None:
        check_width("head_dim", head_dim, 6)
        super().__init__((head_dim // 3,) * 3, freq, interpolation_scale, interleaved=False)


class RoPE3DStepVideo(_HalvesRope):
    """StepVideo's rope, which is `RoPE3DSORA` with axes of any width.

    Args:
        ch_split: the even numbers of features for frames, rows and columns. They add up to `e`.
        freq: the base of the frequencies.
    """

    def __init__(self, ch_split: Sequence[int], freq: float = 10000.0) -> None:
        super().__init__(ch_split, freq, (1, 1, 1), interleaved=False)
        self.ch_split = ch_split


class Rotary3DPositionEmbedding(_AngleRope):
    """CogVideoX's rope, for text followed by video. The text is not rotated.

    Frames take 2/8 of a head, and rows and columns 3/8 each. Feature `2i` pairs with `2i + 1`. Pass
    it as the `rope` of an attention layer, and call it for the `rotary_pos_emb`.

    Args:
        height: the number of rows of patches that `pos_embedding` covers.
        width: its number of columns.
        compressed_num_frames: its number of frames.
        hidden_size: its width.
        hidden_size_head: the head size `e`, a multiple of 16.
        text_length: the number of text tokens.
        theta: the base of the frequencies.
        rot_v: must be False. Attention does not rotate its values.
        learnable_pos_embed: whether there is a replicated parameter `pos_embedding` of
            `[1, text_length + patches, hidden_size]`, which starts at zero.
        parallel: the context that gives the parameter's dtype. None takes the current one.
    """

    pos_embedding: nn.Parameter | None
    _follower: Tensor

    def __init__(
        self,
        height: int,
        width: int,
        compressed_num_frames: int,
        hidden_size: int,
        hidden_size_head: int,
        text_length: int,
        theta: float = 10000,
        rot_v: bool = False,
        learnable_pos_embed: bool = False,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        check_width("hidden_size_head", hidden_size_head, 16)
        if rot_v:
            raise ValueError("rot_v=True is not offered: values are never rotated. Pass False.")
        dims = [hidden_size_head // 8 * share for share in (2, 3, 3)]
        super().__init__(dims, theta, (1, 1, 1), interleaved=True)
        self.text_length, dtype = text_length, (parallel or get_parallel_context()).params_dtype
        shape = (1, int(text_length + height * width * compressed_num_frames), int(hidden_size))
        table = nn.Parameter(torch.zeros(shape, dtype=dtype)) if learnable_pos_embed else None
        self.register_parameter("pos_embedding", table)
        # It follows `.to()`. Stored angles would too, but a cast to 16 bits would ruin them.
        self.register_buffer("_follower", torch.zeros(1, dtype=dtype), persistent=False)

    def reset_parameters(self) -> None:
        """Zero the learned positions."""
        self._follower.zero_()
        if self.pos_embedding is not None:
            nn.init.zeros_(self.pos_embedding)

    def position_embedding_forward(self, position_ids: object, **kwargs: Any) -> Tensor | None:
        """Return the learned `[1, text_length + seq_length, hidden_size]`, or None without it.

        Args:
            position_ids: not read. The positions are always the leading ones.
            **kwargs: `seq_length`, the number of video tokens, is 0 by default.
        """
        if self.pos_embedding is None:
            return None
        length = self.text_length + int(kwargs.get("seq_length", 0))
        if length > self.pos_embedding.shape[1]:
            raise ValueError(
                f"{length} tokens exceed the {self.pos_embedding.shape[1]} learned positions. "
                "Raise height, width or compressed_num_frames."
            )
        return self.pos_embedding[:, :length]

    def forward(self, rope_T: int | Tensor, rope_H: int | Tensor, rope_W: int | Tensor) -> Tensor:
        """Return the angles `[text_length + patches, 1, 1, e]`, in at least float32.

        Args:
            rope_T: the number of frames of patches. Each size is a number, or a tensor on the host.
            rope_H: the number of rows.
            rope_W: the number of columns.
        """
        video = self._angles((rope_T, rope_H, rope_W), self._follower.dtype, self._follower.device)
        return F.pad(video, (0, 0, 0, 0, 0, 0, self.text_length, 0))
