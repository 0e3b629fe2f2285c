"""What one run of `pytest --update-golden` has recorded, in a folder that its processes share."""

import fcntl
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class LogEntry:
    """What the run has done to one recording."""

    path: str
    change: str | None = None  # why the file was written
    settled: dict[str, str] = field(default_factory=dict)  # its parts, and which test came first

    def claim(self, part: str, test: str) -> bool:
        """The first rank or test to arrive records a part. All others are held to that."""
        is_first = part not in self.settled
        self.settled.setdefault(part, test)
        return is_first

    def note(self, change: str) -> None:
        self.change = self.change or change


@contextmanager
def locked_entry(update_log: Path, recording: Path) -> Iterator[LogEntry]:
    """Keep all other processes away from a recording. An error leaves the entry as it was."""
    with (update_log / digest(str(recording))).open("a+", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        entry = LogEntry(**json.loads(text)) if (text := file.read()) else LogEntry(str(recording))
        yield entry
        file.truncate(0)
        json.dump(asdict(entry), file)


def is_unrecorded(update_log: Path, recording: Path) -> bool:
    with locked_entry(update_log, recording) as entry:
        return not entry.settled


def changes_in(update_log: Path) -> dict[str, str | None]:
    """Return each recording that the run has met, with its change."""
    changes = {}
    for path in update_log.iterdir():
        with path.open(encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            if text := file.read():
                entry = LogEntry(**json.loads(text))
                changes[entry.path] = entry.change
    return changes


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
