"""One self-attention layer as each peer's users would write it, on tensors of [s, b, d].

Each takes the whole weights of our layer, and tokens that TP x CP divides.
"""

from collections.abc import Callable
from importlib.util import find_spec
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from mindspeed_mm.parallel import ParallelContext

Core = Callable[[Tensor, Tensor, Tensor], Tensor]
Weights = dict[str, Tensor]


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    heads_first = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first).permute(2, 0, 1, 3)


def linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.clone(memory_format=torch.contiguous_format))
    return layer


class Attention(nn.Module):
    def __init__(self, weights: Weights, head_dim: int, core: Core) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (
            linear(weights[f"proj_{name}.weight"]) for name in ("q", "k", "v", "out")
        )
        self.head_dim, self.core = head_dim, core

    def forward(self, x: Tensor) -> Tensor:
        qkv = (proj(x).unflatten(2, (-1, self.head_dim)) for proj in (self.q, self.k, self.v))
        return self.out(self.core(*qkv).flatten(2))


def local_weights(parallel: ParallelContext, weights: Weights) -> Weights:
    return {
        name: weight.chunk(parallel.tp_size, 1 if "out" in name else 0)[parallel.tp_rank]
        for name, weight in weights.items()
    }


def floor(parallel: ParallelContext, weights: Weights, head_dim: int) -> nn.Module:
    """One rank's products and attention on its CP chunk, with nothing sent. Its output is void."""

    def core(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        shape = len(q) * parallel.cp_size, q.shape[1], -1, head_dim
        return sdpa(q.view(shape), k.view(shape), v.view(shape)).reshape(q.shape)

    return Attention(local_weights(parallel, weights), head_dim, core)


def stock(parallel: ParallelContext, weights: Weights, head_dim: int) -> nn.Module:
    """DTensor tensor and sequence parallelism around four all-to-alls."""
    cp = parallel.cp_size

    def all_to_all(x: Tensor) -> Tensor:
        return all_to_all_single_autograd(x.contiguous(), None, None, parallel.cp_pg)

    def ulysses(*qkv: Tensor) -> Tensor:
        long = (all_to_all(x.unflatten(2, (cp, -1)).movedim(2, 0)).flatten(0, 1) for x in qkv)
        return all_to_all(sdpa(*long).unflatten(0, (cp, -1))).movedim(0, 2).flatten(2, 3)

    layer = Attention(weights, head_dim, ulysses if cp > 1 else sdpa)
    if parallel.tp_size > 1:
        plan = {name: ColwiseParallel() for name in "qkv"}
        parallelize_module(
            layer, parallel.mesh["tp"], plan | {"out": RowwiseParallel(output_layouts=Shard(0))}
        )
        gather = PrepareModuleInput(input_layouts=Shard(0), desired_input_layouts=Replicate())
        parallelize_module(layer, parallel.mesh["tp"], gather)
    return layer


def deepspeed_core(parallel: ParallelContext) -> Core:
    import deepspeed
    from deepspeed.sequence.layer import DistributedAttention

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would bypass the link
    deepspeed.init_distributed(parallel.groups.cp.backend)
    ulysses = DistributedAttention(sdpa, parallel.cp_pg, 2, 0)
    return lambda q, k, v: ulysses(q, k, v, 1)


class MegatronAttention(nn.Module):
    """Megatron Core's linears with sequence parallelism, and one fused QKV weight as it has."""

    def __init__(
        self, parallel: ParallelContext, weights: Weights, head_dim: int, core: Core
    ) -> None:
        from megatron.core import ModelParallelConfig, parallel_state
        from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

        super().__init__()
        if parallel.device.type == "cpu":
            mock.patch("torch.cuda.current_device", lambda: "cpu").start()
        parallel_state.initialize_model_parallel(parallel.tp_size)
        local = local_weights(parallel, weights)
        width, dtype = len(local["proj_out.weight"]), local["proj_out.weight"].dtype
        config = ModelParallelConfig(
            tensor_model_parallel_size=parallel.tp_size,
            sequence_parallel=True,
            use_cpu_initialization=True,
            params_dtype=dtype,
        )
        options = {"config": config, "init_method": nn.init.zeros_, "bias": False}
        self.qkv = ColumnParallelLinear(width, 3 * width, **options)
        self.out = RowParallelLinear(
            width, width, input_is_parallel=True, skip_bias_add=False, **options
        )
        self.qkv.weight.data = torch.cat([local[f"proj_{name}.weight"] for name in "qkv"])
        self.out.weight.data = local["proj_out.weight"].contiguous()
        self.head_dim, self.core = head_dim, core

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x)[0].unflatten(2, (3, -1, self.head_dim)).unbind(2)
        return self.out(self.core(*qkv).flatten(2))[0]


def peers(parallel: ParallelContext, weights: Weights, head_dim: int) -> dict[str, nn.Module]:
    """Return stock PyTorch, and whichever other peer has this layout and is installed."""
    layers = {"stock PyTorch": stock(parallel, weights, head_dim)}
    sizes = {"megatron": parallel.tp_size, "deepspeed": parallel.cp_size}
    needed = [package for package, size in sizes.items() if size > 1]
    if missing := [package for package in needed if find_spec(package) is None]:
        if parallel.groups.stage.rank == 0:
            print(f"Not installed here: {', '.join(missing)}. `make benchmark` sets them up.")
    elif needed == ["deepspeed"]:
        layers["DeepSpeed-Ulysses"] = Attention(weights, head_dim, deepspeed_core(parallel))
    elif needed == ["megatron"]:
        layers["Megatron Core"] = MegatronAttention(parallel, weights, head_dim, sdpa)
    elif needed:
        core = deepspeed_core(parallel)
        layers["Megatron x DeepSpeed"] = MegatronAttention(parallel, weights, head_dim, core)
    return layers
