"""The sizes of a micro-batch that is to be planned, as a family's spec reads them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.backends.torch_internals import unset_fake_temporarily

from ._base import ModelBase

_DEFAULTS = {"prompt_tokens": 512, "vae_stride": (4, 8)}
_EXAMPLES = {"tokens": "32768", "image": "1024x1024", "video": "81x720x1280"}


class Sample:
    """What a spec's `example_inputs` is given, to make up a valid micro-batch from.

    The sizes are those of a `Workload`: "tokens", "image", "video", "prompt_tokens" and
    "vae_stride". The planner refuses one that the user gave and the spec never asked for.

    Attributes:
        config: the model's.
        batch: the number of samples.
    """

    def __init__(self, model: ModelBase, sizes: Mapping[str, Any]) -> None:
        self.config = model.config
        self._name, self._dtype, self._device = type(model).__name__, model.dtype, model.device
        self._sizes, self._read = dict(sizes), {"batch"}
        self.batch: int = sizes["batch"]

    def get(self, size: str, default: Any = None) -> Any:
        """Return a size that the user may leave out.

        Without a `default`, "prompt_tokens" is 512, "vae_stride" is (4, 8), and the rest is None.
        """
        if size not in _DEFAULTS | _EXAMPLES:
            known = ", ".join(map(repr, _EXAMPLES | _DEFAULTS))
            raise ValueError(f"A workload has no size {size!r}. Ask for one of {known}.")
        self._read.add(size)
        return self._sizes.get(size, _DEFAULTS.get(size) if default is None else default)

    def need(self, size: str) -> Any:
        """Return a size that the user must give."""
        if (value := self.get(size)) is None:
            raise ValueError(
                f"{self._name} needs a size. Pass --{size}, such as {_EXAMPLES[size]}."
            )
        return value

    def unread(self) -> list[str]:
        """Return the sizes that the user gave, but that nobody has asked for."""
        return [size for size in self._sizes if size not in self._read]

    def patches(self, sizes: Sequence[int], patch: Sequence[int]) -> list[int]:
        """Return how many patches fit along each axis, or raise if none does."""
        if any(size < least for size, least in zip(sizes, patch, strict=True)):
            raise ValueError(f"The size {list(sizes)} holds no patch of {list(patch)}. Enlarge it.")
        return [size // least for size, least in zip(sizes, patch, strict=True)]

    def floats(self, *shape: int) -> Tensor:
        """Return a tensor in the model's dtype. The planner's tensors hold no values."""
        return torch.ones(shape, dtype=self._dtype, device=self._device)

    def ids(self, length: int) -> Tensor:
        """Return token ids, [batch, length]."""
        return torch.zeros(self.batch, length, dtype=torch.long, device=self._device)

    def values(self, values: Sequence[Any]) -> Tensor:
        """Return a tensor on the host that does hold these values, for a model that reads them."""
        with unset_fake_temporarily():
            return torch.tensor(values)
