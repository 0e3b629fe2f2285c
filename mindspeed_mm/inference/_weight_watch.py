"""Notice that a model's weights have changed, which makes its KV cache stale."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mindspeed_mm.backends.torch_internals import version_of


class WeightWatch:
    """Tells whether a model was trained or loaded meanwhile, which makes its caches stale."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._seen: tuple[list[tuple[int, int]], Tensor] | None = None

    @torch.no_grad()
    def changed(self) -> bool:
        parameters = list(self._model.parameters())
        versions = [(id(p), 0 if p.is_inference() else version_of(p)) for p in parameters]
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
