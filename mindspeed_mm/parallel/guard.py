"""Stop mistakes that would otherwise train on without a sign.

They are an optimizer step on gradients that nobody averaged, or on parameters that the model no
longer uses; and stock DDP around tensor-parallel shards, which overwrites one rank's with
another's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from . import marks
from .sharding import named_shards
from .topology import Groups


class Guard:
    """The hooks of one context. They concern its layers and the modules around those."""

    def __init__(self, groups: Groups, check_steps: bool) -> None:
        self._groups = groups
        self._modules: WeakSet[nn.Module] = WeakSet()
        self._hooks = [register_module_module_registration_hook(self._on_new_child)]
        if check_steps:
            self._hooks.append(register_optimizer_step_pre_hook(self._before_step))

    def watch(self, module: nn.Module) -> None:
        self._modules.add(module)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _on_new_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        # DDP adopts its module after it has chosen its group and before it broadcasts.
        if isinstance(parent, DistributedDataParallel) and name == "module" and child is not None:
            self._on_ddp(parent, child)
        if child is not None and child in self._modules:
            self.watch(parent)

    def _on_ddp(self, wrapper: DistributedDataParallel, model: nn.Module) -> None:
        ranks, groups = set(dist.get_process_group_ranks(wrapper.process_group)), self._groups
        for name, shard in named_shards(model).items():
            if len(ranks.intersection(shard.group.ranks)) > 1:
                raise ValueError(
                    f"DistributedDataParallel over the ranks {sorted(ranks)} would overwrite the "
                    f"shards of {name}, which differ between the tensor-parallel ranks "
                    f"{list(shard.group.ranks)}. Use parallel.ddp(model)."
                )
        if ranks in (set(groups.dp_cp.ranks), set(groups.stage.ranks)):
            marks.follow_ddp(wrapper, marks.TP_ONLY)

    def _before_step(
        self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[tuple, dict[str, Any]]:
        # With a closure, the gradients come into being inside the step.
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._checked(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._checked(args[1], optimizer), *args[2:]), kwargs
        self._check(optimizer)
        return args, kwargs

    def _checked(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        def run() -> Any:
            loss = closure()
            self._check(optimizer)
            return loss

        return run

    def _check(self, optimizer: Optimizer) -> None:
        allowed = marks.NOTHING if self._groups.tp.size > 1 else marks.TP_ONLY
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if call := next(filter(None, map(marks.replaced_by, parameters)), None):
            raise RuntimeError(
                f"{type(optimizer).__name__} holds parameters that parallel.{call} has replaced "
                f"since, so it would not train them. Build the optimizer after {call}."
            )
        raw = [
            p for p in parameters if p.grad is not None and marks.left_after_backward(p) > allowed
        ]
        if not raw:
            return
        names: dict[int, str] = {}
        for module in list(self._modules):
            for name, parameter in module.named_parameters():
                names[id(parameter)] = max(name, names.get(id(parameter), ""), key=len)
        if any(id(parameter) in names for parameter in parameters):
            example = names.get(id(raw[0]), f"one of shape {list(raw[0].shape)}")
            raise RuntimeError(
                f"{type(optimizer).__name__}.step() got {len(raw)} gradient(s) that were not "
                f"averaged over the ranks, such as {example}. Call "
                "parallel.reduce_gradients(model) after the last backward pass, also under DDP and "
                "FSDP. If you average them yourself, pass require_reduced_gradients=False to "
                "initialize_model_parallel."
            )
