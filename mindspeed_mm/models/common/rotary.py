"""Rotary positions along one axis or several.

A table is one tensor, [s, b, 2, e]: each position's cosines, then its sines. Its batch size may
be 1. `parallel.split_sequence(table, 0, over="cp")` cuts it for an attention layer.
"""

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
    """Makes tables and applies them. Pass it as the `rope` of an attention layer.

    It is no module and has no buffer, so casting a model leaves its frequencies exact.

    Args:
        dims: the head size, or the features of each axis. The frequencies restart on each axis.
        theta: the base of the frequencies.
        interleaved: whether feature 2i pairs with 2i + 1, rather than i with i + e/2.
        halves_per_axis: whether feature i of an axis pairs with i + half of that axis' features.
        sections: for M-RoPE, how many of the head's e/2 frequencies each axis takes, in order.
        scaling: `rope_type` ("linear", "llama3" or "yarn") with its options, as in transformers.
        float64_angles: whether the host computes the table in float64, before it is rounded and
            moved. Otherwise the positions' device computes it, in at least float32.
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
        self._on_device: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    @property
    def num_axes(self) -> int:
        return len(self._pairs)

    def table(self, positions: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the table of any positions, on their device.

        Args:
            positions: [s] or [s, b], integers or not; with several axes, [s, axes] or [s, b, axes].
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
        """Return the table of a whole grid, such as (frames, rows, columns), last axis fastest."""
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
        """Turn [s, b, h, e] by a table of these `s` positions, in the wider of their dtypes."""
        length, batch, _, width = tokens.shape
        if freqs.shape not in ((length, 1, 2, width), (length, batch, 2, width)):
            raise ValueError(
                f"The rotary table has the shape {list(freqs.shape)}, but tokens of "
                f"{list(tokens.shape)} need [{length}, {batch} or 1, 2, {width}]. "
                "Make it with table() or grid_table() of this rope."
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
        by_axis = self._frequencies_on(home, precision).split(self._pairs)
        turns = []
        for along, frequencies in zip(coordinates, by_axis, strict=True):
            angles = along.to(home).to(precision)[..., None] * frequencies
            turn = torch.stack((angles.cos(), angles.sin()), -2)
            turn = turn if self._magnitude == 1 else turn * self._magnitude
            turns.append(turn.to(dtype).to(device))
        return turns

    def _spread(self, turns: Sequence[Tensor]) -> Tensor:
        """Join the axes, and put each pair's values at both of its features."""
        if self.interleaved:
            return torch.cat(list(turns), -1).repeat_interleave(2, -1)
        if self.halves_per_axis:
            return torch.cat([half for turn in turns for half in (turn, turn)], -1)
        return torch.cat([*turns, *turns], -1)

    def _frequencies_on(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        # A copy to the device waits for its queue, so it is made once. Traced tensors are not kept.
        if torch.compiler.is_compiling() or detect_fake_mode() is not None:
            return torch.tensor(self._frequencies, dtype=dtype, device=device)
        if (device, dtype) not in self._on_device:
            frequencies = torch.tensor(self._frequencies, dtype=dtype, device=device)
            self._on_device[device, dtype] = frequencies
        return self._on_device[device, dtype]
