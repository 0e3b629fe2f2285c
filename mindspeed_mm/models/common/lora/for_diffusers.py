"""The LoRA calls that diffusers makes on a transformer, for one of ours. Internal."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mindspeed_mm.random.weights import init_normal_

from ._adding import adapt, refuse_adapted, refuse_fsdp
from ._formats import DOWN, AdapterFile, of_component, unsupported_option
from ._layers import Choice, Layer, layers_of
from ._loading import load
from .adapters import Adapter, adapters_of, detach

_NOT_FOR_NEW_ADAPTERS = ("layers_to_transform", "modules_to_save", "target_parameters")


def add_from_config(model: nn.Module, settings: Mapping[str, Any]) -> None:
    """Add the adapters that PEFT would add to the original model for these settings."""
    init = settings["init_lora_weights"]
    lacking = [
        unsupported_option(settings),
        init not in (True, "gaussian") and f"init_lora_weights={init!r}",
        *(name for name in _NOT_FOR_NEW_ADAPTERS if settings.get(name) not in (None, [])),
    ]
    if option := next(filter(None, lacking), None):
        raise ValueError(f"The LoraConfig has {option}, which is not implemented. Leave it out.")
    refuse_fsdp(model, "Add the adapters before parallel.fully_shard(model).")
    config = AdapterFile("The LoraConfig", {}, settings)
    wanted, excluded = settings["target_modules"], settings["exclude_modules"]
    choices: dict[Layer, Choice] = {}
    for layer in layers_of(model):
        for index, part in enumerate(layer.parts):
            if _is_among(part.name, wanted) and not _is_among(part.name, excluded):
                key = index if len(layer.parts) > 1 else None
                choices.setdefault(layer, {})[key] = config.stated_options(part.name)
    if not choices:
        raise ValueError(
            f"No linear layer matches target_modules={wanted!r}. Name some, such as ['to_q']."
        )
    refuse_adapted(choices)
    adapt(model, choices, set(), freeze=True)
    if init == "gaussian":
        for adapter in (each for layer in choices for each in layer.adapters):
            init_normal_(adapter, "down", 1 / adapter.rank)


def _is_among(name: str, modules: str | Iterable[str] | None) -> bool:
    """PEFT names modules by a regular expression, or by the ends of their names."""
    if isinstance(modules, str):
        return modules == "all-linear" or re.fullmatch(modules, name) is not None
    return any(f".{name}".endswith(f".{end}") for end in modules or ())


def load_from_pipeline(
    model: nn.Module,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, Any] | None,
    alphas: Mapping[str, float] | None,
    prefix: str | None,
) -> None:
    """Take what a pipeline's `load_lora_weights` has read and converted."""
    file = of_component("The LoRA", tensors, metadata or {}, prefix)
    if not file.tensors:  # it adapts only the text encoders
        return
    if any(map(adapters_of, model.modules())):
        raise ValueError(
            f"This {type(model).__name__} has a LoRA already, and holds one at a time. Call "
            "merge_lora(pipeline.transformer) to keep that one, or unload_lora_weights()."
        )
    if alphas:
        own = of_component("", alphas, {}, prefix).tensors  # type: ignore[arg-type]
        names = {key.removesuffix(".alpha").removesuffix(DOWN): float(own[key]) for key in own}
        file = AdapterFile(file.origin, file.tensors, {"alpha_pattern": names})
    load(model, lambda: file, 1.0)


def unload(model: nn.Module) -> None:
    if adapted := [module for module in model.modules() if adapters_of(module)]:
        refuse_fsdp(model, "Build the transformer again, without the LoRA.")
    for linear in adapted:
        detach(linear)


@contextmanager
def scaled_adapters(model: nn.Module, scale: float) -> Iterator[None]:
    """Multiply the term of every adapter by `scale` for one forward pass."""
    adapters = [] if scale == 1 else [m for m in model.modules() if isinstance(m, Adapter)]
    if adapters and torch.is_grad_enabled():
        raise ValueError(
            f"The LoRA's scale={scale} holds for one forward pass, and a recomputation in backward "
            "would miss it. Call the model under torch.no_grad(), or give load_adapter the scale."
        )
    for adapter in adapters:
        adapter.strength = scale
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.strength = 1.0
