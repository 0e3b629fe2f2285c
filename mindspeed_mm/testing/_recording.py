"""The file format of golden outputs: safetensors, with their origin in the metadata."""

import datetime
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mindspeed_mm import __version__

from ._compare import Difference, compare, compare_names, tolerance_for

_FORMAT = "mindspeed-mm golden output"
_VERSION = "1"
_POSITIONS = ":positions"  # the suffix of the flat indices of a tensor that is only sampled


@dataclass(frozen=True)
class Recording:
    tensors: dict[str, Tensor]
    shapes: dict[str, list[int]]
    origin: dict[str, str]

    @classmethod
    def of(cls, outputs: Mapping[str, Tensor], source: str, sample: int | None) -> "Recording":
        """Keep all of each output, or a fixed random choice of `sample` of its elements."""
        tensors = {}
        for name, output in outputs.items():
            tensors[name] = output.detach().cpu().clone(memory_format=torch.contiguous_format)
            if sample is not None and sample < output.numel():
                order = torch.randperm(output.numel(), generator=torch.Generator().manual_seed(0))
                tensors[name + _POSITIONS] = positions = order[:sample].sort().values
                tensors[name] = tensors[name].flatten()[positions]
        origin = {
            "source": source,
            "device": ", ".join(sorted({output.device.type for output in outputs.values()})),
            "torch": str(torch.__version__),
            "mindspeed_mm": __version__,
            "date": datetime.date.today().isoformat(),
        }
        return cls(tensors, {name: list(output.shape) for name, output in outputs.items()}, origin)

    @classmethod
    def load(cls, path: Path) -> "Recording":
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged ({error}). Restore or record it again.") from None
        if metadata.pop("format", None) != _FORMAT:
            raise ValueError(f"{path} is not a golden output. Record one with --update-golden.")
        if (version := metadata.pop("version", None)) != _VERSION:
            raise ValueError(
                f"{path} has format version {version}, but mindspeed-mm {__version__} reads "
                f"version {_VERSION}. Upgrade it, or record the output again."
            )
        return cls(tensors, json.loads(metadata.pop("shapes")), metadata)

    def save(self, path: Path) -> None:
        header = {"format": _FORMAT, "version": _VERSION, "shapes": json.dumps(self.shapes)}
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".tmp")
        unfinished.write_bytes(save(self.tensors, header | self.origin))
        unfinished.replace(path)

    def differences(
        self, outputs: Mapping[str, Tensor], tolerance: float | None = None
    ) -> list[Difference]:
        shared = [name for name in self.shapes if name in outputs]
        found = [self._compare(name, outputs[name], tolerance) for name in shared]
        return compare_names(outputs, self.shapes) + found

    def _compare(self, name: str, actual: Tensor, tolerance: float | None) -> Difference:
        if (shape := list(actual.shape)) != self.shapes[name]:
            return Difference(torch.inf, f"{name} has shape {shape}, not {self.shapes[name]}.")
        expected = self.tensors[name]
        if tolerance is None:
            tolerance = tolerance_for([actual.dtype, expected.dtype])
        positions = self.tensors.get(name + _POSITIONS)
        return compare(name, actual, expected, tolerance, positions=positions)
