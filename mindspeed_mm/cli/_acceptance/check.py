"""The interface of a case."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from mindspeed_mm.testing.comparing.tensors import Difference

from .job import Job

Findings = dict[str, list[Difference]]  # this rank's, by the name of the comparison


class NotApplicable(Exception):
    """A case has nothing to test in this job. All ranks raise it, or none."""


@dataclass(frozen=True)
class Check:
    """One case of `verify`."""

    name: str
    summary: str
    run: Callable[[Job, torch.dtype], Findings]


def complain_unless(condition: object, complaint: str) -> list[Difference]:
    """Return a finding that is no matter of degree."""
    return [] if condition else [Difference(torch.inf, complaint)]
