"""Haar wavelet transforms for video VAEs. They take whole tensors, and send nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from .frames import check_video, per_frame, repeat_first_frame

__all__ = [
    "HaarWaveletTransform2D",
    "HaarWaveletTransform3D",
    "InverseHaarWaveletTransform2D",
    "InverseHaarWaveletTransform3D",
]

# The bands in the order of the channels, by their names in the state dict. Each dim either adds
# its two neighbours or subtracts the second from the first.
_BANDS_2D = {"aa": "++", "ad": "-+", "da": "+-", "dd": "--"}
_BANDS_3D = {
    "h": "+++",
    "g": "++-",
    "hh": "+-+",
    "gh": "+--",
    "h_v": "-++",
    "g_v": "-+-",
    "hh_v": "--+",
    "gh_v": "---",
}
# By the number of dims. Trained weights expect 8 ** -0.5 rounded to four digits.
_SCALES = {2: 0.5, 3: 0.3536}


@torch.no_grad()
def _fill(weight: Tensor, signs: str) -> None:
    weight.fill_(_SCALES[len(signs)])
    for dim, sign in enumerate(signs, start=2):
        if sign == "-":
            weight.select(dim, 1).neg_()


def _analyse(x: Tensor, filters: Iterable[Tensor]) -> Tensor:
    conv = F.conv2d if x.dim() == 4 else F.conv3d
    bands = conv(x.flatten(0, 1).unsqueeze(1), torch.cat(list(filters)), stride=2)
    return rearrange(bands, "(b c) band ... -> b (band c) ...", c=x.shape[1])


def _synthesise(coeffs: Tensor, filters: Iterable[Tensor]) -> Tensor:
    weight = torch.cat(list(filters))
    count = len(weight)
    if coeffs.shape[1] % count:
        raise ValueError(
            f"The input has {coeffs.shape[1]} channels, which do not divide into {count} bands. "
            f"Pass a multiple of {count}, as the forward transform returns."
        )
    conv = F.conv_transpose2d if coeffs.dim() == 4 else F.conv_transpose3d
    bands = rearrange(coeffs, "b (band c) ... -> (b c) band ...", band=count)
    channels = coeffs.shape[1] // count
    return rearrange(conv(bands, weight, stride=2), "(b c) 1 ... -> b c ...", c=channels)


class _FrozenFilter(nn.Module):
    def __init__(self, signs: str) -> None:
        super().__init__()
        self.signs = signs
        self.weight = nn.Parameter(torch.empty(1, 1, 2, 2, 2), requires_grad=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _fill(self.weight, self.signs)


class _FilterBuffers(nn.Module):
    def __init__(self, bands: Mapping[str, str]) -> None:
        super().__init__()
        self._bands = bands
        for name, signs in bands.items():
            self.register_buffer(name, torch.empty(1, 1, *[2] * len(signs)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the buffers to the Haar filters."""
        for name, signs in self._bands.items():
            _fill(getattr(self, name), signs)

    def _filters(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._bands]


class HaarWaveletTransform2D(_FilterBuffers):
    """Split each frame into four bands of half the size.

    The bands are the sum, then the differences along the height, the width, and both. The state
    dict has their filters: the buffers `aa`, `ad`, `da` and `dd`.
    """

    def __init__(self) -> None:
        super().__init__(_BANDS_2D)

    def forward(self, x: Tensor) -> Tensor:
        """Map `[b, c, (frames,) height, width]` to `4 c` channels, band by band.

        An odd height or width loses its last row or column.
        """
        return per_frame(lambda images: _analyse(images, self._filters()), x)


class InverseHaarWaveletTransform2D(_FilterBuffers):
    """The inverse of `HaarWaveletTransform2D`, with the same state dict."""

    def __init__(self) -> None:
        super().__init__(_BANDS_2D)

    def forward(self, coeffs: Tensor) -> Tensor:
        """Map `[b, 4 c, (frames,) height, width]` to `c` channels of twice the size."""
        return per_frame(lambda images: _synthesise(images, self._filters()), coeffs)


class HaarWaveletTransform3D(nn.Module):
    """Split a video into eight bands of half the size, causally in time.

    The first frame is paired with itself. Band `4 i + 2 j + k` takes differences along time if `i`
    is 1, along the height if `j` is, and along the width if `k` is. The state dict has one frozen
    parameter for each band, from `h_conv.conv.weight` to `gh_v_conv.conv.weight`.
    """

    def __init__(self) -> None:
        super().__init__()
        for name, signs in _BANDS_3D.items():
            self.add_module(f"{name}_conv", nn.ModuleDict({"conv": _FrozenFilter(signs)}))

    def forward(self, x: Tensor) -> Tensor:
        """Map `[b, c, 2 n + 1, height, width]` to `[b, 8 c, n + 1, height / 2, width / 2]`.

        A last frame, row or column that has no partner is lost.
        """
        filters = (getattr(self, f"{name}_conv").conv.weight for name in _BANDS_3D)
        return _analyse(repeat_first_frame(x, 1), filters)


class InverseHaarWaveletTransform3D(_FilterBuffers):
    """The inverse of `HaarWaveletTransform3D`, up to a factor of 1.00026.

    Both round the filters' scale to 0.3536, as trained weights expect. The state dict has the
    buffers `h`, `g`, `hh` and `gh`, and the same four with the suffix `_v`.

    Args:
        enable_cached: whether the video is decoded in chunks of frames.
        is_first_chunk: whether the next input is the first chunk. Set this attribute between calls.
    """

    def __init__(self, enable_cached: bool = False, is_first_chunk: bool = True) -> None:
        super().__init__(_BANDS_3D)
        self.enable_cached, self.is_first_chunk = enable_cached, is_first_chunk

    def forward(self, coeffs: Tensor) -> Tensor:
        """Map `[b, 8 c, n, height, width]` to `[b, c, 2 n - 1, 2 height, 2 width]`.

        A later chunk gives `2 n` frames, since it does not begin with the repeated frame.
        """
        check_video(coeffs)
        video = _synthesise(coeffs, self._filters())
        return video if self.enable_cached and not self.is_first_chunk else video[:, :, 1:]
