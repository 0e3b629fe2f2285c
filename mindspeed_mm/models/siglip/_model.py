"""SigLIP: two towers of one kind of encoder, under a sigmoid loss."""

from __future__ import annotations

import math
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.models import Blocks, PretrainedModel, entry_point, hidden_keys
from mindspeed_mm.models.common.activations import get_activation_layer
from mindspeed_mm.models.common.normalize import at_least_float32, normalize
from mindspeed_mm.models.common.patches import PatchEmbedding
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.models.common.vocabulary import VocabParallelEmbedding
from mindspeed_mm.models.outputs import PooledOutput
from mindspeed_mm.models.positions import LearnedGrid
from mindspeed_mm.parallel import ParallelContext

from ._config import EncoderConfig, SiglipConfig, SiglipTextConfig, SiglipVisionConfig

_TOWER_NAMES = {
    "position_embedding": "embeddings.position_embedding",
    "layers": "encoder.layers",
    "norm1": "layer_norm1",
    "attn.proj_q": "self_attn.q_proj",
    "attn.proj_k": "self_attn.k_proj",
    "attn.proj_v": "self_attn.v_proj",
    "attn.proj_out": "self_attn.out_proj",
    "norm2": "layer_norm2",
    "mlp.net.0.proj": "mlp.fc1",
    "mlp.net.2": "mlp.fc2",
}


class Similarities(NamedTuple):
    logits_per_image: Tensor
    logits_per_text: Tensor
    text_embeds: Tensor
    image_embeds: Tensor


class LossAndSimilarities(NamedTuple):
    loss: Tensor
    logits_per_image: Tensor
    logits_per_text: Tensor
    text_embeds: Tensor
    image_embeds: Tensor


class _Tower(PretrainedModel):
    def __init__(self, config: EncoderConfig, parallel: ParallelContext | None) -> None:
        super().__init__(config, parallel)
        dim, eps = config.hidden_size, config.layer_norm_eps
        self.layers = Blocks(
            TransformerLayer(
                dim,
                config.num_attention_heads,
                config.intermediate_size,
                norm_eps=eps,
                activation_fn=config.hidden_act,
                attention_dropout=config.attention_dropout,
                **self.layer_options,
            )
            for _ in range(config.num_hidden_layers)
        )
        self.norm = normalize(dim, eps=eps, norm_type="layernorm", parallel=self.parallel)

    def _encode(self, embeddings: Tensor, mask: Tensor | None) -> Tensor:
        """Run the layers on [b, s, d], replicated before and after. `mask` is True on padding."""
        partition = self.parallel.partition(embeddings.shape[1])
        x = self.parallel.split_sequence(embeddings.transpose(0, 1), 0).contiguous()
        for layer in self.layers.calls():
            x = layer(x, mask, partition=partition)
        x = self.parallel.gather_sequence(self.norm(x), 0, partition=partition)
        return x.transpose(0, 1).contiguous()


class _AttentionPool(nn.Module):
    """One learned query reads all patches. It is too little work to shard."""

    file_names: ClassVar = {
        "in_proj.weight": "attention.in_proj_weight",
        "in_proj.bias": "attention.in_proj_bias",
        "out_proj": "attention.out_proj",
        "fc1": "mlp.fc1",
        "fc2": "mlp.fc2",
    }

    def __init__(self, config: SiglipVisionConfig, parallel: ParallelContext) -> None:
        super().__init__()
        eps, dtype = config.layer_norm_eps, parallel.params_dtype
        dim, inner = config.hidden_size, config.intermediate_size
        self.num_heads = config.num_attention_heads
        self.probe = nn.Parameter(torch.empty(1, 1, dim, dtype=dtype))
        self.in_proj = nn.Linear(dim, 3 * dim, dtype=dtype)
        self.out_proj = nn.Linear(dim, dim, dtype=dtype)
        self.layernorm = normalize(dim, eps=eps, norm_type="layernorm", parallel=parallel)
        self.fc1 = nn.Linear(dim, inner, dtype=dtype)
        self.activation = get_activation_layer(config.hidden_act)()
        self.fc2 = nn.Linear(inner, dim, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.probe)

    def forward(self, patches: Tensor) -> Tensor:
        probe = self.probe.expand(len(patches), -1, -1)
        parts = self.in_proj.weight.chunk(3), self.in_proj.bias.chunk(3)
        q, k, v = (
            rearrange(F.linear(x, weight, bias), "b s (h e) -> s b h e", h=self.num_heads)
            for x, weight, bias in zip((probe, patches, patches), *parts, strict=True)
        )
        x = self.out_proj(backends.attention(q, k, v)[0].flatten(1))
        return x + self.fc2(self.activation(self.fc1(self.layernorm(x))))


