"""What the `golden` fixture returns."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from mindspeed_mm.testing.comparing.module_call import Inputs, Key, ShardDim
from mindspeed_mm.testing.comparing.nested import named_tensors
from mindspeed_mm.testing.comparing.tensors import assert_no_complaints
from mindspeed_mm.testing.ranks.caller import in_caller

from ._files import describe_file, missing_file, unreadable
from ._module_check import check_module
from ._recording_file import RecordingFile
from ._runs import Case
from ._update_log import LogEntry, digest, is_unrecorded, locked_entry
from .recording import Recording, floating_dtypes, source_of


@dataclass(frozen=True)
class Golden:
    """Compares outputs with recorded ones. It can be pickled, so ranks can call it too."""

    folder: Path
    test: str
    update_log: Path | None  # under --update-golden, a folder that notes what this run has recorded
    monkeypatch: Any = None  # the test's, if it has one

    def __reduce__(self) -> tuple:
        """On a rank, `module` starts no ranks that would need the patches."""
        return Golden, (self.folder, self.test, self.update_log)

    def __call__(
        self,
        output: object,
        name: str | None = None,
        *,
        reference: Callable[[], object] | None = None,
        sample: int | None = None,
        tolerance: float | None = None,
    ) -> None:
        """Fail unless `output` matches its recording, which only `--update-golden` writes.

        Args:
            output: a full tensor, or tuples, lists and dicts of them.
            name: by default the test's, with its parameters. Tests of one file that give the
                same name share a recording, as one test in several layouts should.
            reference: computes what to record instead of `output`. Called only when recording.
            sample: record just this many elements of each tensor.
            tolerance: the allowed error, relative to an element's size plus its tensor's root
                mean square. By default one that suits the coarser of the two dtypes.
        """
        __tracebackhide__ = True
        if sample is not None and sample < 1:
            raise ValueError(f"sample must be at least 1, got {sample}.")
        outputs = _tensors_in(output)
        path = self.folder / f"{_file_name(name or self.test)}.safetensors"
        # Files are left to pytest's process: a rank may be on another host.
        if self.update_log is not None:
            is_open = in_caller(is_unrecorded, self.update_log, path)
            new = self._record(outputs, reference, sample) if is_open else None
            copies = {key: x.detach().to("cpu", copy=True) for key, x in outputs.items()}
            in_caller(self._update, path, new, copies, tolerance)
        if (recording := in_caller(_load, path)) is None:
            raise AssertionError(missing_file(path))
        heading = f"The output differs from {describe_file(path, recording.origin)}."
        assert_no_complaints(heading, recording.differences(outputs, tolerance))
        if coarser := recording.coarser(self.test, outputs):
            output_name, dtype = next(iter(coarser.items()))
            warnings.warn(
                f"{output_name} is {dtype}, but was {recording.dtypes_of(self.test)[output_name]} "
                f"when {path} was recorded, so the test has become less sharp. Look for a stray "
                "cast or autocast. If it is meant, run `pytest --update-golden`.",
                stacklevel=2,
            )

    def module(
        self,
        build: Callable[[], nn.Module],
        inputs: Inputs,
        sequence_dims: int | Mapping[Key, ShardDim] | None = None,
        *,
        name: str | None = None,
        output_dims: ShardDim | list[ShardDim] | Literal["same"] = "same",
        constants: Collection[Key] = (),
        dtype: torch.dtype | None = None,
        keep_dtype: Collection[Key] = (),
        perturb: float = 0.0,
        tolerance: float | None = None,
        **layout: Any,
    ) -> Any:
        """Fail if a module has changed, or if a layout does not compute it; and say where.

        First the module runs in float64 on the CPU, against its recording. Then it runs in `dtype`
        and in the layout, against that float64 run. Its parameters are drawn from their names.
        Without a layout it runs in the current context, or else on one device. It returns the
        full output, on the CPU.

        Args:
            name: of the recording, by default the test's. Tests of one file that give the same
                name share it, also if their layouts and dtypes differ.
            tolerance: the relative error that the layout may have, in place of a multiple of one
                device's own. The comparison with the recording stays as sharp as it is.

        The other arguments are those of `assert_matches_one_device`.
        """
        __tracebackhide__ = True
        case = Case.of(
            build,
            inputs,
            sequence_dims,
            output_dims,
            layout,
            constants=constants,
            dtype=dtype,
            keep_dtype=keep_dtype,
            perturb=perturb,
            tolerance=tolerance,
        )
        path = self.folder / f"{_file_name(name or self.test)}.module.safetensors"
        return check_module(
            case, RecordingFile(path, self.test, self.update_log), layout, self.monkeypatch
        )

    def _update(
        self, path: Path, new: Recording | None, outputs: dict[str, Tensor], tolerance: float | None
    ) -> None:
        assert self.update_log is not None
        with locked_entry(self.update_log, path) as entry:
            if new is not None and entry.claim("values", self.test):
                _update_values(entry, new, outputs, tolerance)
            self._update_dtypes(entry, outputs)

    def _update_dtypes(self, entry: LogEntry, outputs: dict[str, Tensor]) -> None:
        path = Path(entry.path)
        recording = Recording.load(path)
        known, coarser = recording.dtypes_of(self.test), recording.coarser(self.test, outputs)
        dtypes = floating_dtypes(outputs) | known | coarser
        if coarser or (entry.change and dtypes != known):
            replace(recording, dtypes=recording.dtypes | {self.test: dtypes}).save(path)
            entry.note("The output's dtype has changed.")

    def _record(
        self, outputs: dict[str, Tensor], reference: Callable[[], object] | None, sample: int | None
    ) -> Recording:
        if reference is None:
            return Recording.of(outputs, source_of(self.test), sample)
        function = getattr(reference, "func", reference)  # see through functools.partial
        source = f"{getattr(function, '__name__', 'the reference')}() in {self.test}"
        return Recording.of(_tensors_in(reference()), source, sample)


def _load(path: Path) -> Recording | None:
    return Recording.load(path) if path.exists() else None


def _update_values(
    entry: LogEntry, new: Recording, outputs: dict[str, Tensor], tolerance: float | None
) -> None:
    path = Path(entry.path)
    if (change := unreadable(path, Recording.load)) is None:
        old = Recording.load(path)
        if old.is_like(new) and not any(d.complaint for d in old.differences(outputs, tolerance)):
            return
        change = "The output has changed."
    new.save(path)
    entry.note(change)


def _tensors_in(output: object) -> dict[str, Tensor]:
    if tensors := named_tensors(output, "output"):
        return tensors
    raise ValueError(f"golden() compares tensors, and found none in this {type(output).__name__}.")


def _file_name(name: str) -> str:
    """Make a name safe for any file system, without letting two names collide."""
    safe = re.sub(r"[^\w.,=\[\]-]", "_", name)[:100]
    return name if safe == name else f"{safe}-{digest(name)[:8]}"
