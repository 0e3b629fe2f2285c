"""Support for users who replace a part of an attention layer.

A replacement either takes effect or is refused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from mindspeed_mm.parallel.exchanges.tokens import TokenLayout
from mindspeed_mm.parallel.layer import ParallelLayer

from ._flash import FlashAttention
from .argument_types import CumulativeLengths, Mask

F = TypeVar("F", bound=Callable[..., Any])

# Our own implementation of each stage, by its name.
STAGES: dict[str, Callable[..., Any]] = {}

# The modules that only some layers have, each with what makes a layer call it.
OPTIONAL_MODULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "q_norm": ("use_qk_norm=True", lambda layer: layer.use_qk_norm),
    "k_norm": ("use_qk_norm=True", lambda layer: layer.use_qk_norm),
    "proj_qkv": ("is_qkv_concat=True", lambda layer: layer.is_qkv_concat),
    "proj_kv": ("is_kv_concat=True", lambda layer: layer.is_kv_concat),
    "proj_q": ("is_qkv_concat=False", lambda layer: not layer.is_qkv_concat),
    **dict.fromkeys(
        ("proj_k", "proj_v"),
        (
            "is_qkv_concat=False and is_kv_concat=False",
            lambda layer: not (layer.is_qkv_concat or layer.is_kv_concat),
        ),
    ),
}


def stage_method(method: F) -> F:
    """Register a method as a stage that users may replace."""
    STAGES[method.__name__] = method
    return method


class Overridable(ParallelLayer):
    """A layer that knows which of its stages or modules a user has replaced."""

    _added_modules: tuple[str, ...] = ()  # optional ones that were assigned after building

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTIONAL_MODULES and name not in self._modules:
            self._added_modules += (name,)
        super().__setattr__(name, value)
        if name in STAGES and name in self._modules:
            # Python finds a method of the class before torch looks among the submodules.
            self.__dict__.pop(name, None)
            if isinstance(value, nn.Module):
                self.__dict__[name] = value

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self.__dict__.pop(name, None)

    def _replaces(self, stage: str) -> bool:
        """Say whether a subclass, the instance or a patch of this class has replaced a stage."""
        return stage in self.__dict__ or getattr(type(self), stage) is not STAGES[stage]

    def _is_as_shipped(self) -> bool:
        """Say whether no code of the user's could call a module that we do not."""
        ours = type(self).__module__.startswith(f"{__package__}.")
        return ours and not any(self._replaces(stage) for stage in STAGES)


def refuse_uncalled(layer: Any, added: tuple[str, ...]) -> None:
    """Raise if one of the optional modules that were `added` to a layer would never run."""
    for name in added:
        remedy, is_called = OPTIONAL_MODULES[name]
        if layer._modules.get(name) is not None and not is_called(layer):
            raise ValueError(
                f"A module was assigned to {name}, which this {type(layer).__name__} never calls. "
                f"Build the layer with {remedy}, and assign the module then."
            )


def overridden_core(
    stage: Callable[..., Tensor],
    queries: TokenLayout,
    keys: TokenLayout,
    mask: Mask | None,
    cu_seqlens: CumulativeLengths | None,
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Return the call of a user's `core_attention_flash` on this rank's CP chunks."""
    # An override may not know of partitions; the stage that it calls then finds them again.
    options: dict[str, Any] = {} if cu_seqlens is None else {"cu_seqlens": cu_seqlens}
    if isinstance(stage, FlashAttention) and queries.axes.cp.size > 1:
        options |= _on_chunks(stage, queries, keys)
    return lambda q, k, v: stage(q, k, v, mask, **options)


def _on_chunks(flash: FlashAttention, queries: TokenLayout, keys: TokenLayout) -> dict[str, Any]:
    """Return the keywords that keep `flash` from taking a CP chunk for the full sequence."""
    sharded_keys = keys.axes.cp.size > 1
    if not sharded_keys and (flash.causal or flash.sliding_window):
        raise ValueError(
            "A causal or windowed FlashAttention cannot be the core for keys that are "
            "replicated over CP. Keep the layer's own core, and build the layer with causal= or "
            "sliding_window=."
        )
    if type(flash).forward is FlashAttention.forward:
        partitions = {"partition": queries.over_cp, "key_partition": keys.over_cp}
        return {"context_parallel": sharded_keys, **(partitions if sharded_keys else {})}
    if flash.context_parallel != sharded_keys:
        raise ValueError(
            f"core_attention_flash is a {type(flash).__name__}, which gets this rank's CP chunk of "
            f"the queries and {'of' if sharded_keys else 'all'} the keys. Build it with "
            f"context_parallel={sharded_keys}."
        )
    return {}
