"""Take the caller's model for generation, without changing it."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mindspeed_mm.backends.kernel import at_least_float32
from mindspeed_mm.checkpoint.file_keys import matches
from mindspeed_mm.models import PretrainedModel, from_transformers
from mindspeed_mm.models.llama import TextGenerator
from mindspeed_mm.parallel.gradients.ddp import SingleProcessDDP


def as_generator(model: Any, dtype: Any) -> TextGenerator:
    """Return one of our models itself, or a copy if it is foreign or needs another dtype."""
    model = _unwrapped(model)
    if not isinstance(model, PretrainedModel):
        model = from_transformers(model, dtype).eval()
    if not isinstance(model, TextGenerator):
        raise ValueError(
            f"{type(model).__name__} does not generate text. Pass a language model. One of your "
            "own must derive from mindspeed_mm.models.llama.TextGenerator."
        )
    if any(hasattr(parameter, "placements") for parameter in model.parameters()):
        raise ValueError(
            "The model is sharded by fully_shard, and generation needs its weights at every step. "
            "Load checkpoint.full_state_dict(model) into a second model, and pass that one."
        )
    if dtype in (None, model.dtype):
        return model
    cast = {}
    for key, parameter in model.named_parameters():
        wanted = at_least_float32(dtype) if matches(key, model.keep_in_float32) else dtype
        cast[id(parameter)] = nn.Parameter(parameter.detach().to(wanted), False)
    return copy.deepcopy(model, cast)


def _unwrapped(model: Any) -> Any:
    """Return what `ddp` and `torch.compile` were given."""
    if isinstance(model, DistributedDataParallel | SingleProcessDDP):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model
