"""The formats of adapter files.

Those of PEFT and of diffusers both hold PEFT's settings, and the factors by layer.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from mindspeed_mm.checkpoint.files import open_weights
from mindspeed_mm.checkpoint.json_files import read_config

from ._adding import scale_of
from .adapters import Options

DOWN, UP = ".lora_A.weight", ".lora_B.weight"
INNER = ".base_layer"  # PEFT wraps the experts once for each stack, and the first is innermost
PEFT_CONFIG = "adapter_config.json"
_PEFT_STEM, _PEFT_PREFIX = "adapter_model", "base_model.model."
_DIFFUSERS_FILE, _DIFFUSERS_METADATA = "pytorch_lora_weights.safetensors", "lora_adapter_metadata"

_READ = {"r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"}
# The tensors tell what was adapted. The rest is for bookkeeping, or for how training began.
_IMPLIED = {
    *("target_modules", "target_parameters", "exclude_modules"),
    *("layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying", "fan_in_fan_out", "task_type", "inference_mode"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config"),
}
# Any other option must be off. Other initialisations change the base model's weights.
_SUPPORTED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


def unsupported_option(settings: Mapping[str, Any]) -> str | None:
    """Return the first of PEFT's settings that we lack, as `name=value`."""
    for name in sorted(settings.keys() - _READ - _IMPLIED):
        if (value := settings[name]) and value not in _SUPPORTED.get(name, ()):
            return f"{name}={value!r}"
    return None


@dataclass(frozen=True)
class AdapterFile:
    """The tensors, by the original's names, and PEFT's settings. Without those, scales are 1."""

    origin: str
    tensors: Mapping[str, Tensor]
    settings: Mapping[str, Any]

    def __post_init__(self) -> None:
        if option := unsupported_option(self.settings):
            raise ValueError(
                f"{self.origin} has the option {option}, which is not implemented. "
                "Merge that adapter into its model with PEFT, and load the result."
            )

    def options(self, module: str, scale: float, target: str, experts: int = 1) -> Options:
        """Return the options of the factors under `module`, which the settings call `target`."""
        rank = len(self.tensors[module + DOWN]) // experts
        stated = self.stated_options(target, rank)
        if stated.rank != rank:
            raise ValueError(
                f"{self.origin} gives {target} the rank {stated.rank}, but its factors have the "
                f"rank {rank}. Restore the settings that were saved with them."
            )
        return stated._replace(scale=stated.scale * scale)

    def target(self, module: str) -> str:
        """Return what the settings call a matrix: its parameter, if PEFT has adapted it as one."""
        ends = self.settings.get("target_parameters") or ()
        is_parameter = any(f".{module}.weight".endswith(f".{end}") for end in ends)
        return f"{module}.weight" if is_parameter else module

    def stated_options(self, module: str, default_rank: int = 0) -> Options:
        """Return what the settings alone say of a module's adapter."""
        rank = int(self._for(module, "rank_pattern", self.settings.get("r", default_rank)))
        if rank < 1:
            raise ValueError(f"{self.origin} gives {module} the rank {rank}. Give 1 or more.")
        alpha = self._for(module, "alpha_pattern", self.settings.get("lora_alpha", rank))
        own = scale_of(alpha, rank, bool(self.settings.get("use_rslora")))
        return Options(rank, own, self.settings.get("lora_dropout") or 0.0)

    def _for(self, module: str, patterns: str, default: float) -> float:
        """PEFT's patterns are regular expressions for the end of a name."""
        table = self.settings.get(patterns) or {}
        matching = (v for key, v in table.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        value = next(matching, default)
        if type(value) not in (int, float):
            raise ValueError(f"{self.origin} has {value!r} as a rank or an alpha. Give a number.")
        return value


def read_adapter(path: Path) -> AdapterFile:
    """Open a folder of either library, or a file of weights."""
    file = _weights_in(path) if path.is_dir() else path
    tensors = open_weights(file)
    if file.stem == _PEFT_STEM:
        own = {key.removeprefix(_PEFT_PREFIX): tensors[key] for key in tensors}
        return AdapterFile(str(file.parent), own, read_config(file.with_name(PEFT_CONFIG)))
    metadata = {}
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as reader:
            metadata = json.loads((reader.metadata() or {}).get(_DIFFUSERS_METADATA, "{}"))
    if others := {key.partition(".")[0] for key in tensors} & {"text_encoder", "text_encoder_2"}:
        raise ValueError(
            f"{file} also adapts {' and '.join(sorted(others))}, which this model does not hold. "
            "Load it with the pipeline's load_lora_weights."
        )
    # A transformer's own `save_lora_adapter` writes no prefix.
    is_of_pipeline = all(key.startswith("transformer.") for key in tensors)
    return of_component(str(file), tensors, metadata, "transformer" if is_of_pipeline else None)


def of_component(
    origin: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any], prefix: str | None
) -> AdapterFile:
    """Take one model's part of what diffusers stores for a pipeline."""

    def own(values: Mapping[str, Any]) -> dict[str, Any]:
        start = "" if prefix is None else f"{prefix}."
        return {key.removeprefix(start): values[key] for key in values if key.startswith(start)}

    return AdapterFile(origin, own(tensors), own(metadata))


def _weights_in(folder: Path) -> Path:
    names = (f"{_PEFT_STEM}.safetensors", f"{_PEFT_STEM}.bin", _DIFFUSERS_FILE)
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(f"{folder} has none of {', '.join(names)}. Name the adapter's file.")


def files_of(adapter: AdapterFile, library: str) -> dict[str, bytes]:
    """Return the contents of the files that `library` reads, by their names."""
    if library == "diffusers":
        tensors = {f"transformer.{key}": x for key, x in adapter.tensors.items()}
        settings = {f"transformer.{key}": value for key, value in adapter.settings.items()}
        metadata = {"format": "pt", _DIFFUSERS_METADATA: json.dumps(settings)}
        return {_DIFFUSERS_FILE: save(tensors, metadata)}
    tensors = {_PEFT_PREFIX + key: x for key, x in adapter.tensors.items()}
    return {
        f"{_PEFT_STEM}.safetensors": save(tensors, {"format": "pt"}),
        PEFT_CONFIG: f"{json.dumps(adapter.settings, indent=2)}\n".encode(),
    }
