"""What a rank remembers between two messages to the other ranks of its replica."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from .spot_checks import SpotCheck

if TYPE_CHECKING:
    from .context import ParallelContext

Report = Callable[[], tuple[Any, Mapping[str, Any]]]

RANDOM_STATE = "random state (call set_random_seed with one seed on all ranks)"
_DRIFT = (
    "Torch's CPU generator also drifts apart when ranks draw different amounts from it, as "
    "torch's dropout does on sharded tokens. Use mindspeed_mm's Dropout and randn_like for those, "
    "or draw inside `with mindspeed_mm.random.per_replica():`."
)


@dataclass
class History:
    """One context's count of surveys, and the seeds that no survey has compared yet."""

    surveys: int = 0
    draws: int = 0
    seeds: int = 0  # one checksum of all
    silent_draws: SpotCheck = field(default_factory=SpotCheck)

    def note_seed(self, seed: bytes) -> None:
        self.draws, self.seeds = self.draws + 1, zlib.crc32(seed, self.seeds)


_histories: WeakKeyDictionary[ParallelContext, History] = WeakKeyDictionary()


def history_of(parallel: ParallelContext) -> History:
    if parallel not in _histories:
        _histories[parallel] = History()
    return _histories[parallel]


def survey_with_history(parallel: ParallelContext, report: Report) -> Sequence[Any]:
    """Do `parallel.survey`, and compare the seeds of earlier draws in the same message.

    A fact named `RANDOM_STATE` gets an error of its own, which says how generators drift apart.
    """
    history, ranks = history_of(parallel), list(parallel.groups.replica_host.ranks)
    earlier = history.draws, history.seeds
    history.draws = history.seeds = 0

    def with_seeds() -> tuple[Any, Mapping[str, Any]]:
        own, facts = report()
        # None is what a missing fact counts as, and a long message would take two rounds.
        rest = {k: v for k, v in facts.items() if v is not None and k != RANDOM_STATE}
        return (own, facts.get(RANDOM_STATE), *earlier), rest

    reports, states, draws, seeds = zip(*parallel.survey(with_seeds), strict=True)
    if len(set(states)) > 1:
        raise ValueError(
            f"The {RANDOM_STATE} differs between ranks: {list(states)} on ranks {ranks}. {_DRIFT}"
        )
    # A rank that has drawn more often than the others may have done so from a state of its own.
    if len(set(draws)) == 1 and len(set(seeds)) > 1:
        raise ValueError(
            f"The {RANDOM_STATE} differed between the ranks {ranks} in their last {draws[0]} "
            f"draw(s) of dropout or noise. {_DRIFT}"
        )
    return reports
