"""Saving, loading and exporting models in any layout."""

from ._weights import export
from ._whole import full_gradients, full_state_dict

__all__ = ["export", "full_gradients", "full_state_dict"]
