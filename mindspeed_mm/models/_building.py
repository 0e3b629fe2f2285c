"""Construct a model, and give its parameters their memory, dtype and device."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._guards import active_fake_mode
from torch.nn.modules.module import register_module_parameter_registration_hook

from mindspeed_mm.checkpoint._weights import load_weights
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.group import Group
from mindspeed_mm.random._deferred import DeferredDraws, deferring

from ._keys import file_keys, matches

if TYPE_CHECKING:
    from ._base import PretrainedModel

Device = str | torch.device | None


def host_group(parallel: ParallelContext) -> Group:
    """Return the ranks that load and save together. Simulated ones have nothing to say."""
    group = parallel.groups.stage_host
    return Group() if group.backend == "fake" or active_fake_mode() else group


def build_fresh(
    cls: type[PretrainedModel],
    config: Any,
    dtype: torch.dtype | None,
    device: Device,
    parallel: ParallelContext,
) -> PretrainedModel:
    """Build a model with initial weights. The host holds its matrices one piece at a time."""
    target = parallel.device if device is None else torch.device(device)
    dtype = _checked(dtype or parallel.params_dtype)
    # Values are drawn on the CPU, so that a seed means the same weights on every kind of device.
    holds_nothing = target.type == "meta" or active_fake_mode()
    draws = DeferredDraws()
    with parallel.as_current(), torch.device(target if holds_nothing else "cpu"), deferring(draws):
        model = cls(config, parallel=parallel)
    _place(model, dtype, target, lambda old, dtype: draws.moved(old, target, dtype))
    draws.draw_the_rest()  # of layers that the model uses without registering them
    return model


def build_empty(
    cls: type[PretrainedModel],
    config: Any,
    tensors: Mapping[str, Tensor],
    dtype: torch.dtype | None,
    device: Device,
    parallel: ParallelContext,
) -> PretrainedModel:
    """Build a model with room for `tensors`. No weight is drawn, and no memory is touched."""
    target = parallel.device if device is None else torch.device(device)
    if target.type == "meta":
        raise ValueError("The meta device cannot hold weights. Use from_config to build on it.")
    with parallel.as_current(), _parameters_on_meta():
        model = cls(config, parallel=parallel)
    keys = {key: file_keys(model, key, tensors)[0] for key in model.state_dict()}
    stored = {key: name for key, name in keys.items() if name in tensors}
    for name in model.optional_modules:
        if not any(key.startswith(f"{name}.") for key in stored):
            setattr(model, name, None)
    dtype = _checked(dtype or _stored_dtype(model, stored, tensors))
    _place(model, dtype, target, lambda old, t: torch.empty(old.shape, dtype=t, device=target))
    _check_ties(model, stored, tensors)
    return model.eval()


def fill(
    model: PretrainedModel, tensors: Mapping[str, Tensor], reinitialize: Sequence[str] = ()
) -> None:
    """Give each parameter its slices of `tensors`, or else fresh values. A collective."""
    keys = {key: file_keys(model, key, tensors) for key in model.state_dict()}
    ignored = list(model.ignored_keys)
    for name in reinitialize:
        for module in model.get_submodule(name).modules():
            _reset(module, name)
        for key in model.get_submodule(name).state_dict(prefix=f"{name}."):
            ignored += keys.pop(key)
    load_weights(model, tensors, keys.get, ignore=ignored)


def _reset(module: nn.Module, name: str) -> None:
    if callable(reset := getattr(module, "reset_parameters", None)):
        reset()
    elif list(module.parameters(recurse=False)):
        raise ValueError(f"{name} cannot be reinitialised: {type(module)} has no reset_parameters.")


def _stored_dtype(
    model: PretrainedModel, stored: Mapping[str, str], tensors: Mapping[str, Tensor]
) -> torch.dtype:
    """Return the dtype of the file's matrices. Norms and tables are sometimes wider."""
    matrices = [
        stored[key]
        for key, parameter in model.named_parameters()
        if key in stored and parameter.dim() == 2 and not matches(key, model.keep_in_float32)
    ]
    return tensors[matrices[len(matrices) // 2]].dtype if matrices else torch.float32


def _check_ties(model: nn.Module, stored: Mapping[str, str], tensors: Mapping[str, Tensor]) -> None:
    for keys in _aliases(model):
        names = [stored[key] for key in keys if key in stored]
        if not all(torch.equal(tensors[names[0]], tensors[name]) for name in names[1:]):
            raise ValueError(
                f"The config ties {' to '.join(names)}, but their stored values differ. "
                "Pass overrides={'tie_word_embeddings': False}."
            )


def _aliases(model: nn.Module) -> list[list[str]]:
    """Return the keys of each parameter. A tied one has several."""
    keys: dict[int, list[str]] = {}
    for key, parameter in model.named_parameters(remove_duplicate=False):
        keys.setdefault(id(parameter), []).append(key)
    return list(keys.values())


def _checked(dtype: Any) -> torch.dtype:
    if dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise ValueError(
            f"dtype={dtype!r} must be torch.float32, torch.bfloat16, torch.float16 or "
            "torch.float64. Quantised weights are not supported."
        )
    return dtype


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Unlike under `torch.device("meta")`, buffers keep their values, which no file supplies."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, torch.random.fork_rng(devices=[]):
        yield


def _place(
    model: PretrainedModel,
    dtype: torch.dtype,
    device: torch.device,
    make: Callable[[Tensor, torch.dtype], Tensor],
) -> None:
    """Replace each parameter by `make(parameter, its dtype)`, keeping ties, and move buffers."""
    for keys in _aliases(model):
        old = model.get_parameter(keys[0])
        is_kept = matches(keys[0], model.keep_in_float32)
        wanted = torch.promote_types(dtype, torch.float32) if is_kept else dtype
        new = nn.Parameter(make(old, wanted), old.requires_grad)
        for key in keys:
            _assign(model, key, new)
    for key, buffer in list(model.named_buffers(remove_duplicate=False)):
        _assign(model, key, buffer.to(device))


def _assign(model: nn.Module, key: str, tensor: Tensor) -> None:
    owner, _, name = key.rpartition(".")
    setattr(model.get_submodule(owner), name, tensor)
