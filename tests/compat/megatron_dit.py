"""A diffusion transformer in Megatron's style, with its formula in plain torch."""

import torch
import torch.nn.functional as F
from torch import nn

from mindspeed_mm.compat import core_transformer_config_from_args, get_args, mpu, tensor_parallel
from mindspeed_mm.models.common import MultiModalModule
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.models.common.communications import (
    all_to_all,
    gather_forward_split_backward,
    split_forward_gather_backward,
)

DIM, HEADS, HEAD_DIM, INNER, CHANNELS, TEXT = 24, 8, 3, 37, 5, 7


def column(config, *sizes, **options):
    return tensor_parallel.ColumnParallelLinear(
        *sizes, config=config, init_method=config.init_method, **options
    )


def row(config, *sizes, skip_bias_add):
    return tensor_parallel.RowParallelLinear(
        *sizes,
        config=config,
        init_method=nn.init.xavier_uniform_,
        bias=True,
        input_is_parallel=True,
        skip_bias_add=skip_bias_add,
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        config = core_transformer_config_from_args(get_args())
        self.qkv = column(config, DIM, 3 * DIM, stride=3)
        self.q_norm = nn.LayerNorm(HEAD_DIM)
        self.out = row(config, DIM, DIM, skip_bias_add=False)
        self.cross = ParallelAttention(DIM, TEXT, HEADS, DIM, whole_key=True)
        self.fc1 = column(config, DIM, INNER, skip_bias_add=True)
        self.fc2 = row(config, INNER, DIM, skip_bias_add=True)
        config.sequence_parallel = False  # the condition has no tokens
        self.modulation = column(config, DIM, 3 * DIM)

    def forward(self, x, text, condition, unused):
        mappings = tensor_parallel.mappings
        gather = mappings.gather_from_tensor_model_parallel_region
        if get_args().sequence_parallel:
            gather = mappings.all_gather_last_dim_from_tensor_parallel_region
        shift, scale, gate = gather(self.modulation(F.silu(condition))[0]).chunk(3, -1)

        x = x + gate * self.attend(F.layer_norm(x, [DIM]) * (1 + scale) + shift)
        x = x + self.cross(x, text)
        inner, bias = self.fc1(x)
        update, bias = self.fc2(F.gelu(inner + bias))
        return x + update + bias

    def attend(self, x):
        group = mpu.get_context_parallel_group()
        parts = tensor_parallel.split_tensor_along_last_dim(self.qkv(x)[0], 3)
        q, k, v = (part.unflatten(-1, (-1, HEAD_DIM)) for part in parts)
        q, k, v = (all_to_all(t, group, 2, 0).permute(1, 2, 0, 3) for t in (self.q_norm(q), k, v))
        out = F.scaled_dot_product_attention(q, k, v).permute(2, 0, 1, 3)
        return self.out(all_to_all(out, group, 0, 2).flatten(2))[0]


class DiT(MultiModalModule):
    def __init__(self):
        super().__init__(None)
        self.embed, self.head = nn.Linear(CHANNELS, DIM), nn.Linear(DIM, CHANNELS)
        self.time = nn.Linear(1, DIM)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, latents, text, time):
        args, group = get_args(), mpu.get_context_parallel_group()
        x = split_forward_gather_backward(self.embed(latents), group, dim=0, grad_scale="down")
        if args.sequence_parallel:
            x = tensor_parallel.scatter_to_sequence_parallel_region(x)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            for block in self.blocks:
                inputs = x, text, self.time(time), None
                if args.recompute_granularity == "full":
                    x = tensor_parallel.checkpoint(
                        block, args.distribute_saved_activations, *inputs
                    )
                else:
                    x = block(*inputs)
        if args.sequence_parallel:
            x = tensor_parallel.gather_from_sequence_parallel_region(
                x, tensor_parallel_output_grad=False
            )
        return self.head(gather_forward_split_backward(x, group, dim=0, grad_scale="up"))


def written_out(weights, latents, text, time):
    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def heads(x):
        return x.unflatten(-1, (HEADS, HEAD_DIM))

    def attention(q, k, v):
        scores = torch.einsum("ibhe,jbhe->bhij", q, k) / HEAD_DIM**0.5
        return torch.einsum("bhij,jbhe->ibhe", scores.softmax(-1), v).flatten(2)

    x, condition = linear("embed", latents), F.silu(linear("time", time))
    for block in ("blocks.0", "blocks.1"):
        shift, scale, gate = linear(f"{block}.modulation", condition).chunk(3, -1)
        normed = F.layer_norm(x, [DIM]) * (1 + scale) + shift
        q, k, v = map(heads, linear(f"{block}.qkv", normed).chunk(3, -1))
        q = F.layer_norm(
            q, [HEAD_DIM], *(weights[f"{block}.q_norm.{n}"] for n in ("weight", "bias"))
        )
        x = x + gate * linear(f"{block}.out", attention(q, k, v))
        sources = zip("qkv", (x, text, text), strict=True)
        qkv = (heads(linear(f"{block}.cross.proj_{name}", source)) for name, source in sources)
        x = x + linear(f"{block}.cross.proj_out", attention(*qkv))
        x = x + linear(f"{block}.fc2", F.gelu(linear(f"{block}.fc1", x)))
    return linear("head", x)
