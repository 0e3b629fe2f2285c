"""The interface through which the server runs a kind of model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from ._jobs import Inbox, Job
from ._model_signature import Signature
from ._statistics import Statistics
from ._tensors import Arrays


class Worker(ABC):
    """A kind of model. The first rank turns jobs into orders, which every rank executes."""

    IDLE_SECONDS = 0.1

    signature: Signature
    batch_delay: float | None = None

    def __init__(self) -> None:
        self.inbox, self.statistics = Inbox(), Statistics()

    @abstractmethod
    async def prepare(self, job: Job, inputs: Arrays) -> int:
        """Fill in the job, on the network's loop, and return how many bytes that has added.

        A `ValueError` refuses the request.
        """

    @abstractmethod
    def step(self) -> None:
        """On the first rank, run one batch, or wait `IDLE_SECONDS` for one."""

    @abstractmethod
    def execute(self, order: Any) -> Any:
        """Do this rank's part of a batch."""

    def gauges(self) -> dict[str, tuple[str, int]]:
        """Return further metrics by name, each with its meaning."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Let go of what is left, on every rank."""
