"""The small networks that `verify` compares with their formulas."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm.models.common.diffusion import DiTBlock, DualStreamBlock, SingleStreamBlock
from mindspeed_mm.models.common.rotary import RotaryEmbedding
from mindspeed_mm.models.llama import Qwen3Config, Qwen3ForCausalLM
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.testing.comparing.seeded import draw_parameters, seeded_normal

from . import formulas
from .formulas import Weights

Tensors = dict[str, Tensor]

HEAD_GROUPS = 2
_BATCH = 2
_LEAST_TOKENS = 128
_INNER, _CONDITION, _TEXT_TOKENS = 96, 40, 23
_BLOCK_HEAD_SIZE = 16  # the least that every fused kernel takes, since heads make a block wide


class Expected(NamedTuple):
    """What the formula gives."""

    tokens: Tensors  # one replica's outputs, and the gradients of its inputs
    gradients: Tensors  # of the parameters, for the mean of all ranks' losses


@dataclass(frozen=True)
class Network(ABC):
    """A module whose sizes suit a layout.

    Attributes:
        heads: key/value heads.
        tokens: the length of each sample.
    """

    heads: int
    tokens: int

    @classmethod
    def fitting(cls, parallel: ParallelContext, *, even: bool = True) -> Any:
        """Give each rank a head in each group, without which attention would not overlap.

        Even and uneven lengths take different collectives on a device.
        """
        multiple = 2 * parallel.tp_size * parallel.cp_size  # each rank's tokens go in two steps
        tokens = -(-_LEAST_TOKENS // multiple) * multiple
        heads = HEAD_GROUPS * parallel.tp_size * parallel.groups.ulysses.size
        return cls(heads, tokens if even else tokens + 5)

    @abstractmethod
    def module(self, parallel: ParallelContext) -> nn.Module:
        """Return the module, with whatever weights it starts with."""

    @abstractmethod
    def forward(self, module: nn.Module, parallel: ParallelContext) -> tuple[Tensor, Tensors]:
        """Run this replica's batch. Return this rank's loss, and its tokens of each output.

        An entry that is a leaf stands for the gradient that it is about to get.
        """

    @abstractmethod
    def formula(self, weights: Weights, replica: int, ranks: int) -> tuple[Tensor, Tensors]:
        """The same on full tensors: the mean loss of the `ranks` of a replica, and the outputs."""

    def weights(self) -> Tensors:
        return _weights(self)

    def build(self, parallel: ParallelContext, dtype: torch.dtype) -> Any:
        with torch.device("meta"):
            module = self.module(parallel).to(dtype)
        module.to_empty(device="cpu").load_state_dict(self.weights())
        return module.to(parallel.device)

    def expected(self, parallel: ParallelContext) -> Expected:
        ranks = parallel.tp_size * parallel.cp_size
        return _expected(self, parallel.dp_rank, parallel.dp_size, ranks)


@lru_cache(maxsize=1)
def _weights(network: Network) -> Tensors:
    with torch.device("meta"):
        module = network.module(ParallelContext.single_device(params_dtype=torch.float64))
    draw_parameters(module.to_empty(device="cpu"))
    return module.state_dict()


@lru_cache(maxsize=1)
def _expected(network: Network, own: int, replicas: int, ranks: int) -> Expected:
    weights = {name: x.detach().requires_grad_() for name, x in network.weights().items()}
    for replica in range(replicas):
        loss, outputs = network.formula(weights, replica, ranks)
        (loss / replicas).backward()
        if replica == own:
            # An input's gradient is that of the sum of its replica's losses.
            tokens = after_backward(outputs, scale=replicas * ranks)
    return Expected(tokens, {name: gradient_of(x) for name, x in weights.items()})


def after_backward(outputs: Tensors, scale: float = 1.0) -> Tensors:
    """Replace each leaf among the outputs of `forward` or `formula` by its gradient."""
    return {
        name: gradient_of(x) * scale if x.is_leaf and x.requires_grad else x.detach()
        for name, x in outputs.items()
    }


def gradient_of(x: Tensor) -> Tensor:
    return torch.zeros_like(x) if x.grad is None else x.grad


class SingleLayer(Network):
    """A layer from tokens to tokens. Its loss is a random projection of its output."""

    WIDTH = 64

    @abstractmethod
    def in_plain_operators(self, weights: Weights, x: Tensor) -> Tensor: ...

    def input(self, replica: int) -> Tensor:
        return seeded_normal(f"tokens {replica}", self.tokens, 1, self.WIDTH)

    def keywords(self, parallel: ParallelContext) -> dict[str, Any]:
        return {}

    def forward(self, module: nn.Module, parallel: ParallelContext) -> tuple[Tensor, Tensors]:
        dtype, partition = next(module.parameters()).dtype, parallel.partition(self.tokens)
        x, upstream = (
            parallel.split_sequence(full, 0).to(dtype).to(parallel.device, copy=True)
            for full in self._batch(parallel.dp_rank)
        )
        output = module(x.requires_grad_(), partition=partition, **self.keywords(parallel))
        return (output * upstream).sum(), {"the output": output, "the gradient of x": x}

    def formula(self, weights: Weights, replica: int, ranks: int) -> tuple[Tensor, Tensors]:
        x, upstream = self._batch(replica)
        output = self.in_plain_operators(weights, x.requires_grad_())
        return (output * upstream).sum() / ranks, {"the output": output, "the gradient of x": x}

    def _batch(self, replica: int) -> tuple[Tensor, Tensor]:
        x = self.input(replica)
        return x, seeded_normal(f"upstream {replica}", *x.shape)


class _Block(Network):
    """A block of a diffusion transformer. Its loss is a random projection of its outputs."""

    rope: ClassVar = RotaryEmbedding(_BLOCK_HEAD_SIZE, formulas.THETA, interleaved=True)

    @property
    def width(self) -> int:
        return self.heads * _BLOCK_HEAD_SIZE

    @property
    def lengths(self) -> dict[str, int]:
        """The sequences that go in and come out sharded."""
        return {"x": self.tokens}

    def replicated_inputs(self, replica: int) -> Tensors:
        return {"condition": seeded_normal(f"condition {replica}", _BATCH, _CONDITION)}

    @abstractmethod
    def in_plain_operators(self, weights: Weights, **inputs: Tensor) -> Any: ...

    def forward(self, module: nn.Module, parallel: ParallelContext) -> tuple[Tensor, Tensors]:
        replica, dtype = parallel.dp_rank, next(module.parameters()).dtype

        def moved(x: Tensor) -> Tensor:
            return (x.to(dtype) if x.is_floating_point() else x).to(parallel.device)

        def own(kind: str) -> Tensors:
            full_tensors = self._streams(kind, replica).items()
            return {name: moved(parallel.split_sequence(x, 0)).clone() for name, x in full_tensors}

        streams = {name: x.requires_grad_() for name, x in own("input").items()}
        keywords: dict[str, Any] = {k: moved(x) for k, x in self.replicated_inputs(replica).items()}
        for prefix, length in zip(("", "text_"), self.lengths.values(), strict=False):
            table = self.rope.table(torch.arange(length), torch.promote_types(dtype, torch.float32))
            table = parallel.split_sequence(table, 0, over="cp")
            keywords[f"{prefix}rotary_pos_emb"] = table.to(parallel.device)
            keywords[f"{prefix}partition"] = parallel.partition(length)
        return self._results(streams, module(**streams, **keywords), own("upstream"))

    def formula(self, weights: Weights, replica: int, ranks: int) -> tuple[Tensor, Tensors]:
        streams = {k: x.requires_grad_() for k, x in self._streams("input", replica).items()}
        outputs = self.in_plain_operators(weights, **streams, **self.replicated_inputs(replica))
        total, results = self._results(streams, outputs, self._streams("upstream", replica))
        return total / ranks, results

    def _streams(self, kind: str, replica: int) -> Tensors:
        return {
            name: seeded_normal(f"{kind} {name} {replica}", length, _BATCH, self.width)
            for name, length in self.lengths.items()
        }

    @staticmethod
    def _results(inputs: Tensors, outputs: Any, upstream: Tensors) -> tuple[Tensor, Tensors]:
        by_name = dict(zip(inputs, outputs if len(inputs) > 1 else [outputs], strict=True))
        loss = torch.stack([(x * upstream[name]).sum() for name, x in by_name.items()]).sum()
        results = {f"the output {name}": x for name, x in by_name.items()}
        return loss, results | {f"the gradient of {name}": x for name, x in inputs.items()}


class DiT(_Block):
    def module(self, parallel: ParallelContext) -> nn.Module:
        return DiTBlock(
            self.width,
            self.heads,
            _INNER,
            text_dim=_CONDITION,
            qk_norm="rmsnorm",
            qk_norm_across_heads=True,
            rope=self.rope,
            parallel=parallel,
        )

    def replicated_inputs(self, replica: int) -> Tensors:
        return {
            "text": seeded_normal(f"text {replica}", _TEXT_TOKENS, _BATCH, _CONDITION),
            "modulation": seeded_normal(f"modulation {replica}", _BATCH, 6, self.width, std=0.5),
            "text_mask": torch.arange(_TEXT_TOKENS) >= torch.tensor([[_TEXT_TOKENS], [9]]),
        }

    def in_plain_operators(self, weights: Weights, **inputs: Tensor) -> Any:
        return formulas.dit_block(weights, self.heads, **inputs)


class DualStream(_Block):
    @property
    def lengths(self) -> dict[str, int]:
        return {"image": self.tokens, "text": _TEXT_TOKENS}

    def module(self, parallel: ParallelContext) -> nn.Module:
        sizes = self.width, self.heads, _INNER
        return DualStreamBlock(*sizes, condition_dim=_CONDITION, rope=self.rope, parallel=parallel)

    def in_plain_operators(self, weights: Weights, **inputs: Tensor) -> Any:
        return formulas.dual_stream_block(weights, self.heads, **inputs)


class SingleStream(_Block):
    def module(self, parallel: ParallelContext) -> nn.Module:
        options: dict[str, Any] = {"condition_dim": _CONDITION, "rope": self.rope}
        return SingleStreamBlock(self.width, self.heads, _INNER, **options, parallel=parallel)

    def in_plain_operators(self, weights: Weights, **inputs: Tensor) -> Any:
        return formulas.single_stream_block(weights, self.heads, **inputs)


class LanguageModel(Network):
    """Two layers of Qwen3, with two query heads on each key/value head."""

    LAYERS, VOCABULARY = 2, 61
    HEAD_SIZE = 64  # the least that an NPU reads from a paged cache

    def module(self, parallel: ParallelContext) -> nn.Module:
        config = Qwen3Config(
            vocab_size=self.VOCABULARY,
            hidden_size=64,
            intermediate_size=_INNER,
            num_hidden_layers=self.LAYERS,
            num_attention_heads=2 * self.heads,
            num_key_value_heads=self.heads,
            head_dim=self.HEAD_SIZE,
            attention_bias=True,
            rms_norm_eps=formulas.EPS,
            rope_theta=formulas.THETA,
        )
        return Qwen3ForCausalLM(config, parallel=parallel)

    def ids(self, name: str, *shape: int) -> Tensor:
        return seeded_normal(name, *shape, std=40).long() % self.VOCABULARY

    def in_plain_operators(self, weights: Weights, ids: Tensor) -> tuple[Tensor, Tensor]:
        return formulas.language_model(weights, self.LAYERS, 2 * self.heads, ids)

    def forward(self, module: nn.Module, parallel: ParallelContext) -> tuple[Tensor, Tensors]:
        ids, hidden = self._batch(parallel.dp_rank).to(parallel.device), []
        decoder = getattr(module, "module", module).get_submodule("model")  # inside DDP
        with decoder.register_forward_hook(lambda _, __, out: hidden.append(out)):
            loss = module(ids, labels=ids).loss
        return self._results(loss, hidden[0])

    def formula(self, weights: Weights, replica: int, ranks: int) -> tuple[Tensor, Tensors]:
        ids = self._batch(replica).T
        hidden, logits = self.in_plain_operators(weights, ids)
        loss = F.cross_entropy(logits[:-1].flatten(0, 1), ids[1:].flatten())
        return self._results(loss, hidden)

    def _batch(self, replica: int) -> Tensor:
        return self.ids(f"ids {replica}", _BATCH, self.tokens)

    def _results(self, loss: Tensor, hidden: Tensor) -> tuple[Tensor, Tensors]:
        # The gradients of a mean would underflow float16.
        return loss * self.tokens, {"the loss": loss, "the last hidden states": hidden}
