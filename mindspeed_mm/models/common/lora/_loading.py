"""Load a stored adapter into a model in any layout."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mindspeed_mm.checkpoint.file_keys import EACH, file_keys, literal_key, spellings
from mindspeed_mm.checkpoint.held import Box
from mindspeed_mm.checkpoint.messages import listed
from mindspeed_mm.checkpoint.model_state import ModelState
from mindspeed_mm.checkpoint.ranks import host_group
from mindspeed_mm.checkpoint.weights import Part, parts_of, require_fit
from mindspeed_mm.parallel.context import context_of
from mindspeed_mm.parallel.mesh.agreement import gather_results

from ._adding import adapt, refuse_adapted, refuse_fsdp, untie
from ._formats import DOWN, INNER, UP, AdapterFile, read_adapter
from ._layers import Choice, Layer, Stack, layers_of, unwrapped
from ._stacks import Factors, joined, stacked


def load_adapter(
    model: nn.Module, folder: str | os.PathLike[str], *, scale: float = 1.0
) -> list[str]:
    """Give a model a LoRA that PEFT, diffusers or `save_adapter` wrote.

    All ranks must call it. Layers that have an adapter of the same shape are filled in place.
    Afterwards only the adapters and the file's `modules_to_save` train. A file that does not fit
    raises on every rank, before anything has changed.

    Args:
        model: a model in any layout. It is changed in place.
        folder: a folder of PEFT or diffusers, or a file of weights in diffusers' format.
        scale: a factor on the stored strength.

    Returns:
        The names of the adapted layers.
    """
    if not math.isfinite(scale):
        raise ValueError(f"scale={scale} must be a finite number.")
    return load(model, lambda: read_adapter(Path(folder).expanduser()), scale)


def load(model: nn.Module, read: Callable[[], AdapterFile], scale: float) -> list[str]:
    plans: list[_Plan] = []
    gather_results(host_group(context_of(model)), lambda: plans.append(_Plan(model, read(), scale)))
    return plans[0].apply()


class _Plan:
    """Where each tensor of a file goes. Making the plan checks all, and changes nothing."""

    def __init__(self, model: nn.Module, file: AdapterFile, scale: float) -> None:
        self._model, self._file, self._scale = model, file, scale
        self._left = dict(file.tensors)
        self._shapes: dict[str, tuple[Any, Any]] = {}
        self._missing: list[str] = []
        self._choices: dict[Layer, Choice] = {}
        self._factors: dict[Layer, list[tuple[Tensor, Tensor]]] = {}
        state = ModelState(model)
        state.require_values()
        for layer in (layers := layers_of(model)):
            if isinstance(layer, Stack):
                self._plan_stack(layer)
            else:
                self._plan_layer(layer)
        self._weights: dict[str, list[Part]] = {}
        self._full: dict[str, Tensor] = {}  # the tensors of those parts
        self._trained: set[str] = set()
        self._plan_weights(state)
        if not self._choices or self._left:
            raise ValueError(
                f"{file.origin} is no LoRA of this model's linear layers, so nothing was loaded. "
                f"Unexpected: {listed(self._left) or 'that it has no factors'}. For a format other "
                "than PEFT's and diffusers', use the pipeline's load_lora_weights."
            )
        require_fit(file.origin, self._missing, [], self._shapes)
        self._new = {x: c for x, c in self._choices.items() if not _has_adapters_for(x, c)}
        refuse_adapted(x for x in layers if x in self._new or x not in self._choices)
        self._untied = self._plan_unties(state)

    def apply(self) -> list[str]:
        untie(self._model, self._untied)
        state = ModelState(self._model)
        for key, parts in self._weights.items():
            state.tensors[key].fill([part.box_in(self._full) for part in parts])
        tensors: set[Any] = {state.tensors[key].tensor for key in self._trained}
        with torch.random.fork_rng(devices=[]):  # loading draws nothing
            adapt(self._model, self._new, tensors, freeze=True)
        for layer, choice in self._choices.items():
            filled = zip(layer.adapters, choice.values(), self._factors[layer], strict=True)
            for adapter, options, factors in filled:
                adapter.scale, adapter.dropout.p = options.scale, options.dropout
                for name, x in zip(("down", "up"), factors, strict=True):
                    adapter.held(name).fill([Box((0,) * x.dim(), x)])
        state.note_loaded()
        return [layer.name for layer in self._choices]

    def _take(self, layer: Layer, name: str, height: int, stack: str | None = None) -> Factors:
        """Take the pair of factors under `name`. They are those of all experts of a `stack`."""
        if name + UP not in self._left:
            self._missing.append(name + UP)
        down, up = self._left.pop(name + DOWN), self._left.pop(name + UP, torch.empty(0))
        experts = layer.shape[0] if stack else 1
        options = self._file.options(name, self._scale, stack or self._file.target(name), experts)
        self._shapes[name + DOWN] = down.shape, (experts * options.rank, layer.shape[-1])
        self._shapes[name + UP] = up.shape, (height, experts * options.rank)
        # The two libraries keep float32 factors as they are over 16-bit weights.
        dtype = torch.promote_types(down.dtype, layer.weight.dtype)
        return Factors(options._replace(dtype=dtype), down, up)

    def _fits(self, name: str) -> bool:
        return all(a == b for a, b in (self._shapes[name + end] for end in (DOWN, UP)))

    def _plan_stack(self, stack: Stack) -> None:
        if found := self._take_stack(stack) or self._take_single_experts(stack):
            self._choices[stack] = {None: found.options}
            self._factors[stack] = [(found.down, found.up)]

    def _take_stack(self, stack: Stack) -> Factors | None:
        """The keys do not tell which stack a module's only adapter is for, but the shapes do."""
        experts, height, width = stack.shape
        for owner, parameter in zip(stack.owners, stack.parameters, strict=True):
            name = owner + INNER if owner + INNER + DOWN in self._left else owner
            if name + DOWN not in self._left:
                continue
            down, up = self._left[name + DOWN], self._left.get(name + UP, torch.empty(0))
            is_its_own = (*up.shape[:1], *down.shape[1:]) == (height, width)
            if is_its_own or name != owner or stack.attribute == "down_proj":
                flat = self._take(stack, name, height, parameter)
                return stacked(flat, experts) if self._fits(name) else flat  # refused later
        return None

    def _take_single_experts(self, stack: Stack) -> Factors | None:
        """Before transformers 5, each expert had linear layers with adapters of their own."""
        names = {
            (index, expert): name
            for index, part in enumerate(stack.parts)
            for expert in range(stack.shape[0])
            for alias in part.aliases
            if EACH in alias and (name := literal_key(alias, expert)) + DOWN in self._left
        }
        pieces = {
            place: self._take(stack, name, stack.parts[place[0]].rows.size)
            for place, name in names.items()
        }
        if pieces and all(map(self._fits, names.values())):
            return joined(stack, pieces)
        return next(iter(pieces.values()), None)  # refused later

    def _plan_layer(self, layer: Layer) -> None:
        found: dict[int | None, Factors] = {}
        for index, part in enumerate(layer.parts):
            for name in [name for name in part.aliases if name + DOWN in self._left][:1]:
                found[index] = self._take(layer, name, part.rows.size)
        if not found:
            return
        options, down, _ = next(iter(found.values()))
        shares_down = len(found) == len(layer.parts) and all(
            each == options and up.shape[1:] == (options.rank,) and torch.equal(own, down)
            for each, own, up in found.values()
        )
        if shares_down:  # one adapter for the fused weight, as `save_adapter` has split it
            ups = [up for *_, up in found.values()]
            found = {None: Factors(options, down, torch.cat(ups))}
        self._choices[layer] = {part: options for part, (options, *_) in found.items()}
        self._factors[layer] = [(down, up) for _, down, up in found.values()]

    def _plan_weights(self, state: ModelState) -> None:
        """Plan the full tensors of `modules_to_save`, and those of an adapted head."""
        # PEFT adds the base weight of a head or an embedding that it has adapted.
        names = {key.replace(".base_layer.", "."): key for key in self._left}
        root = unwrapped(self._model)
        for key, held in state.tensors.items():
            if not any(name in names for keys in spellings(root, key) for name in keys):
                continue
            keys = file_keys(root, key, names)
            if lacking := [name for name in keys if name not in names]:
                raise ValueError(
                    f"{' and '.join(keys)} are one weight here, and the modules_to_save of "
                    f"{self._file.origin} lack {lacking[0]}. Merge that adapter with PEFT."
                )
            self._weights[key] = parts_of(key, held, {key: keys}.get)
            for name, part in zip(keys, self._weights[key], strict=True):
                self._full[name] = self._left.pop(names[name])
                self._shapes[name] = self._full[name].shape, part.shape
                if names[name] == name:
                    self._trained.add(key)

    def _plan_unties(self, state: ModelState) -> list[str]:
        """PEFT trains a copy of each of its `modules_to_save`, which unties it."""
        untied = []
        for first, *others in state.aliases().values():
            stored = [self._weights[k] if k in self._trained else [] for k in (first, *others)]
            values = [[self._full[part.stored.key] for part in parts] for parts in stored]
            if any(not _are_equal(values[0], each) for each in values[1:]):
                untied += others
        if untied:
            module = untied[0].rpartition(".")[0]
            remedy = f"give add_lora the adapter's targets and modules_to_save={module!r}"
            refuse_fsdp(self._model, f"The adapter unties {module}. Before fully_shard, {remedy}.")
        return untied


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _has_adapters_for(layer: Layer, choice: Choice) -> bool:
    wanted = [
        (layer.rows if part is None else layer.parts[part].rows, options.rank)
        for part, options in choice.items()
    ]
    return [(each.rows, each.rank) for each in layer.adapters] == wanted
