"""From a config in any form to the class that it describes. Internal."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mindspeed_mm.checkpoint.json_files import read_config
from mindspeed_mm.checkpoint.ranks import host_group
from mindspeed_mm.parallel import ParallelContext

from ._base import ModelBase
from ._config import ModelConfig
from ._source import Hub, find_source
from .registry import spec_for

Architecture = str | type[ModelBase] | None


def resolve_config(
    config: Any,
    parallel: ParallelContext,
    *,
    subfolder: str | None = None,
    revision: str | None = None,
    architecture: Architecture = None,
    overrides: Mapping[str, Any] | None = None,
) -> tuple[Any, Any]:
    """Return the class that `from_config` builds, and its typed config."""
    values: Mapping[str, Any]
    if isinstance(config, str | os.PathLike) and not _names_a_file(config):
        values = find_source(config, host_group(parallel), subfolder, Hub(revision)).config()
    elif subfolder is not None or revision is not None:
        raise ValueError("subfolder= and revision= go with a folder or a hub name. Omit them.")
    else:
        values = values_of(config)
    return choose(values, architecture, overrides)


def choose(
    values: Mapping[str, Any], architecture: Architecture, overrides: Mapping[str, Any] | None
) -> tuple[Any, Any]:
    if not isinstance(architecture, type):
        architecture = spec_for(values, architecture).model_class
    cls = architecture
    section = values.get(cls.config_section, values) if cls.config_section else values
    config_class = cls.config_class()
    foreign = [key for key in config_class.authors_keys if key in section]
    if foreign and section.get("_class_name") != cls.__name__:
        raise in_authors_format(cls, "The config", foreign)
    config = config_class.from_dict(config_class.override(section, overrides or {}))
    if unknown := [key for key in config.unknown_keys() if key in _keys_in(overrides or {})]:
        raise ValueError(
            f"The option {unknown[0]} of overrides is not implemented by {config_class.__name__}. "
            "Check its spelling."
        )
    return cls, config


def in_authors_format(cls: type[ModelBase], what: str, keys: Sequence[str]) -> ValueError:
    return ValueError(
        f"{what} has {', '.join(keys)}, so it is in the format of the model's authors, and "
        f"{cls.__name__} reads that of diffusers. Use the model's diffusers edition, or convert "
        f"it: diffusers.{cls.__name__}.from_single_file(file).save_pretrained(folder)."
    )


def _keys_in(values: Mapping[str, Any]) -> set[str]:
    sections = (each for each in values.values() if isinstance(each, Mapping))
    return set(values).union(*map(_keys_in, sections))


def warn_of_unknown_keys(config: ModelConfig) -> None:
    if unknown := config.unknown_keys():
        warnings.warn(
            f"The config has {', '.join(unknown)}, which the original model does not read, and "
            f"neither does this one. overrides={{{unknown[0]!r}: None}} removes such a key.",
            stacklevel=3,
        )


def _names_a_file(name: str | os.PathLike[str]) -> bool:
    return Path(name).expanduser().is_file() or Path(name).suffix == ".json"


def values_of(config: Any) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        return read_config(Path(config).expanduser())
    if isinstance(config, Mapping):
        return config
    if hasattr(config, "to_json_string"):  # only the JSON of transformers has plain keys and dtypes
        return json.loads(config.to_json_string(use_diff=False))
    if hasattr(config, "to_dict"):
        return config.to_dict()
    raise TypeError(f"config is a {type(config).__name__}. Pass a dict, a path or a hub name.")
