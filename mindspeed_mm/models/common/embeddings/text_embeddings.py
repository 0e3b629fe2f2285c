"""Bring a text encoder's features to a diffusion model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.models.common.activations import get_activation_layer
from mindspeed_mm.models.common.normalize import at_least_float32, normalize
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer

from ._mlp import named_mlp
from .time_embeddings import TimeStepEmbedding

__all__ = ["SingleTokenRefiner", "TextProjection"]


class TextProjection(ParallelLayer):
    """Two linear layers, `linear_1` and `linear_2`, with any activation between them.

    Args:
        in_channels: the width of the input.
        hidden_size: the width of the output.
        act_layer: builds the activation, as the result of `get_activation_layer` does.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_size: int,
        act_layer: Callable[[], nn.Module],
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        linear = partial(nn.Linear, out_features=hidden_size, dtype=self.parallel.params_dtype)
        self.linear_1, self.act_1 = linear(in_channels), act_layer()
        self.linear_2 = linear(hidden_size)

    def forward(self, caption: Tensor) -> Tensor:
        """Map `[..., in_channels]` to `[..., hidden_size]`. The input may be sharded."""
        return self.linear_2(self.act_1(self.linear_1(caption)))


class _ZeroLinear(nn.Linear):
    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


class _RefinerBlock(nn.Module):
    """A transformer layer whose two branches are gated by the condition."""

    def __init__(
        self,
        dim: int,
        heads: int,
        mlp: nn.Module,
        activation: nn.Module,
        qk_norm: str | None,
        bias: bool,
        parallel: ParallelContext,
    ) -> None:
        super().__init__()
        self.heads_num, dtype = heads, parallel.params_dtype

        def norm(width: int, kind: str | None) -> nn.Module:
            return normalize(width, norm_type=kind, parallel=parallel) if kind else nn.Identity()

        self.adaLN_modulation = nn.Sequential(activation, _ZeroLinear(dim, 2 * dim, dtype=dtype))
        self.norm1 = norm(dim, "layernorm")
        self.self_attn_qkv = nn.Linear(dim, 3 * dim, bias, dtype=dtype)
        self.self_attn_q_norm = norm(dim // heads, qk_norm)
        self.self_attn_k_norm = norm(dim // heads, qk_norm)
        self.self_attn_proj = nn.Linear(dim, dim, bias, dtype=dtype)
        self.norm2 = norm(dim, "layernorm")
        self.mlp = mlp

    def forward(self, x: Tensor, condition: Tensor, hidden: Tensor | None) -> Tensor:
        attention_gate, mlp_gate = self.adaLN_modulation(condition)[:, None].chunk(2, -1)
        qkv = self.self_attn_qkv(self.norm1(x)).unflatten(2, (3, self.heads_num, -1))
        q, k, v = qkv.transpose(0, 1).unbind(2)  # [t, b, h, e]
        q, k = self.self_attn_q_norm(q).to(v.dtype), self.self_attn_k_norm(k).to(v.dtype)
        attended = backends.attention(q, k, v, backends.AttentionMask(hidden))
        x = x + attention_gate * self.self_attn_proj(attended.transpose(0, 1).flatten(2))
        return x + mlp_gate * self.mlp(self.norm2(x))


class _Refiner(nn.Module):
    def __init__(self, blocks: list[_RefinerBlock]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: Tensor, condition: Tensor, real: Tensor | None) -> Tensor:
        hidden = None
        if real is not None:
            # Every token sees the first one, which is all that a padding token sees.
            later = torch.arange(x.shape[1], device=x.device) > 0
            hidden = (later & ~(real[:, :, None] & real[:, None]))[:, None]
        for block in self.blocks:
            x = block(x, condition, hidden)
        return x


class SingleTokenRefiner(ParallelLayer):
    """HunyuanVideo's small transformer over the prompt, gated by the timestep and the mean token.

    The state dict has `input_embedder`, `t_embedder`, `c_embedder` and
    `individual_token_refiner.blocks`. A prompt is short, so every rank computes all of it.

    Args:
        in_channels: the width of the input.
        hidden_size: the width of the output.
        time_embed_dim: the number of sinusoidal features of the timestep.
        heads_num: the number of attention heads.
        depth: the number of blocks.
        mlp_width_ratio: the width of the feed-forward layers, over `hidden_size`.
        mlp_drop_rate: their dropout, which is the same in every layout.
        act_type: the activation, as `get_activation_layer` names it.
        qk_norm: whether each head's queries and keys are normalised.
        qk_norm_type: "layernorm", for which "layer" is short, or "rmsnorm".
        qkv_bias: whether attention's linear layers have biases.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_size: int,
        time_embed_dim: int,
        heads_num: int,
        depth: int,
        mlp_width_ratio: float = 4.0,
        mlp_drop_rate: float = 0.0,
        act_type: str = "silu",
        qk_norm: bool = False,
        qk_norm_type: str = "layer",
        qkv_bias: bool = True,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        if heads_num < 1 or hidden_size % heads_num:
            raise ValueError(f"hidden_size={hidden_size} must be a multiple of {heads_num=}.")
        if qk_norm and qk_norm_type not in ("layer", "layernorm", "rmsnorm"):
            raise ValueError(f"{qk_norm_type=} must be 'layer', 'layernorm' or 'rmsnorm'.")
        norm = ("rmsnorm" if qk_norm_type == "rmsnorm" else "layernorm") if qk_norm else None
        act, parallel = get_activation_layer(act_type), self.parallel
        self.input_embedder = nn.Linear(in_channels, hidden_size, dtype=parallel.params_dtype)
        self.t_embedder = TimeStepEmbedding(time_embed_dim, hidden_size, parallel=parallel)
        self.c_embedder = TextProjection(in_channels, hidden_size, act, parallel=parallel)
        widths = (hidden_size, int(hidden_size * mlp_width_ratio), hidden_size)
        mlps = (named_mlp(widths, act(), mlp_drop_rate, parallel) for _ in range(depth))
        self.individual_token_refiner = _Refiner(
            [
                _RefinerBlock(hidden_size, heads_num, m, act(), norm, qkv_bias, parallel)
                for m in mlps
            ]
        )

    def forward(self, x: Tensor, t: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return `[b, tokens, hidden_size]`, replicated.

        Args:
            x: `[b, tokens, in_channels]`, the whole prompt, the same on every rank of a replica.
            t: `[b]`, the timesteps.
            mask: `[b, tokens]`, 1 or True for a real token. Attention's masks mean the opposite.
        """
        if x.dim() != 3 or (mask is not None and mask.shape != x.shape[:2]):
            raise ValueError(
                f"The prompt is {list(x.shape)} and its mask {mask is not None and [*mask.shape]}. "
                "Pass [batch, tokens, channels], and [batch, tokens] or no mask."
            )
        real = None if mask is None else mask.to(x.device) != 0
        if real is None:
            mean = x.mean(1)
        else:
            total = (at_least_float32(x) * real[..., None]).sum(1)
            mean = (total / real.sum(1, keepdim=True).clamp(min=1)).to(x.dtype)
        condition = self.t_embedder(t) + self.c_embedder(mean)
        return self.individual_token_refiner(self.input_embedder(x), condition, real)
