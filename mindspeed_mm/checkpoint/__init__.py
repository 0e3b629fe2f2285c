"""Saving, loading and exporting models in any layout."""

from ._whole import full_state_dict

__all__ = ["full_state_dict"]
