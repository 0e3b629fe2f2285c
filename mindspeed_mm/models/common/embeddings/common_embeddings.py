"""The embedders of conditions in Open-Sora's models."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mindspeed_mm.models.common.activations import get_activation_layer
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.random import rand_per_sample

from ._mlp import named_mlp, silu_mlp
from .time_embeddings import timestep_embedding

__all__ = ["CaptionEmbedder", "LabelEmbedder", "SizeEmbedder", "TimestepEmbedder"]


class _ScalarEmbedder(ParallelLayer):
    def __init__(
        self,
        hidden_size: int,
        frequency_embedding_size: int = 256,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        self.frequency_embedding_size, self.outdim = frequency_embedding_size, hidden_size
        self.mlp = silu_mlp(frequency_embedding_size, hidden_size, self.parallel)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the parameters."""
        return next(self.parameters()).dtype

    @staticmethod
    def timestep_embedding(
        t: Tensor, dim: int, max_period: float = 10000, time_factor: float | None = None
    ) -> Tensor:
        """Return the features of `t * time_factor`, as the function `timestep_embedding` does.

        They have at least float32, or with a `time_factor` the dtype of a floating-point `t`.
        """
        wide = torch.promote_types(t.dtype, torch.float32)
        dtype = t.dtype if time_factor and t.is_floating_point() else wide
        return timestep_embedding(t.to(wide) * (time_factor or 1), dim, max_period, dtype=dtype)

    def _embed(self, values: Tensor, dtype: torch.dtype, factor: float | None = None) -> Tensor:
        wide = values.to(torch.promote_types(dtype, torch.float32))
        features = self.timestep_embedding(wide, self.frequency_embedding_size, time_factor=factor)
        return self.mlp(features.to(dtype))


class TimestepEmbedder(_ScalarEmbedder):
    """Two linear layers, `mlp.0` and `mlp.2`, with SiLU between them, on sinusoidal features.

    Args:
        hidden_size: the width of the output.
        frequency_embedding_size: the number of sinusoidal features.
        parallel: the parallel context to bind. None takes the current one.
    """

    def forward(
        self, t: Tensor, dtype: torch.dtype | None = None, time_factor: float | None = None
    ) -> Tensor:
        """Return `[b, hidden_size]`.

        Args:
            t: `[b]`, integers or floats.
            dtype: the dtype of the features. None means that of the parameters.
            time_factor: multiplies the timesteps.
        """
        return self._embed(t, dtype or self.dtype, time_factor)


