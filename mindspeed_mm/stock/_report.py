"""Say what a parallelized model runs sharded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from mindspeed_mm.parallel.parameters.shard import require_module

from ._parallelize import passes_of
from .tensors.ledger import Entry
from .tensors.tracked import Sharded, tracked_in

_MOST_NAMES = 6


@dataclass(frozen=True)
class OperatorCalls:
    """The calls of one operator on sharded tensors, from one line of the model.

    Attributes:
        operator: Its name. "replicate" is the gather of the model's result.
        line: The file and the line number that called it.
        in_block: Whether the calls were inside a block.
        gathers: Whether it all-gathered an input, for want of a rule.
        calls: How often it was called.
        sent_bytes: What this rank sent to the others, in all calls together.
    """

    operator: str
    line: str
    in_block: bool
    gathers: bool
    calls: int
    sent_bytes: int


@dataclass(frozen=True)
class Report:
    """What one forward pass did on this rank. Print it for a summary.

    Attributes:
        operators: Every operator that was given a sharded tensor, in the order of the first calls.
        sharded_modules: The names of the layers with parameters that got a sharded input.
        replicated_modules: The names of those that only got replicated ones.
    """

    operators: tuple[OperatorCalls, ...]
    sharded_modules: tuple[str, ...]
    replicated_modules: tuple[str, ...]

    @property
    def sent_bytes(self) -> int:
        """All that this rank sent. Backward sends about as much again."""
        return sum(each.sent_bytes for each in self.operators)

    @property
    def gathers_in_blocks(self) -> tuple[OperatorCalls, ...]:
        """The operators that all-gathered an input inside a block. These cost the most time."""
        return tuple(each for each in self.operators if each.gathers and each.in_block)

    def __str__(self) -> str:
        sharded, replicated = len(self.sharded_modules), self.replicated_modules
        names = ", ".join(replicated[:_MOST_NAMES]) + ", ..." * (len(replicated) > _MOST_NAMES)
        lines = [
            f"{sharded} layers ran sharded, and {len(replicated)} replicated"
            + (f": {names}" if names else "."),
            f"This rank sent {self.sent_bytes:,} bytes.",
        ]
        for each in self.operators:
            if each.gathers or each.sent_bytes:
                how = f"gathers {'inside' if each.in_block else 'outside'} a block"
                lines.append(
                    f"{each.sent_bytes:>14,}  {each.calls} x {each.operator} at {each.line}"
                    + f" ({how})" * each.gathers
                )
        return "\n".join(lines)


def report(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Call a parallelized model without gradients, and report what ran sharded and what was sent.

    All ranks of the replica must call it. It gives no `ReplicationWarning` for a gather.

    Args:
        model: A model that `parallelize` has returned, or a wrapper around one.
        *args: The model's inputs.
        **kwargs: Its inputs by keyword.
    """
    require_module(model)
    ledgers = [passes.dispatcher.ledger for passes in passes_of(model)]
    if not ledgers:
        raise ValueError(
            f"{type(model).__name__} is not parallelized. Call parallelize on it first."
        )
    entries: list[Entry] = []
    ran_sharded: dict[str, bool] = defaultdict(bool)

    def note(name: str, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        ran_sharded[name] |= any(isinstance(x, Sharded) for x in tracked_in(args, kwargs))

    with ExitStack() as undo, torch.no_grad():
        for ledger in ledgers:
            ledger.entries = entries
            undo.callback(setattr, ledger, "entries", None)
        for name, module in model.named_modules():
            if not list(module.children()) and list(module.parameters()):
                undo.enter_context(
                    module.register_forward_pre_hook(partial(note, name), with_kwargs=True)
                )
        model(*args, **kwargs)
    return Report(
        _summed(entries),
        tuple(name for name, sharded in ran_sharded.items() if sharded),
        tuple(name for name, sharded in ran_sharded.items() if not sharded),
    )


def _summed(entries: Iterable[Entry]) -> tuple[OperatorCalls, ...]:
    sent: dict[tuple[str, str, bool, bool], list[int]] = defaultdict(list)
    for entry in entries:
        sent[entry.operator, entry.line, entry.in_block, entry.gathers].append(entry.sent_bytes)
    return tuple(OperatorCalls(*key, len(each), sum(each)) for key, each in sent.items())
