"""ViT: a pre-norm encoder over patches, behind a class token."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm.models import Blocks, ModelConfig, PretrainedModel, entry_point, hidden_keys
from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.models.common.normalize import at_least_float32, normalize
from mindspeed_mm.models.common.patches import PatchEmbedding
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.models.labels import count_labels
from mindspeed_mm.models.outputs import Logits, LossAndLogits, PooledOutput
from mindspeed_mm.models.positions import LearnedGrid
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.gradients.label_counts import record_mean

Problem = Literal["regression", "single_label_classification", "multi_label_classification"]


@dataclass(frozen=True, kw_only=True)
class ViTConfig(ModelConfig):
    """The options of transformers' `ViTConfig`, with its defaults."""

    only: ClassVar = {"pooler_act": ("tanh",)}
    unused: ClassVar = ("encoder_stride",)  # belongs to the decoder of masked image modelling

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    layer_norm_eps: float = 1e-12
    image_size: int | tuple[int, int] = 224
    patch_size: int | tuple[int, int] = 16
    num_channels: int = 3
    qkv_bias: bool = True
    pooler_output_size: int | None = None
    id2label: dict[int, str] = field(default_factory=lambda: _numbered_labels(2), repr=False)
    problem_type: Problem | None = None

    @classmethod
    def upgrade(cls, values: dict[str, Any]) -> dict[str, Any]:
        named = values.pop("id2label", None) or {}
        if not isinstance(named, dict) or not all(str(i).isdecimal() for i in named):
            raise ValueError('id2label must map numbers to names, as in {"0": "cat", "1": "dog"}.')
        labels = {int(i): name for i, name in named.items()}
        count = values.pop("num_labels", len(labels) or 2)
        return values | {"id2label": labels if len(labels) == count else _numbered_labels(count)}

    @property
    def num_labels(self) -> int:
        return len(self.id2label)


def _numbered_labels(count: int) -> dict[int, str]:
    return {i: f"LABEL_{i}" for i in range(count)}


