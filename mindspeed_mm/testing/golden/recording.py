"""The recorded outputs that `golden(output)` compares with. Internal."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from mindspeed_mm.testing.comparing.dtypes import dtype_name, is_coarser, tolerance_for
from mindspeed_mm.testing.comparing.tensors import Difference, compare, compare_names

from ._files import origin_of, read_file, write_file

_FORMAT = "mindspeed-mm golden output"
_VERSION = "1"
_POSITIONS = ":positions"  # the suffix of the flat indices of a tensor that is only sampled


def source_of(test: str) -> str:
    return f"the output of {test}"


@dataclass(frozen=True)
class Recording:
    tensors: dict[str, Tensor]
    shapes: dict[str, list[int]]
    origin: dict[str, str]
    # By test and output. A reference, or another test that shares the file, may be finer.
    dtypes: dict[str, dict[str, str]] = field(default_factory=dict)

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
        origin = origin_of(source, ", ".join(sorted({x.device.type for x in outputs.values()})))
        return cls(tensors, {name: list(output.shape) for name, output in outputs.items()}, origin)

    @classmethod
    def load(cls, path: Path) -> "Recording":
        tensors, metadata = read_file(path, _FORMAT, _VERSION)
        shapes, dtypes = metadata.pop("shapes"), metadata.pop("dtypes", "{}")
        return cls(tensors, json.loads(shapes), metadata, json.loads(dtypes))

    def save(self, path: Path) -> None:
        header = {"shapes": json.dumps(self.shapes), "dtypes": json.dumps(self.dtypes)}
        write_file(path, _FORMAT, _VERSION, self.tensors, header | self.origin)

    def is_like(self, other: "Recording") -> bool:
        """Say whether both hold the same elements in the same dtypes, apart from rounding."""
        return (
            self.shapes == other.shapes
            and self.tensors.keys() == other.tensors.keys()
            and all(x.dtype == other.tensors[name].dtype for name, x in self.tensors.items())
            and not any(
                compare(name, x, other.tensors[name], tolerance_for([x.dtype])).complaint
                for name, x in self.tensors.items()
            )
        )

    def dtypes_of(self, test: str) -> dict[str, str]:
        """Return the dtypes that a test's outputs had when they were recorded, where known."""
        own = self.tensors if self.origin.get("source") == source_of(test) else {}
        return floating_dtypes(own) | self.dtypes.get(test, {})

    def coarser(self, test: str, outputs: Mapping[str, Tensor]) -> dict[str, str]:
        """Return the dtypes of those outputs that have become coarser."""
        before, now = self.dtypes_of(test), floating_dtypes(outputs)
        return {name: d for name, d in now.items() if is_coarser(d, before.get(name, d))}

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


def floating_dtypes(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: dtype_name(x.dtype) for name, x in tensors.items() if x.is_floating_point()}
