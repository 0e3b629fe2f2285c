"""Stop mistakes that would otherwise train on without a sign.

They are an optimizer step on gradients that nobody averaged, or on parameters that the model no
longer uses; an optimizer that takes a shard for a full matrix, or loads another rank's state; and
stock DDP around shards, which overwrites one rank's with another's.

torch offers only process-wide hooks for these. They read the parameters' records and decide nothing
about the reduction.

Internal.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from mindspeed_mm.backends.torch_internals import ddp_ignores, not_compiled
from mindspeed_mm.parallel.mesh.topology import Groups
from mindspeed_mm.parallel.parameters.parameter_state import Left, state_of
from mindspeed_mm.parallel.parameters.pieces import is_fully_sharded
from mindspeed_mm.parallel.parameters.shard import named_shards
from mindspeed_mm.parallel.parameters.weights import Weight, weights_of

from ._ddp_follower import follow_ddp
from ._optimizer_labels import label_state, require_own_state
from ._optimizer_probe import warn_of_full_matrices

_guards: list[Guard] = []  # those that see each `Optimizer.load_state_dict`


class Guard:
    """The hooks of one context. They concern its layers and the modules around those."""

    def __init__(self, groups: Groups, check_steps: bool) -> None:
        self._groups, self._checks_steps = groups, check_steps
        self._known: WeakSet[Optimizer] = WeakSet()
        self._modules: WeakSet[nn.Module] = WeakSet()
        self._hooks = [
            register_module_module_registration_hook(self._on_new_child),
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(_after_step),
        ]
        if groups.tp.size > 1 or groups.ep.size > 1:
            _guards.append(self)
            _watch_loading()

    def watch(self, module: nn.Module) -> None:
        self._modules.add(module)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self in _guards:
            _guards.remove(self)

    def before_loading(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        if any(weight.shard for weight in self._weights_in(optimizer).values()):
            require_own_state(optimizer, state, self._groups)
            optimizer.register_state_dict_post_hook(partial(label_state, self._groups))

    def _on_new_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        # DDP adopts its module after it has chosen its group and before it broadcasts.
        if isinstance(parent, DistributedDataParallel) and name == "module" and child is not None:
            self._on_ddp(parent, child)
        if child is not None and child in self._modules:
            self.watch(parent)

    def _on_ddp(self, wrapper: DistributedDataParallel, model: nn.Module) -> None:
        ranks, groups = set(dist.get_process_group_ranks(wrapper.process_group)), self._groups
        for name, shard in named_shards(model).items():
            if shard.of_experts and shard.group.size > 1:
                differ = not (ranks <= set(groups.expert_dp.ranks) or ddp_ignores(model, name))
            else:
                differ = len(ranks.intersection(shard.group.ranks)) > 1
            if differ:
                raise ValueError(
                    f"DistributedDataParallel over the ranks {sorted(ranks)} would overwrite the "
                    f"shards of {name}, which differ between the {shard.kind} ranks "
                    f"{list(shard.group.ranks)}. Use parallel.ddp(model)."
                )
        if ranks in (set(groups.dp_cp.ranks), set(groups.stage.ranks)):
            follow_ddp(wrapper)

    @not_compiled
    def _before_step(
        self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[tuple, dict[str, Any]]:
        if optimizer not in self._known:
            self._known.add(optimizer)
            self._before_first_step(optimizer)
        if not self._checks_steps:
            return args, kwargs
        # With a closure, the gradients come into being inside the step.
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._checked(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._checked(args[1], optimizer), *args[2:]), kwargs
        self._check(optimizer)
        return args, kwargs

    def _before_first_step(self, optimizer: Optimizer) -> None:
        weights = self._weights_in(optimizer).values()
        if any(weight.shard for weight in weights):
            optimizer.register_state_dict_post_hook(partial(label_state, self._groups))
        pieces = [w for w in weights if w.shard or self._is_sharded_by_fsdp(w.parameter)]
        warn_of_full_matrices(optimizer, pieces)

    def _checked(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        def run() -> Any:
            loss = closure()
            self._check(optimizer)
            return loss

        return run

    def _check(self, optimizer: Optimizer) -> None:
        kind, parameters = type(optimizer).__name__, _parameters(optimizer)
        states = [state_of(parameter) for parameter in parameters]
        if call := next(filter(None, (state.replaced_by for state in states)), None):
            raise RuntimeError(
                f"{kind} holds parameters that parallel.{call} has replaced since, so it would not "
                f"train them. Build the optimizer after {call}, from model.parameters()."
            )
        if any(state.is_held_back for state in states):
            raise RuntimeError(
                f"{kind}.step() would miss gradients that FSDP holds back, because "
                "set_requires_gradient_sync(False) was on in the last backward pass. Call "
                "parallel.reduce_gradients(model), which finishes them."
            )
        raw = [parameter for parameter in parameters if self._is_unreduced(parameter)]
        if raw and (weights := self._weights_in(optimizer)):
            known = weights.get(raw[0])
            example = known.name if known else f"one of shape {list(raw[0].shape)}"
            raise RuntimeError(
                f"{kind}.step() got {len(raw)} gradient(s) that were not averaged over the ranks, "
                f"such as {example}. Call parallel.reduce_gradients(model) after the last backward "
                "pass, also under DDP and FSDP. If you average them yourself, pass "
                "require_reduced_gradients=False to initialize_model_parallel."
            )

    def _is_unreduced(self, parameter: Tensor) -> bool:
        if parameter.grad is None:
            return False
        left = state_of(parameter).surely_left(parameter.grad)
        if left == Left.EVERYTHING and not is_fully_sharded(parameter):
            return True
        return left != Left.NOTHING and self._groups.tp.size > 1

    def _is_sharded_by_fsdp(self, parameter: Tensor) -> bool:
        return is_fully_sharded(parameter) and self._groups.dp_cp.size > 1

    def _weights_in(self, optimizer: Optimizer) -> dict[Tensor, Weight]:
        """Return the records of the optimizer's parameters, named within the outermost module."""
        modules, parameters = set(self._modules), _parameters(optimizer)
        inner = {child for module in modules for child in module.children()}
        held = set(parameters)
        mine = [module for module in modules - inner if not held.isdisjoint(module.parameters())]
        weights = [weight for module in mine for weight in weights_of(module)]
        found = {w.parameter: w for w in sorted(weights, key=lambda w: (len(w.name), w.name))}
        return {parameter: found[parameter] for parameter in parameters if parameter in found}


@not_compiled
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for parameter in _parameters(optimizer):
        state_of(parameter).is_spent = True


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@cache
def _watch_loading() -> None:
    """An optimizer loads before its first step, and torch has no hook for all optimizers' loads."""
    load = Optimizer.load_state_dict

    @wraps(load)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        for guard in _guards:
            guard.before_loading(self, state_dict)
        load(self, state_dict)

    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]
