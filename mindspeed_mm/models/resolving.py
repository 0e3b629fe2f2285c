"""Build whichever model a config describes."""

from __future__ import annotations

import json
import os
import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mindspeed_mm.checkpoint.file_keys import matches
from mindspeed_mm.checkpoint.files import open_together, open_weights
from mindspeed_mm.checkpoint.json_files import read_config
from mindspeed_mm.checkpoint.ranks import host_group
from mindspeed_mm.checkpoint.weight_files import WeightNames, find_weights
from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.parallel.mesh.agreement import require_same

from ._config import ModelConfig
from ._pretrained import PretrainedModel
from ._source import Hub, find_source
from .building import build_empty, build_fresh, fill
from .common.lora import load_adapter
from .registry import model_class

Architecture = str | type[PretrainedModel] | None


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    dtype: torch.dtype | None = None,
    *,
    subfolder: str | None = None,
    revision: str | None = None,
    architecture: Architecture = None,
    overrides: Mapping[str, Any] | None = None,
    reinitialize: Sequence[str] = (),
    adapter: bool | None = None,
    variant: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool | None = None,
    torch_dtype: torch.dtype | None = None,
    quantization_config: None = None,
    device: str | torch.device | None = None,
    parallel: ParallelContext | None = None,
) -> PretrainedModel:
    """Load a model of transformers or diffusers, in eval mode. All ranks must call this.

    Each rank reads just its own slices, and an error on one rank is raised on all.

    Args:
        name_or_folder: a name on the Hugging Face Hub, or a folder that `save_pretrained` wrote.
        dtype: that of the parameters. None keeps the file's.
        subfolder: where the model lies. By default at the top or, in a pipeline, in "transformer".
        revision: a branch, tag or commit on the hub.
        architecture: the class to build, or its name, if not the one that the config names.
        overrides: options to change in the config, such as {"attention_dropout": 0.1}.
        reinitialize: submodules that get fresh weights, such as a classifier for other labels.
        adapter: whether to load a PEFT adapter that lies beside the weights. None warns of one.
        variant: which files to read, such as "fp16" for "model.fp16.safetensors".
        token, cache_dir, local_files_only: for a name on the hub, as in transformers.
        torch_dtype: diffusers' name for `dtype`.
        quantization_config: must be None, which is what diffusers' training scripts pass.
        device: where the weights go; the context's device if None. With "meta", nothing is read
            until `parallel.materialize(model)`, which may follow `parallel.fully_shard(model)`.
        parallel: the context to bind; the current one if None.
    """
    parallel = parallel or get_parallel_context()
    group = host_group(parallel)
    fresh = [reinitialize] if isinstance(reinitialize, str) else reinitialize
    if None not in (dtype, torch_dtype) and dtype != torch_dtype:
        raise ValueError(f"dtype={dtype} and torch_dtype={torch_dtype} differ. Give one of them.")
    dtype = dtype or torch_dtype
    if quantization_config is not None:
        raise ValueError("Quantised weights are not supported. Leave out quantization_config.")
    if adapter and str(device) == "meta":
        raise ValueError("adapter=True needs weights. Call load_adapter after materialize instead.")

    def weight_names(values: Mapping[str, Any]) -> WeightNames:
        return WeightNames(_choose(values, architecture, overrides)[0].library, variant)

    hub = Hub(revision, token, cache_dir, local_files_only)
    source = find_source(name_or_folder, group, subfolder, hub, weight_names)
    opened: list[tuple[PretrainedModel, Mapping[str, torch.Tensor]]] = []

    def prepare() -> dict[str, str]:
        opened.clear()  # of an attempt that another job's save overtook
        cls, config = _choose(source.config(), architecture, overrides)
        tensors = open_weights(find_weights(source.folder, WeightNames(cls.library, variant)))
        if foreign := [key for key in tensors if matches(key, config.authors_weights)]:
            raise _in_authors_format(cls, "The file of weights", foreign)
        model = build_empty(cls, config, tensors, dtype, device, parallel, fresh)
        model.generation_config = source.generation_config()
        if group.rank == 0:  # the rank that writes them again
            model._companions = source.companions()
        model._origin = str(name_or_folder), cls.__name__
        opened.append((model, tensors))
        checksum = f"{zlib.crc32(repr(config).encode()):08x}"
        return {"class": cls.__name__, "config's checksum": checksum, "dtype": str(model.dtype)}

    facts = open_together(group, source.folder, prepare)
    require_same(group, facts, "All ranks must load the same model.")
    model, tensors = opened.pop()
    fill(model, tensors, fresh)
    _warn_of_unknown_keys(model.config)
    if adapter:
        load_adapter(model, source.folder)
    elif adapter is None and source.has_adapter():
        warnings.warn(
            f"{name_or_folder} also holds a PEFT adapter, and only the base model was loaded. Pass "
            "adapter=True to load both, or adapter=False.",
            stacklevel=2,
        )
    if subfolder is None and source.has_second_transformer():
        warnings.warn(
            f"{name_or_folder} has two transformers, and only the first was loaded. Pass "
            "subfolder='transformer' for that one, and subfolder='transformer_2' for the other.",
            stacklevel=2,
        )
    return model


