"""Shard a parameter of the user's own module over the TP ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from mindspeed_mm.backends.torch_internals import has_forward_pre_hook

from .context import ParallelContext, get_parallel_context
from .parameters.shard import Part, Shard, shards_of
from .parameters.sharding import declare_shard, local_parameter
from .partition import Partition


def shard_parameter(
    module: nn.Module,
    name: str,
    dim: int = 0,
    parts: Partition | Sequence[Part] | None = None,
    *,
    parallel: ParallelContext | None = None,
) -> None:
    """Replace a full parameter of `module` by this tensor-parallel rank's shard of it.

    Call it on every rank, with the same values in the parameter. It needs no communication.
    Loading, saving, clipping and gradient reduction then treat the parameter like our own sharded
    weights.

    Inside `module.forward`, use it like any attribute. Elsewhere, use `local_parameter` to compute
    on this rank's heads or features, and `full_parameter` for a penalty.

    Args:
        module: The module that owns the parameter directly.
        name: The parameter's attribute in `module`.
        dim: The dim to shard.
        parts: Which rank holds which indices of `dim`, such as an attention layer's
            `head_partition`. For a fused weight, pass a list with one entry for each part. The
            default is a balanced partition.
        parallel: The context. The default is the current one.
    """
    parallel = get_parallel_context() if parallel is None else parallel
    group = parallel.groups.tp
    full = module._parameters.get(name)
    if full is None or name in shards_of(module):
        free = [key for key in module._parameters if key not in shards_of(module)]
        raise ValueError(
            f"{type(module).__name__} has no unsharded parameter {name!r} of its own, only {free}. "
            "Pass the module that owns it, once."
        )
    length = full.shape[dim]
    parts = Partition.balanced(length, group.size) if parts is None else parts
    shard = Shard.of(dim % full.dim(), [parts] if isinstance(parts, Partition) else parts, group)
    if shard.length != length:
        raise ValueError(
            f"{parts} covers {shard.length} indices, but dim {dim} of {name!r} has {length}. "
            "Pass the full parameter and a partition of that axis."
        )
    setattr(module, name, nn.Parameter(shard.cut(full.detach()), full.requires_grad))
    declare_shard(module, name, shard)
    parallel.watch(module)
    if group.size > 1 and not has_forward_pre_hook(module, _lend_shards):
        module.register_forward_pre_hook(_lend_shards)
        module.register_forward_hook(_take_back_shards, always_call=True)


def _lend_shards(module: nn.Module, _: Any) -> None:
    # An entry of __dict__ hides the parameter of the same name for the length of the call.
    for name in shards_of(module):
        module.__dict__[name] = local_parameter(module, name)


def _take_back_shards(module: nn.Module, *_: Any) -> None:
    for name in shards_of(module):
        module.__dict__.pop(name, None)
