"""Build whichever model a config describes."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mindspeed_mm.checkpoint._files import open_weights, share_opening
from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.parallel.agreement import require_same

from ._base import PretrainedModel
from ._building import build_empty, build_fresh, fill, host_group
from ._config import read_json
from ._registry import model_class
from ._source import locate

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
        device: where the weights go; the context's device if None.
        parallel: the context to bind; the current one if None.
    """
    parallel = parallel or get_parallel_context()
    group = host_group(parallel)
    source = locate(name_or_folder, group, subfolder=subfolder, revision=revision)
    opened: list[tuple[PretrainedModel, Mapping[str, torch.Tensor]]] = []

    def prepare() -> dict[str, str]:
        opened.clear()  # of an attempt that another job's save overtook
        cls, config = _choose(source.config(), architecture, overrides)
        tensors = open_weights(source.weights(cls.library))
        model = build_empty(cls, config, tensors, dtype, device, parallel)
        model.generation_config = source.generation_config()
        if group.rank == 0:  # the rank that writes them again
            model._companions = source.companions()
        opened.append((model, tensors))
        checksum = f"{zlib.crc32(repr(config).encode()):08x}"
        return {"class": cls.__name__, "config's checksum": checksum, "dtype": str(model.dtype)}

    facts = share_opening(group, source.folder, prepare)
    require_same(group, facts, "All ranks must load the same model.")
    model, tensors = opened.pop()
    fill(model, tensors, [reinitialize] if isinstance(reinitialize, str) else reinitialize)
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
        where = {"subfolder": subfolder, "revision": revision}
        values = locate(config, host_group(parallel), **where, weights=False).config()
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
    config = cls.config_class()
    return cls, config.from_dict(config.override(section, overrides or {}))


def _names_a_file(name: str | os.PathLike[str]) -> bool:
    return Path(name).expanduser().is_file() or Path(name).suffix == ".json"


def _values_of(config: Any) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        return read_json(Path(config).expanduser())
    if isinstance(config, Mapping):
        return config
    if hasattr(config, "to_json_string"):  # only the JSON of transformers has plain keys and dtypes
        return json.loads(config.to_json_string(use_diff=False))
    if hasattr(config, "to_dict"):
        return config.to_dict()
    raise TypeError(f"config is a {type(config).__name__}. Pass a dict, a path or a hub name.")
