"""Take the caller's model for generation, and leave it as it is."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mindspeed_mm.models import PretrainedModel, from_transformers
from mindspeed_mm.models.llama import TextGenerator
from mindspeed_mm.parallel.gradients.ddp import SingleProcessDDP


def as_generator(model: Any, dtype: Any) -> TextGenerator:
    """Return one of our models itself, or a copy if it is foreign or needs another dtype."""
    model = _unwrapped(model)
    if not isinstance(model, PretrainedModel):
        model = from_transformers(model, dtype).eval()
    if not isinstance(model, TextGenerator):
        raise ValueError(f"{type(model).__name__} does not generate text. Pass a language model.")
    if any(hasattr(parameter, "placements") for parameter in model.parameters()):
        raise ValueError(
            "The model is sharded by fully_shard, and generation needs its weights at every step. "
            "Load checkpoint.full_state_dict(model) into a second model, and pass that one."
        )
    if dtype in (None, model.dtype):
        return model
    cast = {id(p): nn.Parameter(p.detach().to(dtype), False) for p in model.parameters()}
    return copy.deepcopy(model, cast)


def _unwrapped(model: Any) -> Any:
    """Return what `ddp` and `torch.compile` were given."""
    if isinstance(model, DistributedDataParallel | SingleProcessDDP):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn autograd and dropout off for a while."""
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        with torch.inference_mode():
            yield
    finally:
        for module in training:
            module.training = True


class WeightWatch:
    """Tells whether a model was trained or loaded meanwhile, which makes its caches stale."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._seen: tuple[list[tuple[int, int]], Tensor] | None = None

    @torch.no_grad()
    def changed(self) -> bool:
        parameters = list(self._model.parameters())
        versions = [(id(p), 0 if p.is_inference() else p._version) for p in parameters]
        # Fused optimizers and writes through `.data` leave the version as it is.
        sample = torch.cat([edge for p in parameters if p.numel() for edge in _edges(p)])
        seen, self._seen = self._seen, (versions, sample)
        return seen is None or seen[0] != versions or not torch.equal(seen[1], sample)


def _edges(parameter: Tensor) -> tuple[Tensor, ...]:
    """Return a value of every row and of every column."""
    if parameter.dim() < 2:
        return (parameter.flatten(),)
    matrix = parameter.flatten(1)
    return matrix[0], matrix[:, 0]
