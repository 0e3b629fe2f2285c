"""The recording of a module, which tells whether the module has changed since."""

import json
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from mindspeed_mm.testing.comparing.dtypes import is_coarser, tolerance_for
from mindspeed_mm.testing.comparing.locations import Location
from mindspeed_mm.testing.comparing.messages import listed
from mindspeed_mm.testing.comparing.trace import Dtypes, Trace

from ._files import read_file, write_file
from ._fingerprints import Fingerprint, differing
from ._runs import describe_new_and_gone

_FORMAT = "mindspeed-mm golden module"
_VERSION = "1"  # also stands for the way in which weights and fingerprints are made
_SAME = 1e-14
_ROUNDED = tolerance_for([torch.float32])
_GROWTH = 10  # of a rounding error, which is recorded to one digit

TABLES = Location("buffer", "", "")  # all else that the model reads in a narrower dtype


@dataclass(frozen=True)
class Change:
    headings: list[str]
    complaints: list[str]


@dataclass(frozen=True)
class ModuleRecording:
    fingerprints: dict[Location, Fingerprint]  # of the float64 run
    parameters: dict[str, list[int]]
    settings: dict[str, str]  # the inputs that are no floating-point tensors, and `perturb`
    precision: str  # the coarsest dtype that the float64 run could not avoid
    dtypes: dict[str, dict[str, dict[str, Dtypes]]]  # by the test's dtype, device type and module
    errors: dict[str, dict[str, dict[str, float]]]  # one device's, relative, and by the same keys
    origin: dict[str, str]
    inputs: dict[str, Tensor]  # the floating-point ones, if they are small

    @classmethod
    def load(cls, path: Path) -> "ModuleRecording":
        tensors, origin = read_file(path, _FORMAT, _VERSION)
        try:
            index = json.loads(zlib.decompress(tensors.pop("index").numpy().tobytes()))
            rows = zip(index.pop("sites"), tensors.pop("fingerprints").tolist(), strict=True)
            fingerprints = {
                Location(*location): Fingerprint(shape, row) for (*location, shape), row in rows
            }
            return cls(fingerprints, origin=origin, inputs=tensors, **index)
        except (zlib.error, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged ({error}). Restore or record it again.") from None

    def save(self, path: Path) -> None:
        index = {
            "sites": [[*location, x.shape] for location, x in self.fingerprints.items()],
            "parameters": self.parameters,
            "settings": self.settings,
            "precision": self.precision,
            "dtypes": self.dtypes,
            "errors": self.errors,
        }
        packed = bytearray(zlib.compress(json.dumps(index).encode(), 9))
        numbers = [x.numbers for x in self.fingerprints.values()]
        tensors = {
            "index": torch.frombuffer(packed, dtype=torch.uint8),
            "fingerprints": torch.tensor(numbers, dtype=torch.float64, device="cpu"),
        }
        write_file(path, _FORMAT, _VERSION, tensors | self.inputs, self.origin)

    def change(self, now: "ModuleRecording", trace: Trace) -> Change | None:
        """Say how the float64 run differs from this recording, if it does."""
        if complaints := self._input_complaints(now):
            heading = (
                "The test's inputs have changed, so the model cannot be compared. Draw random "
                "inputs from a generator with a seed of its own."
            )
            return Change([heading], complaints)
        old, new = self.fingerprints, now.fingerprints
        found = differing(new, old, self._tolerance(now))
        # Buffers and the gradients between modules only help to explain a change.
        buffers = [
            str(location) for location in found if location.kind == "buffer" and location != TABLES
        ]
        found = {
            location: text
            for location, text in found.items()
            if location.kind not in ("input", "buffer")
        }
        came = [name for name in now.parameters if name not in self.parameters]
        went = [name for name in self.parameters if name not in now.parameters]
        for ours, theirs, text in ((old, new, "is missing"), (new, old, "is not expected")):
            lone = (
                location for location in ours if location not in theirs and _is_result(location)
            )
            found |= {
                location: f"{location} {text}."
                for location in lone
                if location.member not in came + went
            }
        if not any(map(_is_result, found)):
            recut = _called_differently(old, new)
            found = {
                location: text for location, text in found.items() if location.module not in recut
            }
        failed = [
            location for location in found if _is_result(location) or location.kind == "output"
        ]
        resized = [
            k for k, shape in now.parameters.items() if self.parameters.get(k, shape) != shape
        ]
        if not (failed or came or went or resized):
            return None
        culprit = trace.culprit(found) if failed else None
        headings = [] if culprit is None else [trace.blame(culprit)]
        headings += describe_new_and_gone(came, went)
        for what, names in (("Parameters of another shape", resized), ("Changed buffers", buffers)):
            headings += [f"{what}: {listed(names)}."] if names else []
        shown = dict.fromkeys(([] if culprit is None else [culprit]) + failed)
        return Change(headings, [found[location] for location in shown])

    def dtype_change(self, dtype: str, device: str, trace: Trace) -> Change | None:
        """Say which modules return another dtype than they did, or compute in a coarser one."""
        if not (tables := self.dtypes.get(dtype)):
            known = ", ".join(self.dtypes)
            line = f"The modules' dtypes are recorded for {known}, not for {dtype}."
            # If only some weights were cast, the table of the others' dtype shows which.
            parts = (part for part in dtype.split(" with ") if part in self.dtypes)
            change = next((self.dtype_change(part, device, trace) for part in parts), None)
            change = change or Change([], [])
            return replace(change, headings=[*change.headings, line])
        table = tables.get(device) or tables.get("cpu") or next(iter(tables.values()))
        found = {}
        for module, now in trace.dtypes.items():
            if module not in table:
                continue
            before, name = Dtypes(*table[module]), module or "The model"
            if device not in tables:
                # Autocast and the kernels choose otherwise here, but nothing coarser than any was.
                before = Dtypes(now.returned, Dtypes(*table[""]).computed)
            if now.returned != before.returned:
                found[module] = f"{name} returns {now.returned}, not {before.returned}."
            elif is_coarser(now.computed, before.computed):
                found[module] = f"{name} computes in {now.computed}, not {before.computed}."
        if not found:
            return None
        heading = f"The first module whose dtype differs is {trace.describe(next(iter(found)))}."
        return Change([heading], list(found.values()))

    def error_change(self, now: "Snapshot") -> Change | None:
        """Find a fault in code that float64 does not reach, such as a kernel or a lost upcast."""
        tables = self.errors.get(now.dtype, {})
        before = tables.get(now.device, {})
        if now.device not in tables and now.dtype in ("float16", "bfloat16"):
            before = tables.get("cpu", {})  # in float32, an accelerator may round to TF32
        found = {
            module: f"{module or 'The model'} is {error:.0e} off the float64 run, "
            f"and was {before[module]:.0e} off."
            for module, error in now.errors.items()
            if _GROWTH * before.get(module, 1.0) < min(error, 1.0)
        }
        if not found:
            return None
        first = now.dtype_trace.describe(next(iter(found)))
        headings = [
            f"The first module whose error in {now.dtype} has grown is {first}.",
            f"That is on one {now.device} device. In float64 the model is unchanged.",
        ]
        return Change(headings, list(found.values()))

    def _input_complaints(self, now: "ModuleRecording") -> list[str]:
        old, new = (
            {location: x for location, x in each.fingerprints.items() if location.kind == "input"}
            for each in (self, now)
        )
        return [*differing(new, old, _ROUNDED).values()] + [
            f"{name} is {now.settings.get(name, 'missing')}, "
            f"and was {self.settings.get(name, 'missing')}."
            for name in self.settings | now.settings
            if now.settings.get(name) != self.settings.get(name)
        ]

    def _tolerance(self, now: "ModuleRecording") -> float:
        """Another processor may have rounded a float32 input, buffer or table otherwise."""
        tolerance = tolerance_for([getattr(torch, self.precision)])
        errors = (
            now.fingerprints[location].error(x)
            for location, x in self.fingerprints.items()
            if location.kind in ("input", "buffer") and location in now.fingerprints
        )
        return max(tolerance, _ROUNDED if any(_SAME < e <= _ROUNDED for e in errors) else 0.0)


def _called_differently(
    old: dict[Location, Fingerprint], new: dict[Location, Fingerprint]
) -> set[str]:
    """Return the modules that are now called on other slices, such as tiles of the tokens."""
    before, now = (
        {(location, tuple(x.shape)) for location, x in each.items() if location.kind == "output"}
        for each in (old, new)
    )
    return {location.module for location, _ in before ^ now}


def _is_result(location: Location) -> bool:
    """Say whether this is an output of the model, or a gradient of its inputs or parameters."""
    is_own = not location.module and location.kind in ("output", "input gradient")
    return is_own or location.kind == "parameter gradient"


@dataclass(frozen=True)
class Snapshot:
    """What this run has to compare with a recording."""

    recording: ModuleRecording  # without dtypes and errors
    trace: Trace  # of the float64 run
    notes: list[str]  # what a failure should add
    dtype: str
    device: str
    dtype_trace: Trace
    errors: dict[str, float]  # by module, of the run in `dtype`

    def change(self, recorded: ModuleRecording) -> Change | None:
        return recorded.change(self.recording, self.trace)

    def dtype_change(self, recorded: ModuleRecording) -> Change | None:
        change = recorded.dtype_change(self.dtype, self.device, self.dtype_trace)
        return change or recorded.error_change(self)
