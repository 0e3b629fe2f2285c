"""Keep FSDP2's gathered copies from passing for the parameters after a forward pass.

FSDP leaves those of the root in the modules, to save an all-gather in backward. If no backward pass
comes, an optimizer or an EMA update takes them for the parameters, and the next pass reuses old
values. So the true parameters go back at once, while the copies stay in memory. FSDP has no public
way to do that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from mindspeed_mm.backends.torch_internals import find_tensors, in_backward

from .parameter_state import state_of
from .pieces import cut_like, local_piece


def wrap(group: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper` called in place of a method of one of FSDP's groups, and given that method."""
    setattr(group, name, partial(wrapper, getattr(group, name)))


class GatheredCopies:
    """Hides the copies of one of FSDP's groups of parameters between its passes."""

    def __init__(self, unit: nn.Module, group: Any) -> None:
        self._group = group
        self._hidden = self._awaits_backward = self._gathered_by_user = False
        self._lent: list[tuple[Any, int, bool]] = []  # with their version and `requires_grad`
        self._called_later: nn.Module | None = None
        wrap(group, "post_forward", self._post_forward)
        wrap(group, "unshard", self._unshard)
        wrap(group, "_to_sharded", self._to_sharded)
        # A head may be called on the model's output, as a chunked loss does.
        for module in {module for module, _, _ in self._places()} - {unit}:
            module.register_forward_pre_hook(self._before_later_call, prepend=True)
            module.register_forward_hook(self._after_later_call, always_call=True)

    def _post_forward(self, post_forward: Callable[..., Any], *args: Any) -> Any:
        output, group = post_forward(*args), self._group
        if in_backward():  # a recomputation, within backward
            return output
        self._awaits_backward = False
        self._note_output(output)
        if group.is_unsharded and not self._gathered_by_user:
            self._hide()
        elif not (group.is_unsharded or self._awaits_backward):
            group._to_sharded()  # it may be gathered within a node
        return output

    def _note_output(self, output: Any) -> None:
        if any(x.requires_grad for x in find_tensors(output)):
            self._awaits_backward = True
            for each in self._group.fsdp_params:
                state_of(each.sharded_param).watch(each._unsharded_param)
                state_of(each._unsharded_param).replaced_by = "fully_shard"

    def _unshard(self, unshard: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        phase = self._group._training_state.name
        if phase == "PRE_BACKWARD":
            self._show()
        elif self._hidden:
            self._group._to_sharded()  # the parameters may have changed, even without a trace
        self._gathered_by_user |= phase == "IDLE"
        unshard(*args, **kwargs)

    def _to_sharded(self, to_sharded: Callable[[], None]) -> None:
        self._show()
        self._gathered_by_user = False
        to_sharded()

    def _before_later_call(self, module: nn.Module, _: Any) -> None:
        if not self._hidden:
            return
        if not self._awaits_backward:
            self._group.unshard()
            self._group.wait_for_unshard()
        self._show()
        self._called_later, self._gathered_by_user = module, False

    def _after_later_call(self, module: nn.Module, _: Any, output: Any) -> None:
        if self._called_later is module:
            self._called_later = None
            self._note_output(output)
            self._hide()

    def _hide(self) -> None:
        self._hidden = True
        for module, name, each in self._places():
            module._parameters[name] = each.sharded_param
            if self._awaits_backward:  # a loss may still read the attribute, unlike `parameters()`
                vars(module)[name] = copy = each._unsharded_param
                self._lent.append((each, copy._version, copy.requires_grad))

    @torch.no_grad()
    def _show(self) -> None:
        if not self._hidden:
            return
        self._hidden = False
        for module, name, each in self._places():
            module._parameters[name] = each._unsharded_param
            vars(module).pop(name, None)
        while self._lent:  # what was done to an attribute was meant for the parameter
            each, version, requires_grad = self._lent.pop()
            copy, parameter = each._unsharded_param, each.sharded_param
            if copy.requires_grad != requires_grad:
                parameter.requires_grad_(copy.requires_grad)
            if copy._version != version:
                local_piece(parameter).copy_(cut_like(copy, parameter))

    def _places(self) -> Iterator[tuple[nn.Module, str, Any]]:
        for each in self._group.fsdp_params:
            info = each._module_info
            yield info.module, info.param_name, each
            for module, name in zip(info.shared_modules, info.shared_param_names, strict=True):
                yield module, name, each
