"""Add adapters to a model's layers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from mindspeed_mm.checkpoint.file_keys import spellings
from mindspeed_mm.checkpoint.model_state import ModelState, plain_name
from mindspeed_mm.parallel.context import context_of
from mindspeed_mm.parallel.parameters.weights import is_fully_sharded, weights_of

from ._layers import Choice, Layer, Stack, layers_of, unwrapped
from ._targets import is_target, no_match, pattern_value, select
from .adapters import Adapter, Options


def add_lora(
    model: nn.Module,
    rank: int = 8,
    *,
    alpha: float | None = None,
    targets: str | Iterable[str] = "*",
    dtype: torch.dtype | None = None,
    freeze: bool = True,
    dropout: float = 0.0,
    use_rslora: bool = False,
    rank_pattern: Mapping[str, int] | None = None,
    alpha_pattern: Mapping[str, float] | None = None,
    modules_to_save: str | Iterable[str] = (),
) -> list[str]:
    """Give linear layers, experts or routers an adapter whose update starts at zero.

    Call it on every rank, before `ddp` or `fully_shard`. A layer's factors get the state-dict keys
    `adapter.down` and `adapter.up`. Where each part of a fused weight has its own, they are
    `adapter.0.down` and so on. Those of experts are `adapter.gate_up_proj.down` and so on.

    Args:
        model: a model in any layout. It is changed in place.
        rank: the rank of each adapter.
        alpha: the update is scaled by `alpha / rank`. None means each adapter's rank.
        targets: the ends of the layers' names. With our names, such as `"proj_qkv"` or
            `"blocks.*.attn.*"`, a fused weight gets one adapter. With the original model's names,
            such as `"q_proj"`, each part gets its own. `"all-linear"` means all of the original's
            linear layers except `lm_head`. Experts answer to `"gate_up_proj"` and `"down_proj"`.
            As in PEFT, `"gate_proj"` with `"up_proj"` gives the former twice the rank and alpha.
        dtype: the dtype of the adapters. None means that of each layer.
        freeze: whether to stop training everything but the adapters and `modules_to_save`.
        dropout: the dropout rate on the adapters' input.
        use_rslora: whether to scale by `alpha / sqrt(rank)` instead.
        rank_pattern: other ranks for the targets whose names end in these keys.
        alpha_pattern: other values of `alpha`, in the same way.
        modules_to_save: modules that train in full, and that `save_adapter` writes too.

    Returns:
        The names of the adapted layers.
    """
    ranks, alphas = rank_pattern or {}, alpha_pattern or {}
    if small := [each for each in (rank, *ranks.values()) if each < 1]:
        raise ValueError(f"rank={small[0]} must be 1 or more.")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout={dropout} must be from 0 up to, but not including, 1.")
    refuse_fsdp(model, "Add the adapters before parallel.fully_shard(model).")
    chosen = select(layers_of(model), _as_list(targets) or [""])
    refuse_adapted(chosen)
    _check_patterns({**ranks, **alphas}, chosen)
    keys, root = _keys_in(model, _as_list(modules_to_save)), unwrapped(model)
    if keys:  # as in PEFT, a tied weight trains only in the modules that are named
        for first, *others in ModelState(model).aliases().values():
            untie(model, (key for key in others if (key in keys) != (first in keys)))
    trained = {root.get_parameter(key) for key in keys}

    def options(layer: Layer, parts: list[int | None]) -> Options:
        """An adapter for several parts adds their values up, unless a pattern names all of it."""

        def total(patterns: Mapping[str, float], default: float) -> float:
            if len(parts) > 1 and (whole := pattern_value(patterns, layer, None)) is not None:
                return whole
            given = (pattern_value(patterns, layer, part) for part in parts)
            return sum(default if each is None else each for each in given)

        own_rank = int(total(ranks, rank))
        own_alpha = total(alphas, own_rank / len(parts) if alpha is None else alpha)
        return Options(own_rank, scale_of(own_alpha, own_rank, use_rslora), dropout, dtype)

    def choice(layer: Layer, parts: list[int | None]) -> Choice:
        if isinstance(layer, Stack):
            return {None: options(layer, parts)}
        return {part: options(layer, [part]) for part in parts}

    choices = {
        layer: choice(layer, parts)
        for layer, parts in chosen.items()
        if layer.weight not in trained  # as in PEFT, what trains in full gets no adapter
    }
    adapt(model, choices, trained, freeze=freeze)
    return [layer.name for layer in choices]


def scale_of(alpha: float, rank: int, use_rslora: bool) -> float:
    return alpha / (math.sqrt(rank) if use_rslora else rank)


def adapt(
    model: nn.Module, choices: Mapping[Layer, Choice], trained: set[nn.Parameter], *, freeze: bool
) -> None:
    """Add the adapters. `trained` are the model's own parameters that belong with them."""
    for weight in weights_of(model):
        owner: Any = weight.owners[0][0]
        if weight.parameter in trained:
            weight.parameter.requires_grad_(True)
            owner.saved_with_adapter = True
        elif freeze and not isinstance(owner, Adapter) and not is_saved_with_adapter(owner):
            weight.parameter.requires_grad_(False)
    parallel = context_of(model)
    for layer, choice in choices.items():
        layer.adapt(choice, parallel)


