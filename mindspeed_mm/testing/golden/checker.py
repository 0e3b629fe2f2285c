"""What the `golden` fixture returns. Internal."""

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
    """Compares results with recordings. The `golden` fixture returns one for each test.

    Call it to check outputs, or use its `module` method to check a module. It can be pickled, so
    a function that runs on the ranks can use it too.
    """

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

        It involves no collective, so any rank may call it alone.

        Args:
            output: a full tensor, or tuples, lists and dicts of them. Gather a sharded one first.
            name: the recording's name. The default is the test's, with its parameters. Tests of
                one file that give the same name share a recording, as one test in several layouts
                should.
            reference: a function of no arguments that computes what to record instead of `output`.
                It is called only when recording.
            sample: record only this many elements of each tensor, to keep the file small.
            tolerance: the allowed error, relative to an element's size plus its tensor's root mean
                square. The default suits the coarser of the output's and the recording's dtype.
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
        """Fail if a module has changed since its recording, or if a layout computes it wrongly.

        First the module runs in float64 on the CPU, and is compared with its recording. Then it
        runs in `dtype` and in the layout, and is compared with that float64 run. Both steps cover
        the outputs and all gradients. The parameters are filled with random values that depend on
        their names alone, so the recording holds no weights.

        Give a layout, such as `tp=2, cp=4`, and the ranks are started for you. Without one, it runs
        in the current context, whose ranks must all call it, or else on one device.

        Args:
            build: a function of no arguments that returns a new module. It is called several
                times, each time with the right context current.
            inputs: the full inputs, the same on every rank: a tensor, a tuple of arguments, or a
                dict by keyword or position. They are sharded for you.
            sequence_dims: the inputs that the module takes sharded, each with its sequence dim.
                With `{"x": 0}`, a full `[s, b, d]` arrives as `parallel.split_sequence(x, 0)`
                returns it. `{"table": (0, "cp")}` shards over CP alone, to `[s/cp, ...]`. A number
                is the dim of the first input. All other inputs are replicated.
            name: the recording's name. The default is the test's. Tests of one file that give the
                same name share the recording, even if their layouts and dtypes differ.
            output_dims: the dim along which the output tensors are sharded, in the same notation,
                or a list with an entry for each. None means replicated. By default they are sharded
                like the first entry of `sequence_dims`.
            constants: floating-point inputs that take no gradient, such as an additive mask. Name
                them by keyword or position.
            dtype: the dtype to cast the module and the floating-point inputs to. None leaves them.
            keep_dtype: inputs that `dtype` must not round, such as a timestep.
            perturb: the size of further noise to add to the parameters.
            tolerance: the relative error that the layout may have. By default it may have a small
                multiple of one device's error in `dtype`. The comparison with the recording does
                not depend on this.
            **layout: `tp`, `cp`, `dp`, `ep` and any other keyword of `run_ranks` but `world_size`.

        Returns:
            The output in the layout, gathered to its full size, on the CPU.

        Raises:
            AssertionError: if the recording is missing, or if anything differs. It names the first
                module whose output differs, or else the last module whose gradient does.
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
