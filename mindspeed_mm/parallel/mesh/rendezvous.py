"""Start the default process group so that it also comes up after torchrun restarts the job.

torchrun's store outlives the workers. New ranks would read the addresses of dead ones from it,
so each attempt gets keys of its own. torchrun's restart count cannot name the attempt: it differs
between nodes, as a node does not count a restart that another one caused.

Internal.
"""

from __future__ import annotations

import os
import time
from datetime import timedelta

import torch.distributed as dist

from mindspeed_mm.backends.devices import set_library_timeouts

from .liveness.diagnosis import name_ranks


def start_process_group(backend: str, timeout: timedelta) -> None:
    set_library_timeouts(backend, timeout)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        dist.init_process_group(backend, timeout=timeout)
        return
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    attempt = agree_on_attempt(dist.PrefixStore("mindspeed_mm", store), rank, world_size, timeout)
    store = dist.PrefixStore(f"attempt {attempt}", store)
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=world_size)


def agree_on_attempt(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> str:
    """Return a name that is new to `store`: rank 0's ticket, with which it answers all others."""
    ticket = store.add("tickets", 1)
    if rank:
        try:
            attempt = store.get(f"answer {ticket}").decode()
        except dist.DistStoreError as error:
            raise TimeoutError(_late([0], timeout)) from error
        store.set(f"joined {attempt} {rank}", "")
        store.add(f"joined {attempt}", 1)
        return attempt
    answered, deadline = 0, time.monotonic() + timeout.total_seconds()
    while (joined := 1 + store.add(f"joined {ticket}", 0)) < world_size:
        if time.monotonic() > deadline:
            late = [r for r in range(1, world_size) if not store.check([f"joined {ticket} {r}"])]
            raise TimeoutError(
                f"Only {joined} of {world_size} ranks joined. {_late(late, timeout)}"
            )
        drawn = store.add("tickets", 0)
        for other in range(answered + 1, drawn + 1):
            store.set(f"answer {other}", str(ticket))
        answered = drawn
        time.sleep(0.01)
    return str(ticket)


def _late(ranks: list[int], timeout: timedelta) -> str:
    return (
        f"The job has waited {timeout.total_seconds():g} s for {name_ranks(ranks)} in "
        "initialize_model_parallel. Check the logs there, or raise the timeout."
    )
