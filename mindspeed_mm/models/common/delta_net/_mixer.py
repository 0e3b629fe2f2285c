"""The arithmetic of a delta net between its projections, for some of its heads."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_mm.backends.delta_rule import gated_delta_rule
from mindspeed_mm.models.common.normalize import at_least_float32
from mindspeed_mm.parallel import local_parameter
from mindspeed_mm.parallel.attention.heads import Heads


class Mixer(NamedTuple):
    """The parameters of some heads. Channels are all queries, then all keys, then all values."""

    heads: Heads
    key_width: int
    value_width: int
    taps: Tensor  # [channels, kernel size]
    log_rate: Tensor  # [h]
    step_bias: Tensor  # [h]

    @classmethod
    def of(cls, layer: Any) -> Mixer:
        """Read a layer's parameters. Backward may all-reduce here, so all ranks do it alike."""
        return cls(
            layer.local_heads.static(),
            layer.key_head_dim,
            layer.value_head_dim,
            local_parameter(layer.conv1d, "weight").squeeze(1),
            local_parameter(layer, "A_log"),
            local_parameter(layer, "dt_bias"),
        )

    def narrowed(self, heads: Heads) -> Mixer:
        if heads == self.heads:
            return self
        values = heads.query.within(self.heads.query)
        keys = heads.key_value.within(self.heads.key_value).scaled(self.key_width)
        rows = zip(
            (keys, keys, values.scaled(self.value_width)), self._split(self.taps, 0), strict=True
        )
        return self._replace(
            heads=heads,
            taps=torch.cat([span.of(taps, 0) for span, taps in rows]),
            log_rate=values.of(self.log_rate, 0),
            step_bias=values.of(self.step_bias, 0),
        )

    def unpack(self, by_value_head: Tensor, k: Tensor, q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map the route's three roles to the channels, the log of the decay, and beta."""
        v, logits = by_value_head.split_with_sizes((self.value_width, 2), 3)
        of_beta, of_decay = at_least_float32(logits).unbind(3)
        # In float64, the default threshold of 20 would be off by 2e-9.
        step = F.softplus(of_decay + self.step_bias.to(of_decay.dtype), threshold=40)
        log_decay = -self.log_rate.to(step.dtype).exp() * step
        return torch.cat([x.flatten(2) for x in (q, k, v)], 2), log_decay, of_beta.sigmoid()

    def recur(
        self, convolved: Tensor, log_decay: Tensor, beta: Tensor, **start: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Activate the convolution's result, and give it to `gated_delta_rule`."""
        heads, (q, k, v) = self.heads, self._split(F.silu(convolved), 2)
        key_shape = (heads.key_value.size, self.key_width)
        q, k = (heads.for_kernel(x.unflatten(2, key_shape)) for x in (q, k))
        v = v.unflatten(2, (heads.query.size, self.value_width))
        return gated_delta_rule(q, k, v, log_decay, beta, **start)

    def _split(self, channels: Tensor, dim: int) -> list[Tensor]:
        keys = self.heads.key_value.size * self.key_width
        return [
            *channels.split_with_sizes((keys, keys, self.heads.query.size * self.value_width), dim)
        ]
