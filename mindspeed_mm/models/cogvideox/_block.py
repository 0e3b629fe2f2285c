"""CogVideoX's block, whose two streams share all weights but their modulation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch import Tensor

from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.models.common.ffn import FeedForward
from mindspeed_mm.models.common.modulation import (
    AdaptiveLayerNorm,
    Modulation,
    gated_residual,
    spread,
)
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.common.streams import JoinedStreams
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer

from ._config import CogVideoXConfig


def adaptive_norm(config: CogVideoXConfig, parallel: ParallelContext) -> AdaptiveLayerNorm:
    affine = config.norm_elementwise_affine
    return AdaptiveLayerNorm(
        config.dim, config.norm_eps, elementwise_affine=affine, parallel=parallel
    )


class Block(ParallelLayer):
    """Attention, then a feed-forward layer, each over the joined text and video."""

    def __init__(
        self, config: CogVideoXConfig, rope: RotaryEmbedding, parallel: ParallelContext
    ) -> None:
        super().__init__(parallel)
        dim, bias = config.dim, config.attention_bias
        self.modulation1 = Modulation(config.time_embed_dim, dim, 6, parallel=parallel)
        self.norm1 = adaptive_norm(config, parallel)
        self.attn = ParallelAttention(
            dim,
            None,
            config.num_attention_heads,
            dim,
            proj_q_bias=bias,
            proj_k_bias=bias,
            proj_v_bias=bias,
            proj_out_bias=True,
            use_qk_norm=True,
            norm_type="layernorm",
            norm_eps=1e-6,
            rope=rope,
            parallel=parallel,
        )
        self.modulation2 = Modulation(config.time_embed_dim, dim, 6, parallel=parallel)
        self.norm2 = adaptive_norm(config, parallel)
        self.mlp = FeedForward(dim, activation_fn=config.activation_fn, parallel=parallel)

    def forward(
        self,
        video: Tensor,
        text: Tensor,
        condition: Tensor,
        table: Tensor | None,
        *,
        streams: JoinedStreams,
    ) -> tuple[Tensor, Tensor]:
        """Update this rank's [s/(cp tp), b, d] and [t/(cp tp), b, d]. `table` covers both."""
        attend = partial(self.attn, rotary_pos_emb=table)
        video, text = _step(video, text, self.modulation1(condition), self.norm1, attend, streams)
        return _step(video, text, self.modulation2(condition), self.norm2, self.mlp, streams)


def _step(
    video: Tensor,
    text: Tensor,
    modulation: Tensor,
    norm: AdaptiveLayerNorm,
    layer: Callable[..., Tensor],
    streams: JoinedStreams,
) -> tuple[Tensor, Tensor]:
    shift, scale, gate, text_shift, text_scale, text_gate = spread(modulation)
    x = streams.join(norm(text, text_shift, text_scale), norm(video, shift, scale))
    text_update, update = streams.split(layer(x, partition=streams.partition))
    return gated_residual(video, update, gate), gated_residual(text, text_update, text_gate)