class ViTModel(PretrainedModel):
    """The encoder, and a pooler if the weights have one."""

    config: ViTConfig
    optional_modules: ClassVar = ("pooler",)
    ignored_keys: ClassVar = ("classifier.*",)
    file_names: ClassVar = {
        "": ("", "vit"),
        "cls_token": "embeddings.cls_token",
        "positions": "embeddings.position_embeddings",
        "patch_embedding": "embeddings.patch_embeddings.projection",
        "layers": ("encoder.layer", "layers"),
        "norm1": "layernorm_before",
        "attn.proj_q": ("attention.attention.query", "attention.q_proj"),
        "attn.proj_k": ("attention.attention.key", "attention.k_proj"),
        "attn.proj_v": ("attention.attention.value", "attention.v_proj"),
        "attn.proj_out": ("attention.output.dense", "attention.o_proj"),
        "norm2": "layernorm_after",
        "mlp.net.0.proj": ("intermediate.dense", "mlp.fc1"),
        "mlp.net.2": ("output.dense", "mlp.fc2"),
        "norm": "layernorm",
        "pooler": "pooler.dense",
    }

    def __init__(
        self,
        config: ViTConfig,
        add_pooling_layer: bool = True,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(config, parallel)
        dim, eps, dtype = config.hidden_size, config.layer_norm_eps, self.parallel.params_dtype
        self.patch_embedding = PatchEmbedding(
            config.num_channels, dim, config.patch_size, crop=True, parallel=self.parallel
        )
        self.positioning = LearnedGrid(config.image_size, self.patch_embedding.patch_size)
        self.cls_token = nn.Parameter(torch.empty(1, 1, dim, dtype=dtype))
        self.positions = nn.Parameter(torch.empty(1, 1 + self.positioning.count, dim, dtype=dtype))
        self.dropout = Dropout(config.hidden_dropout_prob, **self.layer_options)
        self.layers = Blocks(
            TransformerLayer(
                dim,
                config.num_attention_heads,
                config.intermediate_size,
                norm_eps=eps,
                activation_fn=config.hidden_act,
                attention_bias=config.qkv_bias,
                out_bias=True,
                dropout=config.hidden_dropout_prob,
                attention_dropout=config.attention_probs_dropout_prob,
                **self.layer_options,
            )
            for _ in range(config.num_hidden_layers)
        )
        self.norm = normalize(dim, eps=eps, norm_type="layernorm", parallel=self.parallel)
        pooled = config.pooler_output_size or dim
        self.pooler = nn.Linear(dim, pooled, dtype=dtype) if add_pooling_layer else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in (self.cls_token, self.positions):
            nn.init.normal_(parameter, std=self.parallel.settings.init_method_std)

    @entry_point
    def forward(
        self,
        pixel_values: Tensor,
        *,
        attention_mask: Tensor | None = None,
        interpolate_pos_encoding: bool = False,
    ) -> PooledOutput:
        """Encode [b, channels, height, width] as [b, 1 + patches, d], the class token first."""
        self.check_inputs(
            pixel_values=(pixel_values, f"b {self.config.num_channels} height width"),
            attention_mask=(attention_mask, "b s | batch heads queries s"),
        )
        table = self.positioning.fit(self.positions[0, 1:], pixel_values, interpolate_pos_encoding)
        patches = self.patch_embedding(pixel_values.to(self.dtype)) + table
        first = (self.cls_token + self.positions[:, :1]).expand(len(patches), -1, -1)
        x = torch.cat([first.transpose(0, 1), patches.transpose(0, 1)])  # [s, b, d]

        mask, partition = hidden_keys(attention_mask), self.parallel.partition(len(x))
        x = self.dropout(self.parallel.split_sequence(x, 0), partition=partition)
        for layer in self.layers.calls():
            x = layer(x, mask, partition=partition)
        x = self.parallel.gather_sequence(self.norm(x), 0, partition=partition)

        pooled = None if self.pooler is None else self.pooler(x[0]).tanh()
        return PooledOutput(x.transpose(0, 1).contiguous(), pooled)


class ViTForImageClassification(PretrainedModel):
    """ViT with a linear layer on its class token."""

    config: ViTConfig
    ignored_keys: ClassVar = ("pooler.*", "vit.pooler.*")
    file_names: ClassVar = {"vit": ("vit", "")}

    def __init__(self, config: ViTConfig, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(config, parallel)
        self.vit = ViTModel(config, add_pooling_layer=False, parallel=self.parallel)
        dtype = self.parallel.params_dtype
        self.classifier = nn.Linear(config.hidden_size, config.num_labels, dtype=dtype)

    def _describing_config(self) -> dict[str, Any]:
        values, count = self.config.to_dict(), getattr(self.classifier, "out_features", None)
        if count not in (None, self.config.num_labels):
            labels = _numbered_labels(count)
            values |= {"id2label": labels, "label2id": {name: i for i, name in labels.items()}}
            values.pop("num_labels", None)
        return values

    @entry_point
    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        interpolate_pos_encoding: bool = False,
        num_items_in_batch: float | Tensor | None = None,
    ) -> Logits | LossAndLogits:
        """Classify images. `labels` are class numbers, or floats with one column a label.

        Args:
            num_items_in_batch: what the summed loss is divided by, instead of the number of labels.
        """
        if labels is None and num_items_in_batch is not None:
            raise ValueError("num_items_in_batch divides the loss, so it needs labels.")
        encoded = self.vit(
            pixel_values,
            attention_mask=attention_mask,
            interpolate_pos_encoding=interpolate_pos_encoding,
        )
        logits = self.classifier(encoded.last_hidden_state[:, 0])
        if labels is None:
            return Logits(logits)
        if num_items_in_batch is not None:
            return LossAndLogits(self._loss(logits, labels, "sum") / num_items_in_batch, logits)
        loss = self._loss(logits, labels, "mean")
        record_mean(loss, lambda: count_labels(labels), self.parallel.groups)
        return LossAndLogits(loss, logits)

    def _loss(self, logits: Tensor, labels: Tensor, reduction: str) -> Tensor:
        logits, count = at_least_float32(logits), self.config.num_labels
        problem = self.config.problem_type or _likely_problem(count, labels)
        is_single = problem == "single_label_classification"
        shape = "b | b 1" if is_single or count == 1 else f"b {count}"
        self.check_inputs(logits=(logits, f"b {count}"), labels=(labels, shape))
        if is_single:
            return F.cross_entropy(logits, labels.flatten().long(), reduction=reduction)
        loss = F.mse_loss if problem == "regression" else F.binary_cross_entropy_with_logits
        return loss(logits, labels.to(logits.dtype).reshape(logits.shape), reduction=reduction)


def _likely_problem(count: int, labels: Tensor) -> Problem:
    if count == 1:
        return "regression"
    is_number = labels.dtype in (torch.int64, torch.int32)
    return "single_label_classification" if is_number else "multi_label_classification"