def from_config(
    config: Any,
    dtype: torch.dtype | None = None,
    *,
    subfolder: str | None = None,
    revision: str | None = None,
    architecture: Architecture = None,
    overrides: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    parallel: ParallelContext | None = None,
) -> PretrainedModel:
    """Build a model with fresh weights, which one seed makes the same in every layout.

    With `device="meta"`, or under `FakeTensorMode`, nothing is allocated. Other arguments are
    those of `from_pretrained`.

    Args:
        config: a dict, an object with `to_dict`, a JSON file, a folder or a name on the hub.
        dtype: that of the parameters; the context's `params_dtype` if None.
    """
    parallel = parallel or get_parallel_context()
    choices: dict[str, Any] = {"architecture": architecture, "overrides": overrides}
    cls, typed = resolve_config(config, parallel, subfolder=subfolder, revision=revision, **choices)
    _warn_of_unknown_keys(typed)
    return build_fresh(cls, typed, dtype, device, parallel)


def resolve_config(
    config: Any,
    parallel: ParallelContext,
    *,
    subfolder: str | None = None,
    revision: str | None = None,
    architecture: Architecture = None,
    overrides: Mapping[str, Any] | None = None,
) -> tuple[type[PretrainedModel], Any]:
    """Return the class that `from_config` builds, and its typed config."""
    values: Mapping[str, Any]
    if isinstance(config, str | os.PathLike) and not _names_a_file(config):
        values = find_source(config, host_group(parallel), subfolder, Hub(revision)).config()
    elif subfolder is not None or revision is not None:
        raise ValueError("subfolder= and revision= go with a folder or a hub name. Omit them.")
    else:
        values = _values_of(config)
    return _choose(values, architecture, overrides)


def from_transformers(
    model: nn.Module,
    dtype: torch.dtype | None = None,
    *,
    device: str | torch.device | None = None,
    parallel: ParallelContext | None = None,
) -> PretrainedModel:
    """Copy this rank's share of a transformers or diffusers model. The original stays as it is."""
    if isinstance(model, PretrainedModel) or not hasattr(model, "config"):
        raise TypeError(f"Pass a model of transformers or diffusers, not this {type(model)}.")
    cls, config = _choose(_values_of(model.config), type(model).__name__, None)
    parallel = parallel or get_parallel_context()
    tensors = model.state_dict()
    ours = build_empty(cls, config, tensors, dtype, device, parallel)
    fill(ours, tensors)
    if (generation := getattr(model, "generation_config", None)) is not None:
        ours.generation_config = json.loads(generation.to_json_string())
    return ours.train(model.training)


def _choose(
    values: Mapping[str, Any], architecture: Architecture, overrides: Mapping[str, Any] | None
) -> tuple[type[PretrainedModel], Any]:
    cls = architecture if isinstance(architecture, type) else model_class(values, architecture)
    section = values.get(cls.config_section, values) if cls.config_section else values
    config_class = cls.config_class()
    foreign = [key for key in config_class.authors_keys if key in section]
    if foreign and section.get("_class_name") != cls.__name__:
        raise _in_authors_format(cls, "The config", foreign)
    config = config_class.from_dict(config_class.override(section, overrides or {}))
    if unknown := [key for key in config.unknown_keys() if key in _keys_in(overrides or {})]:
        raise ValueError(
            f"The option {unknown[0]} of overrides is not implemented by {config_class.__name__}. "
            "Check its spelling."
        )
    return cls, config


def _in_authors_format(cls: type[PretrainedModel], what: str, keys: Sequence[str]) -> ValueError:
    return ValueError(
        f"{what} has {', '.join(keys)}, so it is in the format of the model's authors, and "
        f"{cls.__name__} reads that of diffusers. Use the model's diffusers edition, or convert "
        f"it: diffusers.{cls.__name__}.from_single_file(file).save_pretrained(folder)."
    )


def _keys_in(values: Mapping[str, Any]) -> set[str]:
    sections = (each for each in values.values() if isinstance(each, Mapping))
    return set(values).union(*map(_keys_in, sections))


def _warn_of_unknown_keys(config: ModelConfig) -> None:
    if unknown := config.unknown_keys():
        warnings.warn(
            f"The config has {', '.join(unknown)}, which the original model does not read, and "
            f"neither does this one. overrides={{{unknown[0]!r}: None}} removes such a key.",
            stacklevel=3,
        )


def _names_a_file(name: str | os.PathLike[str]) -> bool:
    return Path(name).expanduser().is_file() or Path(name).suffix == ".json"


def _values_of(config: Any) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        return read_config(Path(config).expanduser())
    if isinstance(config, Mapping):
        return config
    if hasattr(config, "to_json_string"):  # only the JSON of transformers has plain keys and dtypes
        return json.loads(config.to_json_string(use_diff=False))
    if hasattr(config, "to_dict"):
        return config.to_dict()
    raise TypeError(f"config is a {type(config).__name__}. Pass a dict, a path or a hub name.")
