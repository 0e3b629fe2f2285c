"""Write a model as a folder that transformers or diffusers loads."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mindspeed_mm.checkpoint import export
from mindspeed_mm.checkpoint._files import replacing, write_durably
from mindspeed_mm.checkpoint._model import ModelState
from mindspeed_mm.models.common.lora import merged_weight
from mindspeed_mm.parallel.agreement import share

from ._keys import file_keys
from ._registry import ARCHITECTURES, model_type_of
from ._source import CONFIG, GENERATION_CONFIG, WEIGHT_STEMS

if TYPE_CHECKING:
    from ._base import PretrainedModel


def save_pretrained(model: PretrainedModel, folder: Path, dtype: torch.dtype | None) -> None:
    stem, group = WEIGHT_STEMS[model.library], model.parallel.groups.stage_host
    files = dict(model._companions)
    if model.generation_config is not None:
        files[GENERATION_CONFIG] = _as_file(model.generation_config)
    files[CONFIG] = _as_file(_config_of(model, dtype or model.dtype))

    def rename(key: str) -> Sequence[str]:
        return () if ".adapter." in key else file_keys(model, key)

    export(folder / f"{stem}.safetensors", model, dtype=dtype, rename=rename, amend=_merges(model))

    def write_the_rest() -> None:
        if group.rank > 0:
            return
        # diffusers would prefer the index of an earlier save to the new weights.
        (folder / f"{stem}.safetensors.index.json").unlink(missing_ok=True)
        for stale in folder.glob(f"{stem}-?????-of-?????.safetensors"):
            stale.unlink()
        for name, content in files.items():
            with replacing(folder / name) as file:
                write_durably(file, [content])

    share(group, write_the_rest)


def _merges(model: PretrainedModel) -> dict[str, Callable[[Tensor], Tensor]]:
    """Return what adds each LoRA adapter to the whole weight of its layer. A collective."""
    state = ModelState(model)
    aliases = state.aliases()
    merges: dict[str, Callable[[Tensor], Tensor]] = {}
    for layer in (key.removesuffix(".adapter.up") for key in state.tensors if ".adapter.up" in key):
        if len(names := aliases[state.tensors[f"{layer}.weight"]]) > 1:
            raise ValueError(
                f"{' and '.join(names)} are tied, so the adapter of {layer} cannot be merged into "
                "one alone. Give it a copy of its own first, or leave it out of the targets."
            )
        up, down = (state.tensors[f"{layer}.adapter.{name}"].gather() for name in ("up", "down"))
        scale: Any = model.get_submodule(f"{layer}.adapter").scale
        merges[f"{layer}.weight"] = partial(merged_weight, up=up, down=down, scale=scale)
    return merges


def _as_file(values: dict[str, Any]) -> bytes:
    return f"{json.dumps(values, indent=2)}\n".encode()


def _config_of(model: PretrainedModel, dtype: torch.dtype) -> dict[str, Any]:
    # FSDP and users make subclasses, whose names neither library knows.
    names = [cls.__name__ for cls in type(model).__mro__]
    architecture = next((name for name in names if name in ARCHITECTURES), names[0])
    values = model.config.to_dict()
    if model.library == "diffusers":
        return values | {"_class_name": architecture}
    _set_dtype(values, str(dtype).removeprefix("torch."))
    model_type = model_type_of(architecture) or values.get("model_type")
    return values | {"architectures": [architecture], "model_type": model_type}


def _set_dtype(values: dict[str, Any], dtype: str) -> None:
    """transformers loads each tower in the dtype that its section of the config names."""
    values["dtype"] = dtype
    if "torch_dtype" in values:
        values["torch_dtype"] = dtype
    for section in values.values():
        if isinstance(section, dict) and section.keys() & {"dtype", "torch_dtype"}:
            _set_dtype(section, dtype)
