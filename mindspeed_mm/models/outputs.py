"""What models return. Element 0 is the first output of the transformers class. Internal."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class PooledOutput(NamedTuple):
    last_hidden_state: Tensor
    pooler_output: Tensor | None


class Logits(NamedTuple):
    logits: Tensor


class LossAndLogits(NamedTuple):
    loss: Tensor
    logits: Tensor
