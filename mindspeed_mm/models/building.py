"""Construct a model with its parameters in their final place. Internal."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from mindspeed_mm.backends.torch_internals import active_fake_mode
from mindspeed_mm.checkpoint.file_keys import EACH, file_keys, literal_key, matches
from mindspeed_mm.checkpoint.files import spec_in
from mindspeed_mm.checkpoint.model_state import ModelState, plain_name
from mindspeed_mm.checkpoint.weights import Rename, load_weights, plan_loading
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.random.deferred import DeferredDraws, deferring

from ._base import ModelBase

M = TypeVar("M", bound=ModelBase)
Device = str | torch.device | None

_AWAITS = "awaits_stored_weights"  # see parallel.materialize


def build_fresh(
    cls: type[M],
    config: Any,
    dtype: torch.dtype | None,
    device: Device,
    parallel: ParallelContext,
) -> M:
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
    cls: type[M],
    config: Any,
    tensors: Mapping[str, Tensor],
    dtype: torch.dtype | None,
    device: Device,
    parallel: ParallelContext,
    reinitialize: Sequence[str] = (),
) -> M:
    """Build a model with room for `tensors`. No weight is drawn, and no memory is touched.

    On the meta device its buffers keep their values, on the host.
    """
    target = parallel.device if device is None else torch.device(device)
    try:
        with parallel.as_current(), _parameters_on_meta():
            model = cls(config, parallel=parallel)
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):
            raise
        raise ValueError(
            f"One weight of {config} is larger than this host's memory. Check the config's sizes."
        ) from None
    keys = {key: literal_key(file_keys(model, key, tensors)[0]) for key in model.state_dict()}
    stored = {key: name for key, name in keys.items() if name in tensors}
    for name in model.optional_modules:
        if not any(key.startswith(f"{name}.") for key in stored):
            setattr(model, name, None)
    fresh = _modules_in(model, reinitialize)
    plan_loading(ModelState(model), tensors, *_places(model, tensors, fresh))
    dtype = _checked(dtype or _stored_dtype(model, stored, tensors))
    home = torch.device("cpu") if target.type == "meta" else target
    _place(model, dtype, home, lambda old, t: torch.empty(old.shape, dtype=t, device=target))
    _check_ties(model, stored, tensors)
    return model.eval()


def fill(model: ModelBase, tensors: Mapping[str, Tensor], reinitialize: Sequence[str] = ()) -> None:
    """Give each parameter its slices of `tensors`, or else fresh values. A collective.

    On the meta device, that is left to `materialize`.
    """
    fresh = _modules_in(model, reinitialize)
    if model.device.type == "meta":
        _put_off(model, tensors, set(fresh))
        return
    for module in fresh:
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    rename, ignored = _places(model, tensors, fresh)
    load_weights(model, tensors, rename, ignore=ignored)


def _put_off(model: ModelBase, tensors: Mapping[str, Tensor], fresh: set[nn.Module]) -> None:
    """Each module notes its own keys in the files, since the user may yet move or untie it."""
    model._stored = tensors
    for module in set(model.modules()) - fresh:
        vars(module)[_AWAITS] = {}
    for aliases in ModelState(model).aliases().values():
        choices = [file_keys(model, key, tensors) for key in aliases]
        stored = max(choices, key=lambda keys: literal_key(keys[0]) in tensors)
        for owner, _, name in (key.rpartition(".") for key in aliases):
            vars(model.get_submodule(owner)).get(_AWAITS, {})[name] = stored


def fill_materialized(model: ModelBase) -> None:
    """Read the weights that `fill` has put off. Modules that were added since keep their own."""
    tensors, model._stored = model._stored, {}
    keys = {
        plain_name(model, f"{prefix}.{name}".lstrip(".")): stored
        for prefix, module in model.named_modules()
        for name, stored in vars(module).pop(_AWAITS, {}).items()
    }
    load_weights(model, tensors, keys.get, ignore=["*"])  # the file was checked when it was opened


def _modules_in(model: ModelBase, names: Sequence[str]) -> list[nn.Module]:
    modules = [(name, module) for name in names for module in model.get_submodule(name).modules()]
    for name, module in modules:
        if not hasattr(module, "reset_parameters") and list(module.parameters(recurse=False)):
            raise ValueError(
                f"{name} cannot be reinitialised: {type(module)} has no reset_parameters."
            )
    return [module for _, module in modules]


def _places(
    model: ModelBase, tensors: Mapping[str, Tensor], fresh: Iterable[nn.Module]
) -> tuple[Rename, list[str]]:
    """Return where the file has each tensor but those of `fresh`, and which keys are not needed."""
    keys = {key: file_keys(model, key, tensors) for key in model.state_dict()}
    ignored, fresh = list(model.ignored_keys), set(fresh)
    for key in [key for key in keys if model.get_submodule(key.rpartition(".")[0]) in fresh]:
        ignored += [literal_key(name, EACH) for name in keys.pop(key)]
    return keys.get, ignored


def _stored_dtype(
    model: ModelBase, stored: Mapping[str, str], tensors: Mapping[str, Tensor]
) -> torch.dtype:
    """Return the dtype of most of the file's matrices. Norms, tables and routers may be wider."""
    dtypes = Counter(
        spec_in(tensors, stored[key]).dtype
        for key, parameter in model.named_parameters()
        if key in stored and parameter.dim() in (2, 3) and not matches(key, model.keep_in_float32)
    )
    return dtypes.most_common(1)[0][0] if dtypes else torch.float32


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
    model: ModelBase,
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
