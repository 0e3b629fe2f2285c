"""Keep FSDP2's gathered copies from passing for the parameters after a forward pass.

FSDP leaves those of the root in the modules, to save an all-gather in backward. If no backward pass
comes, an optimizer or an EMA update takes them for the parameters, and the next pass reuses old
values. So the true parameters go back at once, while the copies stay in memory. FSDP has no public
way to do that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from mindspeed_mm.backends.torch_internals import find_tensors, in_backward, version_of

from . import fsdp_internals as fsdp
from .fsdp_internals import ParamGroup, Record, Step
from .parameter_state import state_of
from .pieces import cut_like, local_piece


class GatheredCopies:
    """Hides the copies of one of FSDP's groups of parameters between its passes."""

    def __init__(self, unit: nn.Module, group: ParamGroup) -> None:
        self._group = group
        self._hidden = self._awaits_backward = self._gathered_by_user = False
        self._lent: list[tuple[Record, int, bool]] = []  # with their version and `requires_grad`
        self._called_later: nn.Module | None = None
        fsdp.intercept(group, Step.AFTER_FORWARD, self._post_forward)
        fsdp.intercept(group, Step.START_GATHER, self._unshard)
        fsdp.intercept(group, Step.FREE_COPIES, self._free_copies)
        # A head may be called on the model's output, as a chunked loss does.
        for module in {module for module, _, _ in self._owners()} - {unit}:
            module.register_forward_pre_hook(self._before_later_call, prepend=True)
            module.register_forward_hook(self._after_later_call, always_call=True)

    def _post_forward(self, post_forward: Callable[..., Any], *args: Any) -> Any:
        output, group = post_forward(*args), self._group
        if in_backward():  # a recomputation, within backward
            return output
        self._awaits_backward = False
        self._note_output(output)
        if fsdp.is_gathered(group) and not self._gathered_by_user:
            self._hide()
        elif not (fsdp.is_gathered(group) or self._awaits_backward):
            fsdp.free_copies(group)  # it may be gathered within a node
        return output

    def _note_output(self, output: Any) -> None:
        if any(x.requires_grad for x in find_tensors(output)):
            self._awaits_backward = True
            for record in fsdp.records_of(self._group):
                state_of(fsdp.piece_of(record)).watch(fsdp.copy_of(record))
                state_of(fsdp.copy_of(record)).replaced_by = "fully_shard"

    def _unshard(self, unshard: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if fsdp.is_starting_backward(self._group):
            self._show()
        elif self._hidden:
            fsdp.free_copies(self._group)  # the parameters may have changed, even without a trace
        self._gathered_by_user |= fsdp.is_idle(self._group)
        unshard(*args, **kwargs)

    def _free_copies(self, free_copies: Callable[[], None]) -> None:
        self._show()
        self._gathered_by_user = False
        free_copies()

    def _before_later_call(self, module: nn.Module, _: Any) -> None:
        if not self._hidden:
            return
        if not self._awaits_backward:
            fsdp.gather(self._group)
        self._show()
        self._called_later, self._gathered_by_user = module, False

    def _after_later_call(self, module: nn.Module, _: Any, output: Any) -> None:
        if self._called_later is module:
            self._called_later = None
            self._note_output(output)
            self._hide()

    def _hide(self) -> None:
        self._hidden = True
        for module, name, record in self._owners():
            module._parameters[name] = fsdp.piece_of(record)
            if self._awaits_backward:  # a loss may still read the attribute, unlike `parameters()`
                vars(module)[name] = copy = fsdp.copy_of(record)
                self._lent.append((record, version_of(copy), copy.requires_grad))

    @torch.no_grad()
    def _show(self) -> None:
        if not self._hidden:
            return
        self._hidden = False
        for module, name, record in self._owners():
            module._parameters[name] = fsdp.copy_of(record)
            vars(module).pop(name, None)
        while self._lent:  # what was done to an attribute was meant for the parameter
            record, version, requires_grad = self._lent.pop()
            copy, parameter = fsdp.copy_of(record), fsdp.piece_of(record)
            if copy.requires_grad != requires_grad:
                parameter.requires_grad_(copy.requires_grad)
            if version_of(copy) != version:
                local_piece(parameter).copy_(cut_like(copy, parameter))

    def _owners(self) -> Iterator[tuple[nn.Module, str, Record]]:
        for record in fsdp.records_of(self._group):
            for module, name in fsdp.owners_of(record):
                yield module, name, record
