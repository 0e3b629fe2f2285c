"""Run one model on packed tokens, against its caches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.backends.transfer import to_device
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.models.common.delta_net import GatedDeltaNet
from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.models.llama import TextGenerator

from ._config import Limits
from ._image_inputs import ImageInputs
from ._recurrent import LayerStates, StateCache, recurrent_layers, states_of_step
from ._sequence import SequenceInput
from ._weight_watch import WeightWatch


class _StepCache(NamedTuple):
    """What the layers get as their `cache` during one step."""

    pages: dict[ParallelAttention, backends.PagedCache]
    regrouped: set[ParallelAttention]  # whose kernel needs some KV heads repeated
    plan: backends.PagedPlan
    states: dict[GatedDeltaNet, LayerStates]  # of the layers that have not run yet

    def attend(self, layer: ParallelAttention, q: Tensor, k: Tensor, v: Tensor, /) -> Tensor:
        pages, window = self.pages[layer], layer.sliding_window
        if layer in self.regrouped:
            k, v = layer.local_heads.for_kernel(k), layer.local_heads.for_kernel(v)
        before = None if window is None else window - 1
        return backends.paged_attention(
            q.squeeze(1),
            k.squeeze(1),
            v.squeeze(1),
            pages,
            self.plan,
            scale=layer.softmax_scale,
            before=before,
        ).unsqueeze(1)

    def recurrent_states(self, layer: GatedDeltaNet, /) -> LayerStates:
        if layer not in self.states:
            raise ValueError(
                "The engine keeps one state for each GatedDeltaNet of the model's decoder, but "
                "this one runs twice in a step, or is no submodule of the decoder. Give each call "
                "a layer of its own there. The layers may share their parameters."
            )
        return self.states.pop(layer)

    def require_states_used(self) -> None:
        if self.states:
            raise ValueError(
                f"The decoder did not pass the cache to {len(self.states)} of its GatedDeltaNet "
                "layers, which would forget all earlier tokens. Call each with cache=cache."
            )


def bytes_per_token(model: TextGenerator) -> int:
    features = sum(_cached_heads(layer) * layer.head_dim for layer in attention_layers(model))
    return 2 * features * model.dtype.itemsize


def attention_layers(model: TextGenerator) -> list[ParallelAttention]:
    return [module for module in model.decoder.modules() if isinstance(module, ParallelAttention)]


def _cached_heads(layer: ParallelAttention) -> int:
    heads = layer.local_heads
    return heads.for_kernel(torch.empty(heads.key_value.size, 0)).shape[0]


class ModelRunner:
    """Owns a model's caches. With `sees_images` off, image tokens are read as any others."""

    def __init__(
        self, model: TextGenerator, limits: Limits, *, pack: bool, sees_images: bool = True
    ) -> None:
        self.model, self.device, self._block_size = model, model.device, limits.block_size
        self._watch, self._pack = WeightWatch(model), pack
        self.refresh()
        self.vocab_size = model.decoder.config.vocab_size
        self._images = ImageInputs(model) if sees_images else None
        where: dict[str, Any] = {"dtype": model.dtype, "device": self.device}
        self._pages = {
            layer: backends.PagedCache(
                limits.num_blocks, limits.block_size, _cached_heads(layer), layer.head_dim, **where
            )
            for layer in attention_layers(model)
        }
        self._regrouped = {
            layer
            for layer in self._pages
            if _cached_heads(layer) > layer.local_heads.key_value.size
        }
        self._states = {
            layer: StateCache.of(layer, limits.max_batch_size, **where)
            for layer in recurrent_layers(model)
        }

    def refresh(self) -> bool:
        """Catch up with the model's weights, and say whether they had changed."""
        if changed := self._watch.changed():
            modules = [*self.model.decoder.modules(), self.model.lm_head]
            linears = (ColumnParallelLinear, RowParallelLinear)
            weights = [module.weight for module in modules if isinstance(module, linears)]
            self._few_rows = backends.FewRows(weights, pack=self._pack)
        return changed

    def run(self, feeds: Sequence[SequenceInput]) -> Tensor:
        """Return the wanted logits, [n, vocabulary], in order and in at least float32."""
        tokens: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        for feed in feeds:
            rows += [len(tokens) + position - feed.start for position in feed.wanted]
            tokens += feed.tokens
            positions += range(feed.start, feed.start + len(feed.tokens))
        position_ids = torch.tensor(positions, device="cpu")
        images = self._images if any(feed.sequence.images for feed in feeds) else None
        if images is not None:
            position_ids = images.positions(feeds, position_ids)
        ids, wanted = (torch.tensor(x, dtype=torch.long, device="cpu") for x in (tokens, rows))
        wanted, position_ids = to_device([wanted, position_ids], self.device)
        with _evaluating(self.model), self._few_rows.in_use():
            embeds = self.model.embed_tokens(ids)
            deep = {} if images is None else images.write_features(feeds, embeds)
            states = states_of_step(self._states, feeds, self.device)
            cache = _StepCache(self._pages, self._regrouped, self._plan(feeds), states)
            hidden = self.model.decode(embeds, position_ids, cache, **deep)
            cache.require_states_used()
            if rows != list(range(len(tokens))):
                hidden = hidden.index_select(0, wanted)
            logits = self.model.logits(hidden) if rows else hidden.new_empty(0, self.vocab_size)
            return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def _plan(self, feeds: Sequence[SequenceInput]) -> backends.PagedPlan:
        return backends.PagedPlan(
            [len(feed.tokens) for feed in feeds],
            [feed.start + len(feed.tokens) for feed in feeds],
            [feed.sequence.blocks for feed in feeds],
            block_size=self._block_size,
            device=self.device,
        )


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Turn autograd and dropout off for a while."""
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        with torch.inference_mode():
            yield
    finally:
        for module in training:
            module.training = True
