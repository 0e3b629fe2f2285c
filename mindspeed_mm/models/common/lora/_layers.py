"""A model's linear layers, with their names in the original model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from mindspeed_mm.checkpoint.file_keys import module_keys, spellings
from mindspeed_mm.checkpoint.held import Held
from mindspeed_mm.checkpoint.model_state import plain_name
from mindspeed_mm.checkpoint.weights import rows_of_parts
from mindspeed_mm.models.common.linear import ParallelLinear
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.parameters.shard import shards_of
from mindspeed_mm.parallel.partition import Span

from .adapters import Adapter, Linear, Options, PartAdapters, attach, local_height


class Part(NamedTuple):
    """What the original model has as one linear layer."""

    name: str  # that of its module today
    aliases: frozenset[str]  # also those of older versions
    rows: Span


@dataclass(frozen=True, eq=False)
class Layer:
    name: str  # as in `named_modules`
    plain: str  # without the names of wrappers
    linear: Linear
    parts: tuple[Part, ...]  # none, if the original has no linear layer here

    @property
    def rows(self) -> Span:
        return Span(0, self.linear.out_features)

    def adapt(self, choice: Choice, parallel: ParallelContext) -> None:
        if None in choice:
            attach(self.linear, Adapter(self.linear, self.rows, choice[None], parallel))
            return
        adapters = {
            index: Adapter(self.linear, part.rows, choice[index], parallel)
            for index, part in enumerate(self.parts)
            if index in choice
        }
        heights = [local_height(self.linear, part.rows) for part in self.parts]
        attach(self.linear, PartAdapters(adapters, heights).train(self.linear.training))


Choice = dict[int | None, Options]  # by the number of a part; None is the whole layer


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside of DDP and `torch.compile`."""
    return [m for name, m in model.named_modules() if not plain_name(model, name)][-1]


def layers_of(model: nn.Module) -> list[Layer]:
    root, layers = unwrapped(model), []
    never_called = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    for name, module in model.named_modules():
        if isinstance(module, ParallelLinear | nn.Linear) and module not in never_called:
            plain = plain_name(model, name)
            layers.append(Layer(name, plain, module, _parts(root, plain, module)))
    return layers


def _parts(root: nn.Module, name: str, linear: Linear) -> tuple[Part, ...]:
    key = f"{name}.weight".lstrip(".")
    current = module_keys(root, key)
    if not all(each.endswith(".weight") for each in current):
        return ()
    rows = [Span(0, linear.out_features)]
    if len(current) > 1:
        rows = list(
            rows_of_parts(key, Held(linear.weight, shards_of(linear)["weight"]), len(current))
        )
    by_part = zip(current, zip(*spellings(root, key), strict=True), rows, strict=True)
    return tuple(
        Part(_owner(own), frozenset(map(_owner, all_keys)), span) for own, all_keys, span in by_part
    )


def _owner(key: str) -> str:
    return key.rpartition(".")[0]
