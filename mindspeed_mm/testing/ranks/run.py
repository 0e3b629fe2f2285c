"""Run a function on several ranks. Internal."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from mindspeed_mm.parallel import initialize_model_parallel

from .pool import shared_pool
from .worker import barrier

T = TypeVar("T")

DEFAULT_TIMEOUT = 180.0


def run_ranks(
    function: Callable[..., T],
    *args: Any,
    tp: int = 1,
    cp: int = 1,
    dp: int = 1,
    pp: int = 1,
    ep: int = 1,
    world_size: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    **settings: Any,
) -> list[T]:
    """Call `function(parallel, *args)` on tp x cp x dp x pp processes; return each rank's result.

    Call it from one ordinary process, such as a test. `parallel` is the rank's `ParallelContext`,
    which is also the current one. The processes are reused, but every call starts in a new process
    group, with one thread, torch's default settings, and the seed 0 on all ranks. What a rank
    prints is printed here, after `[rank N]`.

    The first exception on any rank is raised here, with that rank's traceback as its cause. In a
    pytest run under torchrun, the call uses the job's first ranks, and the test is skipped if the
    job has too few.

    Args:
        function: any function, closure or lambda. It is pickled, and so are its results.
        *args: further arguments of `function`. Each rank gets a pickled copy.
        tp: the tensor-parallel size.
        cp: the context-parallel size.
        dp: the number of data-parallel replicas.
        pp: the pipeline-parallel size.
        ep: the expert-parallel size. It adds no processes.
        world_size: a number of ranks, instead of a layout. The ranks get a bare process group and
            no context, and the call is `function(*args)`.
        timeout: seconds after which a `RankError` shows where each rank is stuck.
        **settings: arguments of `initialize_model_parallel`, such as `sequence_parallel=False`.

    Returns:
        The results, in the order of the ranks.

    Raises:
        RankError: if a rank dies or hangs, or if its exception cannot be pickled.
    """
    __tracebackhide__ = True
    if misnamed := [name for name in settings if name.endswith("parallel_size")]:
        raise ValueError(f"The sizes are called tp, cp, dp, pp and ep here, not {misnamed}.")
    sizes = {"tp": tp, "cp": cp, "dp": dp, "pp": pp, "ep": ep}
    for name, size in {**sizes, "world_size": 1 if world_size is None else world_size}.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}.")
    if world_size is None:
        settings["expert_model_parallel_size"] = ep
        call = partial(_call_in_context, function, args, tp, cp, pp, settings)
        return shared_pool().run(call, tp * cp * dp * pp, timeout, settings.get("device"))
    if layout := {name: size for name, size in sizes.items() if size > 1} | settings:
        raise ValueError(
            f"world_size={world_size} gives a bare process group, which has no use for {layout}. "
            "Give either world_size or a layout."
        )
    return shared_pool().run(partial(function, *args), world_size, timeout)


def _call_in_context(
    function: Callable[..., T], args: tuple, tp: int, cp: int, pp: int, settings: dict[str, Any]
) -> T:
    parallel = initialize_model_parallel(tp, cp, pipeline_model_parallel_size=pp, **settings)
    barrier()  # every rank has connected to its new groups
    return function(parallel, *args)
