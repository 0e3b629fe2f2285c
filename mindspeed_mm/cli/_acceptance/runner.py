"""Run one case so that all ranks learn how it ended. They can then go on to the next."""

import sys
import time
import traceback
from dataclasses import replace
from typing import Any

import torch

from mindspeed_mm import backends
from mindspeed_mm.launching.failure import Failure
from mindspeed_mm.parallel.mesh.agreement import gather_results
from mindspeed_mm.testing.comparing.tensors import Difference

from .check import Check, NotApplicable
from .job import Job
from .results import Result

_MOST_COMPLAINTS = 8
_ROUTE = "route"  # its findings have no size


class Stalled(Exception):
    """All ranks that raised had waited in vain, each until its timeout."""


def run_case(job: Job, check: Check, planned: Result) -> Result:
    start = time.perf_counter()
    own = _attempt(job, check, planned.dtype)
    by_rank = dict(zip(job.hosts.ranks, gather_results(job.hosts, lambda: own), strict=True))
    result = replace(planned, seconds=time.perf_counter() - start)
    if raised := {rank: each for rank, each in by_rank.items() if "traceback" in each}:
        job.close_contexts()
        backends.synchronize(job.device)  # raises if the error has left the device unusable
        rank = min(raised, key=lambda rank: raised[rank]["waited"])
        message = f"Rank {rank} raised {raised[rank]['error']}"
        if raised[rank]["waited"]:
            raise Stalled(message)
        return replace(result, status="error", messages=(message, raised[rank]["traceback"]))
    if "skipped" in own:
        return replace(result, status="skipped", messages=(own["skipped"],))
    errors, messages = {}, []
    for name in own["findings"]:
        found = {rank: each["findings"][name] for rank, each in by_rank.items()}
        rank = max(found, key=lambda rank: (bool(found[rank][1]), found[rank][0]))
        errors[name], complaints = found[rank]
        messages += [f"{name}, rank {rank}: {complaint}" for complaint in complaints]
    errors.pop(_ROUTE, None)
    status: Any = "failed" if messages else "passed"
    return replace(result, status=status, errors=errors, messages=tuple(messages))


def _attempt(job: Job, check: Check, dtype: str) -> dict[str, Any]:
    try:
        findings = check.run(job, getattr(torch, dtype))
        return {"findings": {name: _condensed(found) for name, found in findings.items()}}
    except NotApplicable as reason:
        return {"skipped": str(reason)}
    except Exception as error:
        failure, line = Failure.of(error), traceback.format_exception_only(error)[0].strip()
        if not failure.waited:  # now, since NCCL and HCCL end a job whose ranks are out of step
            rank = job.hosts.ranks[job.hosts.rank]
            print(f"Rank {rank}, {check.name} in {dtype}: {line}", file=sys.stderr, flush=True)
        job.close_contexts()
        return {"error": line, "traceback": failure.traceback.strip(), "waited": failure.waited}


def _condensed(differences: list[Difference]) -> tuple[float, list[str]]:
    complaints = [each.complaint for each in differences if each.complaint]
    if (more := len(complaints) - _MOST_COMPLAINTS) > 0:
        complaints[_MOST_COMPLAINTS:] = [f"{more} more tensor(s) differ."]
    return max((each.error for each in differences), default=0.0), complaints
