"""Megatron's global arguments.

The current context has the last word on the layout. So a ported model also runs in a context that
was not made from its arguments, such as the one device with which the testing kit compares it.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from mindspeed_mm.parallel import ParallelContext, open_contexts

from .flags import megatron_parser, refuse_lacking

# The arguments that are also settings of a context.
LAYOUT = (
    "tensor_model_parallel_size",
    "context_parallel_size",
    "pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "sequence_parallel",
    "context_parallel_algo",
    "ulysses_degree_in_cp",
    "params_dtype",
    "init_method_std",
)


@dataclass
class _Globals:
    args: Namespace | None = None
    context: ParallelContext | None = None  # the one that was made from them

    def forget(self) -> None:
        self.args = self.context = None


_globals = _Globals()


class _Arguments(Namespace):
    """Refuses at once a value that the layers would never see."""

    def __getattr__(self, name: str) -> Any:
        if name != "params_dtype":
            raise AttributeError(
                f"args has no {name}. Set it before set_args, or give parse_args an "
                "extra_args_provider that adds the flag."
            )
        return torch.bfloat16 if self.bf16 else torch.float16 if self.fp16 else torch.float32

    def __setattr__(self, name: str, value: Any) -> None:
        if self is _globals.args:
            _check(_Arguments(**vars(self) | {name: value}))
        super().__setattr__(name, value)


class _InContext:
    """The global arguments, with the layout of a context that was not made from them."""

    def __init__(self, args: Namespace, context: ParallelContext) -> None:
        vars(self).update(_args=args, _context=context)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._context.settings if name in LAYOUT else self._args, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in LAYOUT:
            _require_setting(self._context, name, value)
        else:
            setattr(self._args, name, value)


def parse_args(
    extra_args_provider: Callable[[ArgumentParser], ArgumentParser] | None = None,
    ignore_unknown_args: bool = False,
) -> Namespace:
    """Parse the command line, with the flags and the defaults of Megatron.

    The flags are those of `add_parallel_arguments`, the model's sizes, `--seed`, and those of
    recomputation. `params_dtype` follows `bf16` and `fp16` until you set it. A flag that would
    change the results, and that is not implemented, is refused even with `ignore_unknown_args`.

    Args:
        extra_args_provider: adds your own flags to the parser, and returns it.
        ignore_unknown_args: whether to pass over other flags, such as those of pytest.
    """
    parser = megatron_parser()
    if extra_args_provider is not None:
        parser = extra_args_provider(parser)
    args = _Arguments()
    if ignore_unknown_args:
        parser.parse_known_args(namespace=args)
    else:
        parser.parse_args(namespace=args)
    refuse_lacking(vars(args))
    return args


def set_args(args: Namespace) -> None:
    """Make `args` the global arguments. Call it before `initialize_model_parallel`.

    Args:
        args: from `parse_args`, or any namespace. It gets the defaults of the flags that it lacks.
    """
    for name, default in vars(megatron_parser().parse_args([])).items():
        vars(args).setdefault(name, default)
    if not isinstance(args, _Arguments) and not hasattr(args, "params_dtype"):
        args.params_dtype = _Arguments(**vars(args)).params_dtype
    _check(args)
    if _globals.args is None:
        open_contexts.at_end_of_program.callback(_globals.forget)
    _globals.args = args


def get_args() -> Any:
    """Return the global arguments, or the defaults if none were set.

    Their sizes, `sequence_parallel`, `params_dtype` and the like are those of the current context.
    """
    args, context = stored_arguments(), open_contexts.current()
    if context is not None and context is not _globals.context:
        return _InContext(args, context)
    if not isinstance(args, _Arguments):  # which has checked each change
        _check(args)
    return args


def stored_arguments() -> Namespace:
    if _globals.args is None:
        set_args(_Arguments())
    assert _globals.args is not None
    return _globals.args


def values_of(args: Any) -> dict[str, Any]:
    """Return all that `get_args()` or `parse_args()` has, by name."""
    names = vars(args._args if isinstance(args, _InContext) else args)
    return {name: getattr(args, name) for name in [*names, *LAYOUT]}


def bind_arguments(context: ParallelContext) -> None:
    """Note that `context` was made from the global arguments, whose layout is now fixed."""
    _globals.context = context


def _check(args: Namespace) -> None:
    refuse_lacking(vars(args))
    if (context := _globals.context) is not None and context is open_contexts.current():
        for name in LAYOUT:
            _require_setting(context, name, getattr(args, name))


def _require_setting(context: ParallelContext, name: str, value: Any) -> None:
    if value != (setting := getattr(context.settings, name)):
        raise ValueError(
            f"args.{name}={value!r} comes too late: the parallel context was made with "
            f"{setting!r}. Set it before initialize_model_parallel. To change it for one linear "
            "layer, set it on that layer's config."
        )
