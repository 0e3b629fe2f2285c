"""The weights of a model that can have an adapter, with their names in the original model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mindspeed_mm.checkpoint.file_keys import EACH, file_keys, module_keys, spellings
from mindspeed_mm.checkpoint.held import Held
from mindspeed_mm.checkpoint.model_state import plain_name
from mindspeed_mm.checkpoint.weights import rows_of_parts
from mindspeed_mm.models.common.linear import ParallelLinear
from mindspeed_mm.models.common.moe import GroupedExperts, Router
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.parameters.shard import shards_of
from mindspeed_mm.parallel.partition import Partition, Span

from .adapters import (
    Adapter,
    Options,
    PartAdapters,
    StackAdapter,
    adapters_of,
    attach,
    full_shape,
    local_height,
)

# Each stack, with the linear layers that an expert had for it before transformers 5.
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Part(NamedTuple):
    """What the original model has as one linear layer."""

    name: str  # that of its module today
    aliases: frozenset[str]  # also those of older versions
    rows: Span


@dataclass(frozen=True, eq=False)
class Layer:
    """A linear layer, or a router."""

    name: str  # as in `named_modules`
    plain: str  # the module's, without the names of wrappers
    module: nn.Module
    parts: tuple[Part, ...]  # none, if the original has no linear layer here
    parameters: tuple[str, ...] = ()  # its names among PEFT's `target_parameters`, today's first
    attribute: str = "weight"

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.attribute)

    @property
    def shape(self) -> torch.Size:
        return full_shape(self.module, self.attribute)

    @property
    def rows(self) -> Span:
        return Span(0, self.shape[-2])

    @property
    def adapter(self) -> nn.Module | None:
        """The module that computes its term."""
        return getattr(self.module, "adapter", None)

    @property
    def adapters(self) -> list[Adapter]:
        return [each for each in adapters_of(self.module) if each.attribute == self.attribute]

    def adapt(self, choice: Choice, parallel: ParallelContext) -> None:
        if None in choice:
            attach(self.module, Adapter(self.module, self.rows, choice[None], parallel))
            return
        adapters = {
            index: Adapter(self.module, part.rows, choice[index], parallel)
            for index, part in enumerate(self.parts)
            if index in choice
        }
        heights = [local_height(self.module, part.rows) for part in self.parts]
        attach(self.module, PartAdapters(adapters, heights).train(self.module.training))


@dataclass(frozen=True, eq=False)
class Stack(Layer):
    """One weight of all experts, `[E, out, in]`. It takes one adapter, however many parts it has.

    Its name is that of the parameter. In those of its parts, `*` stands for an expert's number.
    """

    is_linear_in_files: bool = False  # whether the original's files have a layer for each expert

    @property
    def adapter(self) -> nn.Module | None:
        return next(iter(self.adapters), None)

    @property
    def owners(self) -> list[str]:
        """The original's names for the module of the experts, today's first."""
        return [_owner(name) for name in self.parameters]

    def adapt(self, choice: Choice, parallel: ParallelContext) -> None:
        new = StackAdapter(self.module, self.rows, choice[None], parallel, self.attribute)
        own = {each.attribute: each for each in (*adapters_of(self.module), new)}
        in_order = nn.ModuleDict({name: own[name] for name in _STACKS if name in own})
        attach(self.module, in_order.train(self.module.training))


Choice = dict[int | None, Options]  # by the number of a part; None is the whole layer


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside of DDP and `torch.compile`."""
    return [m for name, m in model.named_modules() if not plain_name(model, name)][-1]


def layers_of(model: nn.Module) -> list[Layer]:
    root = unwrapped(model)
    layers: list[Layer] = []
    never_called = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    for name, module in model.named_modules():
        if isinstance(module, GroupedExperts):
            layers += _stacks(root, name, plain_name(model, name), module)
        elif isinstance(module, ParallelLinear | nn.Linear | Router) and module not in never_called:
            plain = plain_name(model, name)
            parts = _parts(root, plain, module)
            names = _names(root, plain, "weight") if isinstance(module, Router) else ()
            layers.append(Layer(name, plain, module, parts, names))
    return layers


def _parts(
    root: nn.Module, name: str, linear: ParallelLinear | nn.Linear | Router
) -> tuple[Part, ...]:
    key = _join(name, "weight")
    current = module_keys(root, key)
    if not all(each.endswith(".weight") for each in current):
        return ()
    rows = [Span(0, full_shape(linear)[0])]
    if len(current) > 1:
        held = Held(linear.weight, shards_of(linear)["weight"])
        rows = list(rows_of_parts(key, held, len(current)))
    by_part = zip(current, zip(*spellings(root, key), strict=True), rows, strict=True)
    return tuple(
        Part(_owner(own), frozenset(map(_owner, all_keys)), span) for own, all_keys, span in by_part
    )


def _stacks(root: nn.Module, name: str, plain: str, experts: GroupedExperts) -> Iterator[Stack]:
    for attribute, linears in _STACKS.items():
        names = _names(root, plain, attribute)
        rows = Partition.balanced(full_shape(experts, attribute)[1], len(linears)).spans
        parts = []
        for linear, span in zip(linears, rows, strict=True):
            aliases = [_join(_owner(x), end) for x in names for end in (f"{EACH}.{linear}", linear)]
            parts.append(Part(aliases[0], frozenset(aliases), span))
        apart = EACH in file_keys(root, _join(plain, attribute))[0].split(".")
        yield Stack(_join(name, attribute), plain, experts, tuple(parts), names, attribute, apart)


def _names(root: nn.Module, module: str, attribute: str) -> tuple[str, ...]:
    """Return the original's names for a parameter in memory. Its files may hold it in pieces."""
    key = _join(module, "adapter")  # no table renames it, so only its owner's name changes
    stacks = (module_keys(root, key), *spellings(root, key))
    return tuple(dict.fromkeys(_join(_owner(stack[0]), attribute) for stack in stacks))


def _owner(key: str) -> str:
    return key.rpartition(".")[0]


def _join(owner: str, name: str) -> str:
    return f"{owner}.{name}".lstrip(".")
