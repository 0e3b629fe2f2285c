"""The seeds of single draws, on which the ranks of a replica must agree. Internal."""

from __future__ import annotations

import copy
import threading
import zlib

import torch
from torch.utils.data import get_worker_info

from mindspeed_mm.backends.host import host_values
from mindspeed_mm.backends.torch_internals import in_backward
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.replicated import can_talk
from mindspeed_mm.parallel.reports import RANDOM_STATE, gather_with_history

_DRAW = "call (all ranks must call rand_per_sample and randint_per_sample)"


def draw_seed() -> int:
    """Take one draw from the default CPU generator, which recomputation replays."""
    return int(torch.randint(2**62, (), device="cpu"))


def generator_fingerprint() -> str:
    """Return a short text that is equal on ranks whose next `draw_seed` is equal."""
    return f"{zlib.crc32(torch.get_rng_state().numpy().tobytes()):08x}"


def spot_check_generator(parallel: ParallelContext) -> None:
    """Before draws 1, 2, 4, 8, ... that send nothing else, compare the replica's generators."""
    if not _draws_with_the_others(parallel):
        return
    history = parallel.history
    counted = copy.copy(history.silent_draws)
    if counted.is_due() or parallel.settings.always_compare_inputs:
        facts = {_DRAW: "a draw per sample", RANDOM_STATE: generator_fingerprint()}
        gather_with_history(parallel, lambda: (None, facts))
    history.silent_draws = counted  # after an error, the next draw is compared again


def note_seed(parallel: ParallelContext, seed: torch.Tensor) -> None:
    """Have the replica's next gather compare a seed, for a draw that must send nothing."""
    if _draws_with_the_others(parallel) and (value := host_values(seed)) is not None:
        parallel.history.note_seed(value.tobytes())


def _draws_with_the_others(parallel: ParallelContext) -> bool:
    """A data loader's processes and threads are not in step with the other ranks."""
    if not can_talk(parallel) or in_backward():
        return False
    return get_worker_info() is None and threading.current_thread() is threading.main_thread()
