"""Distribute the work on a data set over all ranks of the job."""

import torch.distributed as dist


def is_first_rank():
    return not dist.is_initialized() or dist.get_rank() == 0


def report(text):
    if is_first_rank():
        print(text, flush=True)


def map_on_ranks(function, items):
    """Call `function` for each item on one rank, and return all results on every rank.

    A ValueError is raised on every rank. The ranks meet after each item, so that a long list
    does not run into the timeout.
    """
    if not dist.is_initialized():
        return [function(item) for item in items]
    rank, size, results = dist.get_rank(), dist.get_world_size(), []
    for first in range(0, len(items), size):
        try:
            outcome = function(items[first + rank]) if first + rank < len(items) else None
        except ValueError as error:
            outcome = error
        outcomes = [None] * size
        dist.all_gather_object(outcomes, outcome)
        for outcome in outcomes:
            if isinstance(outcome, ValueError):
                raise outcome
        results += outcomes
    return results[: len(items)]
