"""One test's access to the file that holds a module's recording."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from mindspeed_mm.testing.comparing.messages import report

from ._files import describe_file, missing_file, unreadable
from ._module_recording import ModuleRecording, Snapshot
from ._update_log import LogEntry, locked_entry

_ACCEPT = "If that is meant, run `pytest --update-golden`."


@dataclass(frozen=True)
class RecordingFile:
    """One test's access to a recording. Use it in pytest's process, where the files are."""

    path: Path
    test: str
    update_log: Path | None

    def inputs(self) -> dict[str, Tensor]:
        try:
            return ModuleRecording.load(self.path).inputs if self.path.exists() else {}
        except ValueError:  # `failure` reports that, or records it again
            return {}

    def failure(self, now: Snapshot) -> str | None:
        """Return the text of the failure, if there is one. Under --update-golden, record first."""
        remedy = _ACCEPT
        if self.update_log is not None:
            with locked_entry(self.update_log, self.path) as entry:
                self._update(entry, now)
            remedy = (
                f"{entry.settled['values']} has recorded it in this run. Give each model and each "
                "set of inputs a name= of its own."
            )
        if not self.path.exists():
            return missing_file(self.path)
        recorded = ModuleRecording.load(self.path)
        if not (change := now.change(recorded) or now.dtype_change(recorded)):
            return None
        heading = f"This differs from {describe_file(self.path, recorded.origin)}. {remedy}"
        return report([*change.headings, *now.notes, heading], change.complaints)

    def _update(self, entry: LogEntry, now: Snapshot) -> None:
        if entry.claim("values", self.test):
            if reason := unreadable(self.path, ModuleRecording.load):
                self._write(entry, now.recording, reason)
            elif change := now.change(old := ModuleRecording.load(self.path)):
                reason = change.headings[0].partition(", so ")[0].rstrip(".") + "."
                # This run may not have all the dtypes and devices that have been recorded.
                tables: dict[str, Any] = {"dtypes": old.dtypes, "errors": old.errors}
                self._write(entry, replace(now.recording, **tables), reason)
        old = ModuleRecording.load(self.path)
        if now.change(old) or not entry.claim(f"{now.dtype} on {now.device}", self.test):
            return
        dtypes, errors = old.dtypes.get(now.dtype, {}), old.errors.get(now.dtype, {})
        change = now.dtype_change(old) if dtypes else None
        if change or entry.change or now.device not in errors:
            new = replace(
                old,
                dtypes=old.dtypes | {now.dtype: dtypes | {now.device: now.dtype_trace.dtypes}},
                errors=old.errors | {now.dtype: errors | {now.device: now.errors}},
            )
            reason = change.headings[0] if change else f"Added {now.dtype} on {now.device}."
            self._write(entry, new, reason)

    def _write(self, entry: LogEntry, recording: ModuleRecording, reason: str) -> None:
        recording.save(self.path)
        entry.note(reason)
