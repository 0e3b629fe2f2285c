"""What MindSpeed-MM calls checkpoints: files of weights, but also recomputation."""

from ._loading import load_checkpoint
from ._recomputing import auto_grad_checkpoint, set_grad_checkpoint

__all__ = [
    "auto_grad_checkpoint",
    "load_checkpoint",
    "set_grad_checkpoint",
]
