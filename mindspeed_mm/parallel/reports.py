"""Gather the ranks' reports on a call, with the history that they have not compared yet.

Internal.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .consistency.checksums import Checksum
from .context import ParallelContext

Report = Callable[[], tuple[Any, Mapping[str, Any]]]
RANDOM_STATE = "random state (call set_random_seed with one seed on all ranks)"
USUAL_CAUSES = (
    "The usual causes are a seed or generator that differs between ranks, and a data loader that "
    "is sharded over all ranks instead of the data-parallel replicas. Call set_random_seed with "
    "one seed on all ranks, give a pipeline a generator with one seed, and shard the data by "
    "parallel.dp_rank and parallel.dp_size, as GlobalBatchSampler does."
)
_DRIFT = (
    "Torch's CPU generator also drifts apart when ranks draw different amounts from it, as "
    "torch's dropout does on sharded tokens. Use mindspeed_mm's Dropout and randn_like for those, "
    "or draw inside `with mindspeed_mm.random.per_replica():`."
)


def gather_with_history(parallel: ParallelContext, report: Report) -> Sequence[Any]:
    """Do `parallel.gather_reports`, and compare the seeds of earlier draws in the same message.

    A fact named `RANDOM_STATE` gets an error of its own, which says how generators drift apart.
    """
    history, ranks = parallel.history, list(parallel.groups.replica_host.ranks)
    earlier = history.draws, history.seeds
    split = history.split_input and (history.splits, history.split_input)
    history.draws, history.seeds, history.split_input = 0, 0, None

    def with_seeds() -> tuple[Any, Mapping[str, Any]]:
        own, facts = report()
        # None is what a missing fact counts as, and a long message would take two rounds.
        rest = {k: v for k, v in facts.items() if v is not None and k != RANDOM_STATE}
        return (own, facts.get(RANDOM_STATE), *earlier, split), rest

    reports, states, draws, seeds, splits = zip(*parallel.gather_reports(with_seeds), strict=True)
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
    if all(splits) and not history.has_warned:
        history.has_warned = _warn_of_other_sequences(splits, ranks)
    return reports


def _warn_of_other_sequences(splits: Sequence[Any], ranks: Sequence[int]) -> bool:
    """Slices of different tensors do make a sequence, so this is no error."""
    counts, (first, *others) = {n for n, _ in splits}, [Checksum(*each) for _, each in splits]
    if len(counts) > 1 or all(map(first.matches, others)):
        return False
    warnings.warn(
        f"The ranks {ranks} of one replica gave split_sequence different tensors, so they computed "
        f"on a mixture that none of them holds. {USUAL_CAUSES}",
        stacklevel=2,
    )
    return True