class SizeEmbedder(_ScalarEmbedder):
    """A `TimestepEmbedder` for several numbers a sample, such as a height and a width.

    Args:
        hidden_size: the width of each number's embedding.
        frequency_embedding_size: the number of sinusoidal features.
        parallel: the parallel context to bind. None takes the current one.
    """

    def forward(self, s: Tensor, bs: int) -> Tensor:
        """Return `[bs, numbers * hidden_size]`.

        Args:
            s: `[rows]` or `[rows, numbers]`.
            bs: the batch size. The rows are repeated to fill it.
        """
        if s.dim() not in (1, 2) or not len(s) or bs % len(s):
            raise ValueError(
                f"Sizes of {list(s.shape)} cannot fill a batch of {bs}. Pass [rows] or "
                "[rows, numbers], where the rows divide the batch size."
            )
        return self._embed(s, self.dtype).flatten(1).repeat(bs // len(s), 1)


def _dropped(x: Tensor, p: float, forced: Tensor | None, parallel: ParallelContext) -> Tensor:
    """Return `[b]`, True for the samples that lose their condition."""
    if forced is None:
        return (rand_per_sample(len(x), parallel=parallel) < p).to(x.device)
    return forced == 1


class LabelEmbedder(ParallelLayer):
    """Embeds class labels in `embedding_table`, dropping some for classifier-free guidance.

    Args:
        num_classes: the number of classes.
        hidden_size: the width of the output.
        dropout_prob: the probability of dropping a label. Above 0, the table has one more row.
        parallel: the parallel context to bind. None takes the current one.
    """

    def __init__(
        self,
        num_classes: int,
        hidden_size: int,
        dropout_prob: float,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        self.num_classes, self.dropout_prob = num_classes, dropout_prob
        rows = num_classes + (dropout_prob > 0)
        self.embedding_table = nn.Embedding(rows, hidden_size, dtype=self.parallel.params_dtype)

    def token_drop(self, labels: Tensor, force_drop_ids: Tensor | None = None) -> Tensor:
        """Return the labels, with `num_classes` for those that are dropped."""
        if self.embedding_table.num_embeddings == self.num_classes:
            raise ValueError("With dropout_prob=0 there is no row for a dropped label. Raise it.")
        dropped = _dropped(labels, self.dropout_prob, force_drop_ids, self.parallel)
        return labels.masked_fill(dropped, self.num_classes)

    def forward(self, labels: Tensor, train: bool, force_drop_ids: Tensor | None = None) -> Tensor:
        """Return `[b, hidden_size]`.

        Args:
            labels: `[b]`.
            train: whether to drop at random. All ranks must then call it, and every layout drops
                the same samples.
            force_drop_ids: `[b]`, 1 for the samples to drop instead.
        """
        if force_drop_ids is not None or (train and self.dropout_prob > 0):
            labels = self.token_drop(labels, force_drop_ids)
        return self.embedding_table(labels)


class CaptionEmbedder(ParallelLayer):
    """Projects a prompt, replacing some samples' for classifier-free guidance.

    The state dict has the linear layers `y_proj.fc1` and `y_proj.fc2`, and the replacement, a
    buffer `y_embedding` of `[token_num, in_channels]`.

    Args:
        in_channels: the width of the input.
        hidden_size: the width of the output.
        uncond_prob: the probability of replacing a prompt.
        act_layer: the activation, or what builds it. None means GELU approximated by tanh.
        token_num: the length of a prompt.
        parallel: the parallel context to bind. None takes the current one.
    """

    y_embedding: Tensor

    def __init__(
        self,
        in_channels: int,
        hidden_size: int,
        uncond_prob: float,
        act_layer: Callable[[], nn.Module] | nn.Module | None = None,
        token_num: int = 120,
        *,
        parallel: ParallelContext | None = None,
    ) -> None:
        super().__init__(parallel)
        act_layer = act_layer or get_activation_layer("gelu_tanh")
        activation = act_layer if isinstance(act_layer, nn.Module) else act_layer()
        widths = (in_channels, hidden_size, hidden_size)
        self.y_proj, self.uncond_prob = named_mlp(widths, activation, 0, self.parallel), uncond_prob
        empty = torch.empty(token_num, in_channels, dtype=self.parallel.params_dtype)
        self.register_buffer("y_embedding", empty)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the replacement."""
        nn.init.normal_(self.y_embedding, std=self.y_embedding.shape[1] ** -0.5)

    def token_drop(self, caption: Tensor, force_drop_ids: Tensor | None = None) -> Tensor:
        """Return the prompts, with `y_embedding` for those that are dropped."""
        if caption.dim() < 3 or caption.shape[-2:] != self.y_embedding.shape:
            raise ValueError(
                f"Prompts of {list(caption.shape)} cannot be replaced by y_embedding of "
                f"{list(self.y_embedding.shape)}. Pad them to token_num tokens."
            )
        dropped = _dropped(caption, self.uncond_prob, force_drop_ids, self.parallel)
        return torch.where(dropped.view(-1, *[1] * (caption.dim() - 1)), self.y_embedding, caption)

    def forward(self, caption: Tensor, train: bool, force_drop_ids: Tensor | None = None) -> Tensor:
        """Return `[b, 1, token_num, hidden_size]`.

        Args:
            caption: `[b, 1, token_num, in_channels]`, replicated.
            train: whether to replace at random. All ranks must then call it, and every layout
                replaces the same samples.
            force_drop_ids: `[b]`, 1 for the samples to replace instead.
        """
        if force_drop_ids is not None or (train and self.uncond_prob > 0):
            caption = self.token_drop(caption, force_drop_ids)
        return self.y_proj(caption)
