"""An inference request, in the form in which both transports deliver it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ._errors import RequestError

S = TypeVar("S", bound=Sized)

_MOST_ENTRIES = 1024


@dataclass(frozen=True)
class Input:
    name: str
    datatype: str
    shape: Sequence[int]
    data: memoryview | Sequence[Any]  # still encoded


@dataclass(frozen=True)
class InferRequest:
    inputs: list[Input]  # emptied once they are decoded
    outputs: Sequence[str] = ()  # none means all
    id: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)


def limit_entries(what: str, entries: S) -> S:
    """Refuse a list so long that going through it would hold up the other clients."""
    if len(entries) > _MOST_ENTRIES:
        raise RequestError(f"The request has {len(entries)} {what}. Send at most {_MOST_ENTRIES}.")
    return entries


def refuse_parameters(owner: str, names: Iterable[str]) -> None:
    """Sequences, priorities, shared memory and the like must not be dropped in silence."""
    for name in names:
        raise RequestError(f"The parameter {name!r} of {owner} is not supported. Leave it out.")
