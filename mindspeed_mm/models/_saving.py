"""Write a model as a folder that transformers or diffusers loads."""

from __future__ import annotations

import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from mindspeed_mm.checkpoint.atomic_writes import replacing, write_durably
from mindspeed_mm.checkpoint.file_keys import file_keys
from mindspeed_mm.checkpoint.messages import listed
from mindspeed_mm.checkpoint.model_state import ModelState
from mindspeed_mm.checkpoint.safetensors_format import Spec
from mindspeed_mm.checkpoint.weight_files import WeightNames
from mindspeed_mm.checkpoint.writing import write_weights
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.mesh.agreement import gather_results

from ._base import ModelBase
from ._source import CONFIG, GENERATION_CONFIG
from .building import build_fresh
from .common.lora.merging import claim_for_merged, merges
from .registry import spec_of

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_UNITS |= {"KI": 2**10, "MI": 2**20, "GI": 2**30, "TI": 2**40}
_TIE = "tie_word_embeddings"


def save_pretrained(
    model: ModelBase,
    folder: Path,
    dtype: torch.dtype | None,
    variant: str | None,
    max_shard_size: int | str | None,
) -> None:
    names, most = WeightNames(model.library, variant), _bytes(max_shard_size)
    state, group = ModelState(model), model.parallel.groups.stage_host
    gather_results(group, lambda: claim_for_merged(model, folder))
    changes = merges(model)
    for name in changes:  # an adapter on a tied head changes the head alone
        state.untie(name)
    config = _config_of(model, dtype or model.dtype)
    is_tied = any(len(aliases) > 1 for aliases in state.aliases().values())
    if "lm_head.weight" in state.tensors and not is_tied:
        _untie(config)
    files = dict(model._companions)
    if model.generation_config is not None:
        files[GENERATION_CONFIG] = _as_file(model.generation_config)
    files[CONFIG] = _as_file(config)
    file_of: dict[str, str] = {}

    def rename(key: str) -> Sequence[str]:
        return () if ".adapter." in key else file_keys(model, key)

    def choose_files(specs: Mapping[str, Spec]) -> dict[str, Path]:
        sizes = {key: math.prod(spec.shape) * spec.dtype.itemsize for key, spec in specs.items()}
        numbers = _shard_numbers(sizes, most)
        count = max(numbers.values())
        file_of.update({key: names.shard(number, count) for key, number in numbers.items()})
        if count > 1:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": file_of}
            files[names.index] = _as_file(index)
        return {key: folder / name for key, name in file_of.items()}

    write_weights(model.parallel, state, choose_files, dtype, rename, changes)

    def write_the_rest() -> None:
        if group.rank > 0:
            return
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            with replacing(folder / name) as file:
                write_durably(file, [content])
        # Either library could prefer the weights of an earlier save.
        for pattern in (names.index, names.single, names.any_shard):
            for stale in folder.glob(pattern):
                if stale.name not in (*file_of.values(), *files):
                    stale.unlink()

    gather_results(group, write_the_rest)
    _warn_of_other_shapes(model, state, config)


def _warn_of_other_shapes(model: ModelBase, state: ModelState, config: dict[str, Any]) -> None:
    """A user may have replaced a module. Only a registered class is known to follow its config."""
    cls = _own_class(model)
    if (spec := spec_of(cls)) is None or spec.model_class is not cls:
        return
    typed = cls.config_class().from_dict(config)
    described = build_fresh(cls, typed, model.dtype, "meta", ParallelContext.single_device())
    if others := [
        f"{key} is {list(state.tensors[key].shape)} and not {list(x.shape)}"
        for key, x in described.named_parameters()
        if key in state.tensors and state.tensors[key].shape != x.shape
    ]:
        warnings.warn(
            f"The saved config does not describe the saved weights: {listed(others)}. Build the "
            "model with overrides= and reinitialize=, instead of replacing its modules.",
            stacklevel=4,
        )


def _own_class(model: ModelBase) -> Any:
    return next(cls for cls in type(model).__mro__ if not cls.__name__.startswith("FSDP"))


def _bytes(size: int | str | None) -> float:
    if size is None:
        return math.inf
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT]I?)B)?", str(size).upper())
    if not match or not float(match[1]):
        raise ValueError(f"max_shard_size={size!r} must be a number of bytes, or like '5GB'.")
    return float(match[1]) * _UNITS[match[2] or ""]


def _shard_numbers(sizes: Mapping[str, int], most: float) -> dict[str, int]:
    """Number the files from 1. A tensor of more than `most` bytes gets one to itself."""
    numbers, number, filled = {}, 1, 0
    for key, size in sizes.items():
        if filled and filled + size > most:
            number, filled = number + 1, 0
        numbers[key], filled = number, filled + size
    return numbers


def _untie(values: dict[str, Any]) -> None:
    """transformers would drop the stored head of a model whose config still ties it."""
    for section in (values, values.get("text_config")):
        if isinstance(section, dict) and section.get(_TIE):
            section[_TIE] = False


def _as_file(values: dict[str, Any]) -> bytes:
    return f"{json.dumps(values, indent=2)}\n".encode()


def _config_of(model: ModelBase, dtype: torch.dtype) -> dict[str, Any]:
    # FSDP and users make subclasses, whose names neither library knows.
    spec = spec_of(type(model))
    architecture = _own_class(model).__name__ if spec is None else spec.name
    values = model._describing_config()
    if model.library == "diffusers":
        return values | {"_class_name": architecture}
    _set_dtype(values, str(dtype).removeprefix("torch."))
    model_type = (spec and spec.model_type) or values.get("model_type")
    return values | {"architectures": [architecture], "model_type": model_type}


def _set_dtype(values: dict[str, Any], dtype: str) -> None:
    """transformers loads each tower in the dtype that its section of the config names."""
    values["dtype"] = dtype
    if "torch_dtype" in values:
        values["torch_dtype"] = dtype
    for section in values.values():
        if isinstance(section, dict) and section.keys() & {"dtype", "torch_dtype"}:
            _set_dtype(section, dtype)
