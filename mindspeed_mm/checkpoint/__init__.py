"""Checkpoints that load in any parallel layout."""

from ._background import BackgroundSave
from ._full import full_gradients, full_state_dict
from ._load import load
from ._save import save
from .writing import export

__all__ = ["BackgroundSave", "export", "full_gradients", "full_state_dict", "load", "save"]
