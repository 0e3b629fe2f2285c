"""Flux, for text-to-image."""

from ._model import FluxConfig, FluxTransformer2DModel

__all__ = ["FluxConfig", "FluxTransformer2DModel"]
