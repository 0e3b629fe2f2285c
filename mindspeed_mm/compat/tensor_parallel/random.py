"""Megatron's calls that concern the random generators, of which recomputation is one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import set_checkpoint_early_stop

from mindspeed_mm import backends
from mindspeed_mm.compat.flags import refuse_lacking
from mindspeed_mm.parallel import get_parallel_context, recompute
from mindspeed_mm.random.seeds import draw_seed

__all__ = ["checkpoint", "get_cuda_rng_tracker", "model_parallel_cuda_manual_seed"]

T = TypeVar("T")


def checkpoint(function: Callable[..., T], distribute_saved_activations: bool, *args: Any) -> T:
    """Return `function(*args)`, and call it again in backward, with the same random numbers.

    As in Megatron, the second call runs to its end. So `function` may change a layer's attribute
    for a moment, such as `sequence_parallel`.

    Args:
        function: a module or a function whose activations are not to be kept.
        distribute_saved_activations: must be False.
        *args: the arguments of `function`, which need not be tensors.
    """
    if not isinstance(distribute_saved_activations, bool | None):
        raise TypeError(
            f"distribute_saved_activations is a {type(distribute_saved_activations).__name__}. "
            "Call checkpoint(function, False, *args)."
        )
    refuse_lacking({"distribute_saved_activations": bool(distribute_saved_activations)})
    if torch.compiler.is_compiling():
        return recompute(function, *args, keep_attention=False)

    def call(*args: Any) -> T:
        with set_checkpoint_early_stop(True):  # which the layers' own checkpoints count on
            return function(*args)

    with set_checkpoint_early_stop(False):
        return recompute(call, *args, keep_attention=False)


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seed torch's generators. Call it with the same seed on every rank.

    That includes the CPU's generator, from which our layers derive their weights and masks.
    """
    torch.manual_seed(seed)
    backends.seed_device(seed)


class _Tracker:
    @contextmanager
    def fork(self) -> Iterator[None]:
        parallel = get_parallel_context()
        outer = backends.device_rng_state(parallel.device)
        backends.seed_device(draw_seed() + parallel.groups.stage.rank, parallel.device)
        try:
            yield
        finally:
            backends.set_device_rng_state(outer, parallel.device)


def get_cuda_rng_tracker() -> _Tracker:
    """Return an object whose `fork()` reseeds each rank's NPU or GPU for a `with` block.

    torch's dropout on sharded tokens then draws another mask on each rank. As in Megatron, the
    CPU's generator is not forked. So our own layers keep the masks of one device.
    """
    return _Tracker()
