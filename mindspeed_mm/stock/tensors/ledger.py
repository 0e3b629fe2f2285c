"""Tell the user what happened to which line of their model. Internal."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

from mindspeed_mm.parallel.exchanges.traffic import metering

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")


class ShardingError(RuntimeError):
    """A parallelized model did something that cannot be made exact on sharded tensors.

    All ranks raise it. It names the operator and the line of the model that called it.
    """


class ReplicationWarning(UserWarning):
    """A part of a parallelized model runs replicated. Its results are right, but it is slower."""


@dataclass
class Entry:
    """One call of an operator. The operators that its rule calls count towards it."""

    operator: str
    line: str
    in_block: bool
    gathers: bool = False
    sent_bytes: int = 0


class Ledger:
    """One model's account of the operators on its sharded tensors.

    Attributes:
        operator: the function that the model is calling, or the name of a step of ours.
        blocks: how many blocks are running, one inside the other.
        entries: where operators are listed while a report is being made.
    """

    def __init__(self, warns: bool) -> None:
        self.operator: Callable[..., Any] | str | None = None
        self.blocks = 0
        self.entries: list[Entry] | None = None
        self._warns, self._warned = warns, set[str]()

    @contextmanager
    def calling(self, operator: Callable[..., Any] | str) -> Iterator[None]:
        if self.operator is not None:
            yield
            return
        self.operator = operator
        try:
            if self.entries is None:
                yield
            else:
                self.entries.append(entry := Entry(self._name, _model_line(), self.blocks > 0))
                with metering() as traffic:
                    yield
                entry.sent_bytes = traffic.sent_bytes
        finally:
            self.operator = None

    def note_gather(self, shape: torch.Size) -> None:
        if self.entries is not None:
            self.entries[-1].gathers = True
        elif self.blocks and "gather" not in self._warned:
            self.warn_once(
                "gather",
                f"{self._name} at {_model_line()} cannot run sharded, so its input of shape "
                f"{list(shape)} is all-gathered. The results are right, but every rank repeats the "
                "work that follows. mindspeed_mm.stock.report lists all such calls.",
            )

    def warn_once(self, topic: str, message: str) -> None:
        if self._warns and topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, ReplicationWarning, stacklevel=2)

    def refuse(self, reason: str) -> NoReturn:
        raise ShardingError(f"{self._name} at {_model_line()} {reason}")

    @property
    def _name(self) -> str:
        name = getattr(self.operator, "__name__", str(self.operator))
        is_property = name in ("__get__", "__set__")
        return self.operator.__self__.__name__ if is_property else name  # type: ignore[union-attr]


def _model_line() -> str:
    """Return the innermost line of the stack that is neither torch's nor this package's."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        file = frame.f_code.co_filename
        if not (file.startswith(_LIBRARIES) or frame.f_globals.get("__name__") == "contextlib"):
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"