class SiglipVisionModel(_Tower):
    """The vision tower. It also loads from the weights of a whole `SiglipModel`."""

    config: SiglipVisionConfig
    config_section: ClassVar = "vision_config"
    ignored_keys: ClassVar = ("text_model.*", "logit_*", "*.position_ids")
    file_names: ClassVar = _TOWER_NAMES | {
        "": ("", "vision_model"),
        "patch_embedding": "embeddings.patch_embedding",
        "norm": "post_layernorm",
    }

    def __init__(
        self, config: SiglipVisionConfig, *, parallel: ParallelContext | None = None
    ) -> None:
        super().__init__(config, parallel)
        dim, dtype = config.hidden_size, self.parallel.params_dtype
        self.patch_embedding = PatchEmbedding(
            config.num_channels, dim, config.patch_size, crop=True, parallel=self.parallel
        )
        self.positioning = LearnedGrid(config.image_size, self.patch_embedding.patch_size)
        self.position_embedding = _Positions(self.positioning.count, dim, dtype=dtype)
        self.head = _AttentionPool(config, self.parallel) if config.vision_use_head else None

    @entry_point
    def forward(self, pixel_values: Tensor, interpolate_pos_encoding: bool = False) -> PooledOutput:
        """Encode [b, channels, height, width] as [b, patches, d], and pool that to [b, d]."""
        self.check_inputs(pixel_values=(pixel_values, f"b {self.config.num_channels} height width"))
        learned = self.position_embedding.weight
        table = self.positioning.fit(learned, pixel_values, interpolate_pos_encoding)
        x = self._encode(self.patch_embedding(pixel_values.to(self.dtype)) + table, None)
        return PooledOutput(x, None if self.head is None else self.head(x))


class SiglipTextModel(_Tower):
    """The text tower. It also loads from the weights of a whole `SiglipModel`."""

    config: SiglipTextConfig
    config_section: ClassVar = "text_config"
    ignored_keys: ClassVar = ("vision_model.*", "logit_*", "*.position_ids")
    file_names: ClassVar = _TOWER_NAMES | {
        "": ("", "text_model"),
        "token_embedding": "embeddings.token_embedding",
        "norm": "final_layer_norm",
    }

    def __init__(
        self, config: SiglipTextConfig, *, parallel: ParallelContext | None = None
    ) -> None:
        super().__init__(config, parallel)
        dim, dtype = config.hidden_size, self.parallel.params_dtype
        self.token_embedding = VocabParallelEmbedding(config.vocab_size, dim, **self.layer_options)
        self.position_embedding = _Positions(config.max_position_embeddings, dim, dtype=dtype)
        self.head = nn.Linear(dim, config.projection_size or dim, dtype=dtype)

    @entry_point
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> PooledOutput:
        """Encode [b, s] as [b, s, d]. The last token is pooled, even if it is padding."""
        length = self.check_inputs(
            input_ids=(input_ids, "b s"),
            attention_mask=(attention_mask, "b s | batch heads queries s"),
            position_ids=(position_ids, "b s | 1 s"),
        )["s"]
        if not 0 < length <= (limit := self.config.max_position_embeddings):
            raise ValueError(
                f"The texts have {length} tokens, but max_position_embeddings={limit}. Tokenise "
                f"them with padding='max_length', truncation=True and max_length={limit}."
            )
        if position_ids is None:
            position_ids = torch.arange(length, device=input_ids.device)
        x = self.token_embedding(input_ids) + self.position_embedding(position_ids)
        x = self._encode(x, hidden_keys(attention_mask))
        return PooledOutput(x, self.head(x[:, -1]))


class _Positions(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.embedding_dim**-0.5)


class SiglipModel(PretrainedModel):
    """Both towers. The sigmoid of a logit is the probability that a text describes an image."""

    config: SiglipConfig
    ignored_keys: ClassVar = ("*.position_ids",)

    def __init__(self, config: SiglipConfig, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(config, parallel)
        self.text_model = SiglipTextModel(config.text_config, parallel=self.parallel)
        self.vision_model = SiglipVisionModel(config.vision_config, parallel=self.parallel)
        self.logit_scale = nn.Parameter(torch.empty(1, dtype=self.parallel.params_dtype))
        self.logit_bias = nn.Parameter(torch.empty(1, dtype=self.parallel.params_dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # As in the paper: nearly all pairs of a batch do not match, so start by saying so.
        nn.init.constant_(self.logit_scale, math.log(10))
        nn.init.constant_(self.logit_bias, -10)

    @entry_point
    def forward(
        self,
        input_ids: Tensor,
        pixel_values: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        return_loss: bool = False,
        interpolate_pos_encoding: bool = False,
    ) -> Similarities | LossAndSimilarities:
        """Score each text against each image. For the loss, text i belongs to image i."""
        images = self.vision_model(pixel_values, interpolate_pos_encoding).pooler_output
        texts = self.text_model(input_ids, attention_mask, position_ids).pooler_output
        images, texts = F.normalize(images, dim=-1), F.normalize(texts, dim=-1)
        logits = texts @ images.T * self.logit_scale.exp() + self.logit_bias
        scores = Similarities(logits.T, logits, texts, images)
        return LossAndSimilarities(_sigmoid_loss(logits), *scores) if return_loss else scores


def _sigmoid_loss(logits: Tensor) -> Tensor:
    texts, images = logits.shape
    if texts != images:
        raise ValueError(f"The loss needs a text for each image, got {texts} for {images}.")
    logits = at_least_float32(logits)
    is_pair = torch.eye(texts, dtype=logits.dtype, device=logits.device)
    return F.binary_cross_entropy_with_logits(logits, is_pair, reduction="sum") / texts