def is_saved_with_adapter(module: nn.Module) -> bool:
    return vars(module).get("saved_with_adapter", False)


def refuse_adapted(layers: Iterable[Layer]) -> None:
    if taken := [each.name for each in layers if each.adapter is not None]:
        raise ValueError(f"{taken[0]!r} has an adapter already. Call merge_lora(model) first.")


def refuse_fsdp(model: nn.Module, remedy: str) -> None:
    if any(is_fully_sharded(weight.parameter) for weight in weights_of(model)):
        raise ValueError(f"FSDP manages this model's parameters, so they cannot change. {remedy}")


def _as_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _check_patterns(patterns: Iterable[str], chosen: Mapping[Layer, list[int | None]]) -> None:
    adapters = [(layer, part) for layer, parts in chosen.items() for part in parts]
    for pattern in patterns:
        if all(pattern_value({pattern: 1}, *adapter) is None for adapter in adapters):
            names = [layer.name if i is None else layer.parts[i].name for layer, i in adapters]
            raise no_match("target", f"the pattern {pattern!r}", pattern, names)


def untie(model: nn.Module, keys: Iterable[str]) -> None:
    """Give each of these names of a tied parameter a copy of its own."""
    root = unwrapped(model)
    for key in keys:
        owner, _, name = key.rpartition(".")
        old = root.get_parameter(key)
        setattr(
            root.get_submodule(owner), name, nn.Parameter(old.detach().clone(), old.requires_grad)
        )


def _keys_in(model: nn.Module, modules: list[str]) -> set[str]:
    """Return the keys of the parameters in the modules of these names, ours or the original's."""
    if not modules:
        return set()
    root, found = unwrapped(model), set()
    keys = [plain_name(model, key) for key, _ in model.named_parameters(remove_duplicate=False)]
    names = {key: [(key,), *spellings(root, key)] for key in keys}

    def is_named(name: str, among: list[str] = modules) -> bool:
        return any(is_target(name, f"{module}.*") for module in among)

    everything = [name for stacks in names.values() for stack in stacks for name in stack]
    for module in modules:
        if not any(is_named(name, [module]) for name in everything):
            owners = (name.rpartition(".")[0] for name in everything)
            raise no_match("module", f"{module!r} of modules_to_save", module, owners)
    for key, stacks in names.items():
        if any(all(map(is_named, stack)) for stack in stacks):
            found.add(key)
        elif partly := [stack for stack in stacks if any(map(is_named, stack))]:
            raise ValueError(
                f"{' and '.join(partly[0])} are one weight here, so modules_to_save={modules} must "
                "name all of them or none."
            )
    return found
