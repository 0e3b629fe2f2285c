"""Rotary position embeddings (RoPE) along one axis or several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm import backends
from mindspeed_mm.backends.torch_internals import detect_fake_mode

from ._frequencies import rotary_frequencies

__all__ = ["RotaryEmbedding"]


class RotaryEmbedding:
    """Makes RoPE tables and applies them. Pass it as the `rope` of an attention layer.

    A table is one tensor of `[s, b or 1, 2, e]`, with each position's cosines and then its sines.
    The positions are on dim 0, whatever the layout of the tokens. An attention layer takes the
    table of this rank's CP chunk, also under sequence parallelism. Shard the table or the positions
    with `parallel.split_sequence(table, 0, over="cp")`.

    By default, feature `i` of a head pairs with feature `i + e/2`, as in Llama. This class is not a
    module and has no state dict, so casting a model leaves the frequencies exact. No method
    communicates.

    Args:
        dims: the head size `e`, or the number of features for each axis, such as `(44, 42, 42)` for
            frames, rows and columns. Those must be even and add up to `e`. The frequencies restart
            on each axis.
        theta: the base of the frequencies. Pair `i` of `n` features has `theta ** (-2 i / n)`.
        interleaved: whether feature `2i` pairs with `2i + 1`, as in Wan and Flux.
        halves_per_axis: whether features pair within their axis, the first half with the second.
        sections: for M-RoPE, how many of the head's `e/2` frequencies each axis takes, in order.
        alternate_sections: whether the axes take the frequencies in turns instead, as in Qwen3-VL's
            interleaved M-RoPE. The first axis also takes the turns of an axis that has its share.
        scaling: a `rope_type` of "linear", "llama3" or "yarn" with its options, spelled as in the
            configs of transformers.
        float64_angles: whether the host computes the table in float64, before it is rounded and
            moved. Otherwise the positions' device computes it, in at least float32.

    Attributes:
        head_dim: the head size `e`.
        same_for_all_heads: tells attention that it may rotate a few heads at a time.
    """

    same_for_all_heads = True  # so attention may rotate a few heads at a time

    def __init__(
        self,
        dims: int | Sequence[int],
        theta: float = 10000.0,
        *,
        interleaved: bool = False,
        halves_per_axis: bool = False,
        sections: Sequence[int] | None = None,
        alternate_sections: bool = False,
        scaling: Mapping[str, Any] | None = None,
        float64_angles: bool = False,
    ) -> None:
        self.dims = (dims,) if isinstance(dims, int) else tuple(dims)
        self.head_dim = sum(self.dims)
        if self.head_dim < 2 or any(width < 0 or width % 2 for width in self.dims) or theta <= 0:
            raise ValueError(f"dims={dims} must be even widths, and theta={theta} positive.")
        if interleaved and halves_per_axis:
            raise ValueError("interleaved and halves_per_axis are two pairings. Choose one.")
        if sections is not None and (self.dims != (2 * sum(sections),) or min(sections) < 0):
            raise ValueError(
                f"sections={list(sections)} must add up to half of one head size, but dims={dims}."
            )
        self.interleaved, self.halves_per_axis = interleaved, halves_per_axis
        self.float64_angles = float64_angles
        by_axis = [rotary_frequencies(width, theta, scaling) for width in self.dims]
        self._frequencies = [frequency for each in by_axis for frequency in each.frequencies]
        self._magnitude = by_axis[0].magnitude
        self._pairs = [width // 2 for width in self.dims] if sections is None else list(sections)
        self._places: list[int] = []  # of each pair among the axes' pairs, if they alternate
        if alternate_sections:
            if sections is None or halves_per_axis:
                raise ValueError("alternate_sections needs sections, and no halves_per_axis.")
            order = _alternating_pairs(sections)
            self._frequencies = [self._frequencies[pair] for pair in order]
            self._places = sorted(range(len(order)), key=order.__getitem__)
        self._on_device: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    @property
    def num_axes(self) -> int:
        """The number of coordinates that a position has."""
        return len(self._pairs)

    def table(self, positions: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the table of any positions.

        Args:
            positions: `[s]` or `[s, b]`. With several axes, `[s, axes]` or `[s, b, axes]`. They may
                be fractional or negative.
            dtype: the dtype of the table.

        Returns:
            `[s, b or 1, 2, e]`, on the device of `positions`.
        """
        coordinates = positions[..., None] if self.num_axes == 1 else positions
        if coordinates.dim() not in (2, 3) or coordinates.shape[-1] != self.num_axes:
            axes = "" if self.num_axes == 1 else f", {self.num_axes}"
            raise ValueError(
                f"The positions have the shape {list(positions.shape)}, but must be "
                f"[tokens{axes}] or [tokens, batch{axes}]."
            )
        if coordinates.dim() == 2:
            coordinates = coordinates[:, None]
        return self._spread(self._cos_sin(coordinates.unbind(-1), dtype, positions.device))

    def grid_table(
        self,
        shape: Sequence[int],
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> Tensor:
        """Return the table of a full grid in row-major order, with each axis counted from 0.

        Args:
            shape: the size of each axis, such as `(frames, rows, columns)`.
            dtype: the dtype of the table.
            device: its device. None means torch's default device.

        Returns:
            `[prod(shape), 1, 2, e]`.
        """
        if len(shape) != self.num_axes:
            raise ValueError(f"The grid {list(shape)} must have {self.num_axes} axes.")
        device = torch.get_default_device() if device is None else torch.device(device)
        home = "cpu" if self.float64_angles else device
        # Angles are taken once per index of an axis, and repeated on the device.
        lines = self._cos_sin([torch.arange(size, device=home) for size in shape], dtype, device)
        grids = []
        for axis, line in enumerate(lines):
            along = [size if other == axis else 1 for other, size in enumerate(shape)]
            grids.append(line.view(*along, *line.shape[1:]).expand(*shape, -1, -1))
        return self._spread(grids).flatten(0, -3)[:, None]

    def apply_rotary_pos_emb(self, tokens: Tensor, freqs: Tensor) -> Tensor:
        """Rotate queries or keys, computing in the wider of the two dtypes.

        Args:
            tokens: `[s, b, h, e]`.
            freqs: `[s, b or 1, 2, e]`, the table of these `s` positions.

        Returns:
            `[s, b, h, e]`.
        """
        length, batch, _, width = tokens.shape
        if freqs.shape not in ((length, 1, 2, width), (length, batch, 2, width)):
            remedy = "Make it with table() or grid_table() of this rope."
            if width != self.head_dim:
                remedy = f"This rope has dims={self.dims}. Build it for the head size, {width}."
            raise ValueError(
                f"The rotary table has the shape {list(freqs.shape)}, but tokens of "
                f"{list(tokens.shape)} need [{length}, {'' if batch == 1 else f'{batch} or '}1, 2, "
                f"{width}]. {remedy}"
            )
        cos, sin = freqs.split_with_sizes((1, 1), 2)  # a third of the time of `chunk`
        if not self.halves_per_axis:
            return backends.rotate(tokens, cos, sin, self.interleaved)
        widths = [2 * pairs for pairs in self._pairs if pairs]
        axes = zip(*(x.split(widths, -1) for x in (tokens, cos, sin)), strict=True)
        return torch.cat([backends.rotate(x, cos, sin, False) for x, cos, sin in axes], -1)

    def _cos_sin(
        self, coordinates: Sequence[Tensor], dtype: torch.dtype, device: torch.device
    ) -> list[Tensor]:
        """For each axis' coordinates, return the cosine and sine of each pair: [..., 2, pairs]."""
        if self.float64_angles:
            home, precision = torch.device("cpu"), torch.float64
        else:
            home, precision = device, torch.promote_types(dtype, torch.float32)
        by_axis = self._constant(self._frequencies, home, precision).split(self._pairs)
        turns = []
        for along, frequencies in zip(coordinates, by_axis, strict=True):
            angles = along.to(home).to(precision)[..., None] * frequencies
            turn = torch.stack((angles.cos(), angles.sin()), -2)
            turn = turn if self._magnitude == 1 else turn * self._magnitude
            turns.append(turn.to(dtype).to(device))
        return turns

    def _spread(self, turns: Sequence[Tensor]) -> Tensor:
        """Join the axes, and put each pair's values at both of its features."""
        if self._places:
            places = self._constant(self._places, turns[0].device, torch.long)
            turns = [torch.cat(list(turns), -1).index_select(-1, places)]
        if self.interleaved:
            return torch.cat(list(turns), -1).repeat_interleave(2, -1)
        if self.halves_per_axis:
            return torch.cat([half for turn in turns for half in (turn, turn)], -1)
        return torch.cat([*turns, *turns], -1)

    def _constant(
        self, values: Sequence[float], device: torch.device, dtype: torch.dtype
    ) -> Tensor:
        """Return the frequencies or the places as a tensor. The dtype tells the two apart."""
        # A copy to the device waits for its queue, so it is made once. Traced tensors are not kept.
        if torch.compiler.is_compiling() or detect_fake_mode() is not None:
            return torch.tensor(values, dtype=dtype, device=device)
        if (device, dtype) not in self._on_device:
            with torch.inference_mode(False):  # backward may save it later
                self._on_device[device, dtype] = torch.tensor(values, dtype=dtype, device=device)
        return self._on_device[device, dtype]


def _alternating_pairs(sections: Sequence[int]) -> list[int]:
    """Return the pairs of the first axis, then those of the second, and so on."""
    axes, count = len(sections), sum(sections)
    later = [axis + axes * turn for axis in range(1, axes) for turn in range(sections[axis])]
    if max(later, default=0) >= count:
        raise ValueError(
            f"sections={list(sections)} cannot alternate, since an axis has a turn only once in "
            f"{axes} of the {count} frequencies. Give more of them to the first axis."
        )
    return [*sorted(set(range(count)) - set(later)), *later]
