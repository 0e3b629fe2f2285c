"""Apply torch's DDP over the ranks that hold the same shards. Internal."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mindspeed_mm.backends.torch_internals import hide_from_ddp
from mindspeed_mm.parallel.mesh.communicators import form_communicator
from mindspeed_mm.parallel.mesh.topology import Groups
from mindspeed_mm.parallel.parameters.pieces import is_fully_sharded
from mindspeed_mm.parallel.parameters.weights import weights_of

from ._arrivals import keep_in_step

ONE_WRAPPER = "DDP and FSDP would both average over the same ranks. Use ddp or fully_shard alone."


class SingleProcessDDP(nn.Module):
    """What a training script uses of DDP, where that would have nothing to average."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        return nullcontext()


def ddp(
    model: nn.Module, groups: Groups, device: torch.device, options: dict[str, Any]
) -> nn.Module:
    group = groups.dp_cp
    refuse_options(options, "process_group", "device_mesh")
    if any(map(is_fully_sharded, model.parameters())):
        raise ValueError(ONE_WRAPPER)
    weights = weights_of(model)
    trained = [weight for weight in weights if weight.parameter.requires_grad]
    if group.process_group is None or (trained and all(w.is_expert_shard for w in trained)):
        return SingleProcessDDP(model)
    if experts := [weight.name for weight in weights if weight.is_expert_shard]:
        hide_from_ddp(model, experts)  # their copies are on other ranks
    if not (options.get("broadcast_buffers") or options.get("forward_sync_buffers")):
        # A buffer may cover this rank's tokens only, so another rank's must not replace it.
        buffers = [name for name, _ in model.named_buffers(remove_duplicate=False)]
        hide_from_ddp(model, buffers)
    options = {"find_unused_parameters": not options.get("static_graph")} | options
    form_communicator(group, groups.stage_host, device)
    wrapper = DistributedDataParallel(model, process_group=group.process_group, **options)
    if group.size > 1 and groups.layers_host.size > 1:
        hook = partial(keep_in_step, groups.layers_host)
        wrapper.register_forward_hook(torch.compiler.disable(hook))
    return wrapper


def refuse_options(options: dict[str, Any], *names: str) -> None:
    for name in names:
        if name in options:
            raise ValueError(f"Leave out {name}=: the context chooses the ranks, DP x CP.")
