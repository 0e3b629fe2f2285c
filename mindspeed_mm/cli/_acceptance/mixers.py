"""Check the layers whose kernels differ from those of plain attention."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.models.common.block_masks import frame_causal_mask
from mindspeed_mm.models.common.delta_net import GatedDeltaNet
from mindspeed_mm.parallel import ParallelContext

from . import formulas
from .check import Findings
from .comparison import compare_step
from .formulas import Weights
from .job import Job
from .networks import SingleLayer
from .training import step

_HEAD_SIZE = 128  # the only one that the NPU's block-sparse backward takes


@dataclass(frozen=True)
class WithSinks(SingleLayer):
    """Causal attention with a gate and sinks, and two query heads on each key/value head."""

    TOKENS: ClassVar = 67
    CAUSAL: ClassVar = True

    @classmethod
    def fitting(cls, parallel: ParallelContext, *, even: bool = False) -> Any:
        return cls(parallel.tp_size, cls.TOKENS)

    def module(self, parallel: ParallelContext) -> nn.Module:
        return ParallelAttention(
            *(self.WIDTH, None, 2 * self.heads, 2 * self.heads * _HEAD_SIZE),
            num_key_value_heads=self.heads,
            causal=self.CAUSAL,
            output_gate=True,
            learned_sinks=True,
            parallel=parallel,
        )

    def in_plain_operators(self, weights: Weights, x: Tensor) -> Tensor:
        return formulas.gated_attention_with_sinks(weights, _HEAD_SIZE, x, self._hidden())

    def _hidden(self) -> Tensor:
        return torch.ones(self.tokens, self.tokens, dtype=torch.bool).triu(1)


class WholeBlocks(WithSinks):
    """The same under a window of frames, each of which is one block."""

    TOKENS, FRAMES, CAUSAL = 512, 4, False

    def keywords(self, parallel: ParallelContext) -> dict[str, Any]:
        options: dict[str, Any] = {"window": 2, "keep_first": 1, "device": parallel.device}
        return {"mask": frame_causal_mask(self.FRAMES, self.tokens // self.FRAMES, **options)}

    def _hidden(self) -> Tensor:
        frames = torch.arange(self.tokens) * self.FRAMES // self.tokens
        age = frames[:, None] - frames
        return (age < 0) | ((age > 1) & (frames > 0))


class PartialBlocks(WholeBlocks):
    TOKENS = 300


@dataclass(frozen=True)
class DeltaNet(SingleLayer):
    """Two packed documents, the first of which is longer than a chunk of the rule."""

    # A document's first result is a value times q . k, which may be near zero. With the usual
    # epsilon, the norm would then magnify the rounding of half precision in any kernel.
    EPS = 1e-3

    @classmethod
    def fitting(cls, parallel: ParallelContext, *, even: bool = False) -> Any:
        return cls(parallel.tp_size, 151)

    def module(self, parallel: ParallelContext) -> nn.Module:
        sizes = self.WIDTH, self.heads, 2 * self.heads, 32, 32
        return GatedDeltaNet(*sizes, norm_eps=self.EPS, parallel=parallel)

    def keywords(self, parallel: ParallelContext) -> dict[str, Any]:
        return {"cu_seqlens": [0, self.tokens - 14, self.tokens]}

    def in_plain_operators(self, weights: Weights, x: Tensor) -> Tensor:
        documents = x.split([self.tokens - 14, 14])
        return torch.cat([formulas.delta_net(weights, self.heads, self.EPS, x) for x in documents])


def one_step(kind: type[SingleLayer], job: Job, dtype: torch.dtype) -> Findings:
    parallel = job.context()
    network = kind.fitting(parallel)
    module = network.build(parallel, dtype)
    outputs = step(parallel, network, module)
    return compare_step(parallel, module, outputs, network.expected(parallel))
