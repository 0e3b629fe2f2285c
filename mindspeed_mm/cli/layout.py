"""Run a program in the parallel layout that its command-line flags ask for."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from mindspeed_mm import backends
from mindspeed_mm.parallel import ParallelContext, initialize_model_parallel
from mindspeed_mm.parallel.settings import ALGORITHMS, Settings

from .launcher import launch, launched_world_size

__all__ = ["add_device_arguments", "add_layout_arguments", "launch_layout", "positive_int"]

T = TypeVar("T")

_MOST_LOCAL_RANKS = 64


def positive_int(text: str) -> int:
    """Parse an integer of 1 or more. Pass this to argparse as a `type`."""
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def add_device_arguments(parser: ArgumentParser) -> None:
    """Add `--device`, `--distributed-backend` and `--distributed-timeout` to `parser`.

    `add_layout_arguments` adds these too, so call only one of the two.
    """
    add = parser.add_argument_group("devices").add_argument
    add("--device", choices=("npu", "cuda", "cpu"), help="default: the first of these present")
    add(
        "--distributed-backend",
        choices=("hccl", "nccl", "gloo"),
        help="default: the device's own; gloo lets several ranks share a GPU",
    )
    add(
        "--distributed-timeout",
        type=positive_int,
        default=600,
        metavar="SECONDS",
        help="how long a rank waits for the others (default: %(default)s)",
    )


def add_expert_argument(add: Callable[..., object]) -> None:
    meaning = "ranks that share the experts; it adds none (default: 1)"
    add("--expert-model-parallel-size", "--ep", type=positive_int, metavar="N", help=meaning)


def expert_parallel_size(args: Namespace) -> int:
    """Return `--ep`, which not every parser has. `args.ep` may be a flag of the user's own."""
    return getattr(args, "expert_model_parallel_size", None) or 1


def add_layout_arguments(
    parser: ArgumentParser, *, tp: int = 1, cp: int = 1, experts: bool = False
) -> None:
    """Add the flags that `launch_layout` reads.

    They are `--tp`, `--cp`, `--dp`, `--context-parallel-algo`, `--ulysses-degree-in-cp`, and those
    of `add_device_arguments`.

    Args:
        parser: the parser to add them to.
        tp: the default of `--tp`.
        cp: the default of `--cp`.
        experts: whether to add `--ep` too, for a program that may run a mixture of experts.
    """
    add = parser.add_argument_group("parallel layout").add_argument
    size: dict[str, Any] = {"type": positive_int, "metavar": "N"}
    shared = "ranks that share each {} (default: %(default)s)"
    add("--tp", "--tensor-model-parallel-size", **size, default=tp, help=shared.format("weight"))
    add("--cp", "--context-parallel-size", **size, default=cp, help=shared.format("sequence"))
    add("--dp", **size, help="replicas (default: 1; under torchrun or srun, as many as fit)")
    if experts:
        add_expert_argument(add)
    add(
        "--context-parallel-algo",
        choices=ALGORITHMS,
        default=ALGORITHMS[0],
        help="Ulysses (default), ring, or a hybrid of the two",
    )
    add("--ulysses-degree-in-cp", **size, help="ranks that run Ulysses inside the hybrid")
    add_device_arguments(parser)


def launch_layout(
    function: Callable[[ParallelContext, Namespace], T],
    args: Namespace,
    *,
    preload: Sequence[str] = (),
    shutdown_timeout: float = 60.0,
    **settings: Any,
) -> T:
    """Call `function(parallel, args)` on the ranks that the flags ask for.

    It starts the ranks with `launch`, or joins those of torchrun or srun. `parallel` is the rank's
    `ParallelContext`. A layout that cannot work raises a `ValueError` before any rank starts.

    Args:
        function: a function at the top level of a module, or of a script with a `__main__` guard.
        args: the parsed flags of `add_layout_arguments`, with any of your own.
        preload: modules that `function` imports late, to be imported once instead of on each rank.
        shutdown_timeout: seconds that the ranks get to finish after a signal.
        **settings: further arguments of `initialize_model_parallel`, such as `params_dtype`.

    Returns:
        The result of rank 0. Under torchrun or srun, each rank gets its own.
    """
    layout = {
        "tensor_model_parallel_size": args.tp,
        "context_parallel_size": args.cp,
        "context_parallel_algo": args.context_parallel_algo,
        "ulysses_degree_in_cp": args.ulysses_degree_in_cp,
    }
    if (ep := expert_parallel_size(args)) > 1:
        layout["expert_model_parallel_size"] = ep
    world_size = args.tp * args.cp * (args.dp or 1)
    launched = launched_world_size()
    check_device(args.device or backends.detect_device_type())
    if launched is None:
        _check_local_devices(args, world_size)
    elif args.dp is not None and launched != world_size:
        raise ValueError(
            f"The job has {launched} ranks, but --tp {args.tp} --cp {args.cp} --dp {args.dp} needs "
            f"{world_size}. Launch that many, or leave --dp out."
        )
    Settings(**layout).check(launched or world_size)
    settings |= layout | {
        "device": args.device,
        "backend": args.distributed_backend,
        "timeout": args.distributed_timeout,
    }
    options: dict[str, Any] = {"preload": preload, "shutdown_timeout": shutdown_timeout}
    return launch(_call, function, args, settings, world_size=world_size, **options)


def check_device(kind: str) -> None:
    if backends.device_count(kind) == 0:
        raise ValueError(f"There is no {kind} device here. Check its driver, or use --device cpu.")


def _check_local_devices(args: Namespace, ranks: int) -> None:
    if ranks > _MOST_LOCAL_RANKS:
        raise ValueError(
            f"That layout needs {ranks} ranks, and at most {_MOST_LOCAL_RANKS} are started on one "
            "host. Choose a smaller one, or start the ranks with torchrun."
        )
    kind = args.device or backends.detect_device_type()
    count, backend = backends.device_count(kind), args.distributed_backend
    if backend not in (None, "gloo", backends.collective_library(kind)):
        raise ValueError(f"--distributed-backend {backend} does not serve {kind}. Leave it out.")
    if (backend or backends.collective_library(kind)) != "gloo" and count < ranks:
        raise ValueError(
            f"That layout needs {ranks} ranks, but there are {count} {kind} device(s). Choose a "
            "smaller one or --device cpu, or share GPUs with --distributed-backend gloo."
        )


def _call(
    function: Callable[[ParallelContext, Namespace], T], args: Namespace, settings: dict[str, Any]
) -> T:
    return function(initialize_model_parallel(**settings), args)
