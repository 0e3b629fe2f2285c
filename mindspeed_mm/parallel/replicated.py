"""Notice that the ranks of a replica were given different values of an input that is replicated.

Internal.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from mindspeed_mm.backends.torch_internals import in_backward

from .consistency.checksums import Checksum, checksum
from .consistency.spot_checks import SpotCheck
from .context import ParallelContext
from .reports import USUAL_CAUSES, Report, gather_with_history

Inputs = Mapping[str, Any]


class DifferentInputsError(ValueError):
    """The ranks were given different values of an input that must be replicated."""


def can_talk(parallel: ParallelContext) -> bool:
    """Say whether this replica has other ranks, and a message can reach them now."""
    if torch.compiler.is_compiling():
        return False
    hosts = parallel.groups.replica_host
    return hosts.size > 1 and hosts.backend != "fake"


class ReplicatedInputs:
    """Compares the inputs of one module's calls between the ranks of a replica.

    Shapes, dtypes and Python values are compared in every message. The elements of tensors are
    compared on calls 1, 2, 4, 8, ..., or on all under `always_compare_inputs`, since reading them
    waits for the device. A recomputation reads none. Neither it nor a failed report is counted.
    """

    def __init__(self) -> None:
        self._spot_check = SpotCheck()

    def compare(
        self,
        parallel: ParallelContext,
        inputs: Inputs,
        report: Report = lambda: (None, {}),
        *,
        along_cp: Inputs | None = None,
        along_tp: Inputs | None = None,
        only_when_due: bool = False,
        check: Callable[[Sequence[Any]], object] = lambda reports: None,
    ) -> Sequence[Any]:
        """Do `parallel.gather_reports(report)`, and raise on all ranks if they differ in `inputs`.

        Where no message is sent, as in compiled code, this rank's report stands for all.

        Args:
            inputs: by name, tensors, scalars, None, and lists and mappings of them.
            along_cp: inputs that must be the same only within each CP group.
            along_tp: inputs that must be the same only within each TP group. All three mappings are
                read after `report`, which may fill them.
            only_when_due: whether calls that read no elements send no message either.
            check: is given all reports before the inputs are compared, for a better error.
        """
        ranks = parallel.groups.replica_host.size

        def alone() -> Sequence[Any]:
            check(reports := [report()[0]] * ranks)
            return reports

        if not can_talk(parallel):
            return alone()
        # A rank that has failed on its way here may not count this call, so none does yet.
        counted, always = copy.copy(self._spot_check), parallel.settings.always_compare_inputs
        due = not in_backward() and (counted.is_due() or always)
        if only_when_due and not due:
            self._spot_check = counted
            parallel.history.gathers += 1
            return alone()
        groups = {
            "all": inputs,
            "cp": along_cp if parallel.cp_size > 1 else None,
            "tp": along_tp if parallel.tp_size > 1 else None,
        }

        def with_checksums() -> tuple[Any, Mapping[str, Any]]:
            own, facts = report()
            return (own, [_digest(named or {}, due) for named in groups.values()]), facts

        reports, digests = zip(*gather_with_history(parallel, with_checksums), strict=True)
        check(reports)
        self._spot_check = counted
        for (axes, named), by_rank in zip(groups.items(), zip(*digests, strict=True), strict=True):
            if _first_difference(parallel, axes, by_rank) is not None:
                _raise_by_name(parallel, axes, named or {}, due)
        return reports


def _digest(inputs: Inputs, read: bool) -> Checksum | tuple[str]:
    """Return one checksum of all inputs, short enough to fit into the report's own message."""
    return checksum(inputs, read).shortened() if inputs else ("",)


def _raise_by_name(parallel: ParallelContext, axes: str, inputs: Inputs, read: bool) -> None:
    """Find the input that differs, in a second message."""
    held = parallel.gather_reports(lambda: ({k: checksum(x, read) for k, x in inputs.items()}, {}))
    ranks = parallel.groups.replica_host.ranks
    for name in dict.fromkeys(name for checksums in held for name in checksums):
        by_rank = [checksums.get(name, ["None"]) for checksums in held]
        if (pair := _first_difference(parallel, axes, by_rank)) is not None:
            values = ", but ".join(f"{Checksum(*by_rank[i])} on rank {ranks[i]}" for i in pair)
            who = "one replica" if axes == "all" else f"one {axes.upper()} group"
            raise DifferentInputsError(
                f"The input {name} differs between ranks: it is {values}. The ranks of {who} "
                f"must be given the same. {USUAL_CAUSES}"
            )


def _first_difference(
    parallel: ParallelContext, axes: str, by_rank: Sequence[Sequence[Any]]
) -> tuple[int, int] | None:
    checksums = [Checksum(*fields) for fields in by_rank]
    pairs = _pairs(axes, len(checksums), parallel.tp_size)
    return next(((i, j) for i, j in pairs if not checksums[i].matches(checksums[j])), None)


def _pairs(axes: str, ranks: int, tp: int) -> Iterator[tuple[int, int]]:
    """Pair each rank of a replica with the first of its group along `axes`."""
    for rank in range(ranks):
        first = {"all": 0, "cp": rank % tp, "tp": rank - rank % tp}[axes]
        if first != rank:
            yield first, rank
