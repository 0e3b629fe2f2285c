"""What a language model returns. Element 0 is the first output of transformers. Internal."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class LogitsOutput(NamedTuple):
    logits: Tensor

    @property
    def loss(self) -> None:
        """There is none without labels."""

    @property
    def aux_loss(self) -> None:
        """The router's loss was not asked for."""


class LossOutput(NamedTuple):
    loss: Tensor

    @property
    def logits(self) -> None:
        """With labels they are never gathered."""

    @property
    def aux_loss(self) -> None:
        """The router's loss was not asked for."""


class LogProbsOutput(NamedTuple):
    log_probs: Tensor

    @property
    def aux_loss(self) -> None:
        """The router's loss was not asked for."""


class MoeLogitsOutput(NamedTuple):
    aux_loss: Tensor
    logits: Tensor

    @property
    def loss(self) -> None:
        """There is none without labels."""


class MoeLossOutput(NamedTuple):
    loss: Tensor
    aux_loss: Tensor

    @property
    def logits(self) -> None:
        """With labels they are never gathered."""


class MoeLogProbsOutput(NamedTuple):
    log_probs: Tensor
    aux_loss: Tensor


PlainPrediction = LogitsOutput | LossOutput | LogProbsOutput
Prediction = PlainPrediction | MoeLogitsOutput | MoeLossOutput | MoeLogProbsOutput


def with_router_loss(result: PlainPrediction, aux_loss: Tensor, weight: float) -> Prediction:
    """Put `aux_loss` beside the result. A loss also grows by `weight` times that."""
    if isinstance(result, LossOutput):
        return MoeLossOutput(result.loss + weight * aux_loss, aux_loss)
    if isinstance(result, LogitsOutput):
        return MoeLogitsOutput(aux_loss, result.logits)
    return MoeLogProbsOutput(result.log_probs, aux_loss)
