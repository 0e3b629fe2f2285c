"""The flags that trade a training step's time for memory. `mindspeed-mm plan` chooses them."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from typing import get_args

from mindspeed_mm.planning import Layout
from mindspeed_mm.planning.layout import Recompute

from .layout import expert_parallel_size, positive_int

__all__ = ["add_training_arguments", "layout_of"]


def add_training_arguments(
    parser: ArgumentParser, *, fsdp: bool = False, recompute: Recompute = "none"
) -> None:
    """Add the flags that `layout_of` reads, apart from those of `add_layout_arguments`.

    They are `--fsdp`, `--recompute`, `--tile-tokens`, `--recompute-head-groups`, `--regather-input`
    and `--accumulate`. Your program applies them.

    Args:
        parser: the parser to add them to.
        fsdp: the default of `--fsdp`.
        recompute: the default of `--recompute`.
    """
    add = parser.add_argument_group("time and memory").add_argument
    add(
        "--fsdp",
        action=BooleanOptionalAction,
        default=fsdp,
        help=f"shard weights and optimizer over DP x CP (default: {'yes' if fsdp else 'no'})",
    )
    add(
        "--recompute",
        choices=get_args(Recompute),
        default=recompute,
        help="run blocks again in backward (default: %(default)s)",
    )
    add("--tile-tokens", type=positive_int, metavar="N", help="tile feed-forwards and the loss")
    add("--recompute-head-groups", action="store_true", help="attend a few heads at a time")
    add("--regather-input", action="store_true", help="gather tokens again in backward")
    add("--accumulate", type=positive_int, default=1, metavar="N", help="micro-batches a step")


def layout_of(args: Namespace) -> Layout:
    """Return the `planning.Layout` that parsed flags describe. It is the inverse of `Layout.flags`.

    Args:
        args: the flags of both `add_layout_arguments` and `add_training_arguments`. Without `--dp`,
            the layout has one replica.
    """
    ulysses = {"ulysses_cp_algo": args.cp, "megatron_cp_algo": 1}.get(
        args.context_parallel_algo, args.ulysses_degree_in_cp
    )
    if ulysses is None or args.cp % ulysses:
        raise ValueError(f"The hybrid needs a --ulysses-degree-in-cp that divides --cp {args.cp}.")
    return Layout(
        tp=args.tp,
        cp=args.cp,
        dp=args.dp or 1,
        ep=expert_parallel_size(args),
        ring=args.cp // ulysses,
        fsdp=args.fsdp,
        recompute=args.recompute,
        tile_tokens=args.tile_tokens,
        recompute_head_groups=args.recompute_head_groups,
        keep_gathered_input=not args.regather_input,
        accumulate=args.accumulate,
    )
