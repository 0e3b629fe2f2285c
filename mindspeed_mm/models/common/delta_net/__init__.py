"""The gated delta net, a recurrent layer that takes the place of attention."""

from ._layer import GatedDeltaNet

__all__ = ["GatedDeltaNet"]
