"""A model's tensors, under the names that they have on one device without wrappers. Internal."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mindspeed_mm.parallel.gradients.ddp import SingleProcessDDP
from mindspeed_mm.parallel.parameters.shard import named_shards, require_module
from mindspeed_mm.parallel.parameters.state_dicts import note_loaded
from mindspeed_mm.parallel.parameters.weights import weights_of

from .held import Held
from .messages import listed

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # by torch.compile and by recomputation


class ModelState:
    """A model's state dict, by plain names. Tied weights are one `Held` under several names.

    Attributes:
        settings: the names of those `tensors` that stand for a number, such as an adapter's scale.
            A module lists them in `stored_settings`. They are no part of its state dict, a file
            may lack them, and they are never cast.
        wide: those `tensors` that no file may narrow. A module lists them in `wide_buffers`.
    """

    def __init__(self, model: nn.Module) -> None:
        require_module(model)
        self._model = model
        self._state = model.state_dict(keep_vars=True)  # first, as it makes FSDP2 reshard
        self._keys = {plain_name(model, key): key for key in self._state}
        by_name = {plain_name(model, key): shard for key, shard in named_shards(model).items()}
        # A weight that is tied to a sharded one is sharded, whichever module names it first.
        by_tensor = {id(weight.parameter): weight.shard for weight in weights_of(model)}
        self.tensors: dict[str, Held] = {}
        self.others: dict[str, Any] = {}  # what modules return from `get_extra_state`
        seen: dict[int, Held] = {}
        for name, key in self._keys.items():
            value = self._state[key]
            if isinstance(value, Tensor) and name.rpartition(".")[2] != "_extra_state":
                shard = by_tensor.get(id(value)) or by_name.get(name)
                self.tensors[name] = seen.setdefault(id(value), Held(value, shard))
            else:
                self.others[name] = value
        self.settings = {
            plain_name(model, f"{prefix}.{name}"): (module, name)
            for prefix, module in model.named_modules()
            for name in getattr(type(module), "stored_settings", ())
        }
        wide = {
            id(getattr(module, name))
            for module in model.modules()
            for name in getattr(type(module), "wide_buffers", ())
        }
        self.wide = {held for held in self.tensors.values() if id(held.tensor) in wide}
        for key, place in self.settings.items():
            number = torch.tensor(getattr(*place), dtype=torch.float64, device="cpu")
            self.tensors[key] = Held(number)

    def aliases(self) -> dict[Held, list[str]]:
        """Return each tensor once, with all its names."""
        names: dict[Held, list[str]] = {}
        for name, held in self.tensors.items():
            names.setdefault(held, []).append(name)
        return names

    def untie(self, name: str) -> None:
        """From here on, count a tied tensor as one of its own under this name."""
        self.tensors[name] = replace(self.tensors[name])

    def require_values(self) -> None:
        if on_meta := [name for name, held in self.tensors.items() if held.tensor.is_meta]:
            raise ValueError(
                f"These tensors are on the meta device, and hold no values: {listed(on_meta)}. "
                "Give the model memory first, with parallel.materialize(model)."
            )

    def note_loaded(self) -> None:
        """Record that the shards were taken from full tensors, where no loading hook will."""
        for weight in weights_of(self._model):
            note_loaded(*weight.owners[0], weight.parameter)

    def restore_settings(self) -> None:
        for key, place in self.settings.items():
            setattr(*place, self.tensors[key].tensor.item())

    def finish_loading(self, others: dict[str, Any]) -> None:
        """Hand the state dict, filled in place, to the model, so that its loading hooks run."""
        self._state.update({self._keys[name]: value for name, value in others.items()})
        self._model.load_state_dict(self._state)
        self.restore_settings()


def plain_name(model: nn.Module, key: str) -> str:
    owner: Any = model
    parts = []
    for part in key.split("."):
        in_ddp = part == "module" and isinstance(owner, DistributedDataParallel | SingleProcessDDP)
        if not in_ddp and part not in _WRAPPED:
            parts.append(part)
        owner = getattr(owner, "_modules", {}).get(part)
    return ".".join(parts)
