"""Resampling layers for video VAEs. They take whole tensors, and send nothing."""

from ._space import Downsample, SpatialDownsample2x, SpatialUpsample2x, Upsample
from ._time import (
    Spatial2xTime2x3DDownsample,
    Spatial2xTime2x3DUpsample,
    TimeDownsample2x,
    TimeDownsampleRes2x,
    TimeUpsample2x,
    TimeUpsampleRes2x,
)

__all__ = [
    "Downsample",
    "Spatial2xTime2x3DDownsample",
    "Spatial2xTime2x3DUpsample",
    "SpatialDownsample2x",
    "SpatialUpsample2x",
    "TimeDownsample2x",
    "TimeDownsampleRes2x",
    "TimeUpsample2x",
    "TimeUpsampleRes2x",
    "Upsample",
]
