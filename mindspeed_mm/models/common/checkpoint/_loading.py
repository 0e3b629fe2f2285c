"""Load one file of full tensors into a model in any layout."""

from __future__ import annotations

import warnings
from pathlib import Path

from torch import nn

from mindspeed_mm.checkpoint.files import PathLike
from mindspeed_mm.checkpoint.folder import is_checkpoint
from mindspeed_mm.checkpoint.messages import listed
from mindspeed_mm.checkpoint.weights import Mismatch, load_weights


def load_checkpoint(
    model: nn.Module, ckpt_path: PathLike, strict: bool = False, assign: bool = False
) -> Mismatch:
    """Fill `model` from one file of full tensors. Each rank reads its own shards.

    All ranks must call it.

    Args:
        model: a model in any layout.
        ckpt_path: a .safetensors, .pt or .pth file with the model's keys. A "model" or "state_dict"
            entry in it is unwrapped.
        strict: whether missing and unexpected keys are an error instead of a warning. A wrong shape
            is always an error, and so is a file that has no key of the model.
        assign: whether the model's tensors take the file's dtype. Those on the meta device then get
            memory on this rank's device.

    Returns:
        A named tuple of the lists `missing_keys` and `unexpected_keys`.
    """
    if is_checkpoint(Path(ckpt_path)):
        raise ValueError(
            f"{ckpt_path} holds a training run, not one file of weights. "
            "Read it with mindspeed_mm.checkpoint.load(path, model)."
        )
    mismatch = load_weights(model, ckpt_path, strict=strict, assign=assign)
    if mismatch.missing_keys:
        keys = listed(mismatch.missing_keys)
        warnings.warn(f"{ckpt_path} lacks {keys}, which were left as they are.", stacklevel=2)
    if mismatch.unexpected_keys:
        keys = listed(mismatch.unexpected_keys)
        warnings.warn(f"{ckpt_path} holds {keys}, which the model has no use for.", stacklevel=2)
    return mismatch
