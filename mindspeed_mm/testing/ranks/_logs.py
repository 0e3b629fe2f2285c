"""The files through which a rank tells its caller what it has printed or where it hangs."""

import itertools
import time
from dataclasses import dataclass
from pathlib import Path

_KINDS = ("out", "err", "stack", "verdict")


def log_file(folder: Path, rank: int, kind: str) -> Path:
    """Where a rank writes its "out", "err" or "stack", or the "verdict" on whom it waits for."""
    return folder / f"rank{rank}.{kind}"


@dataclass(frozen=True)
class Output:
    stream: str  # "out" or "err"
    lines: list[str]


class RankLogs:
    """Empties one rank's files, and then reads what the rank appends to them."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._files = {
            kind: log_file(folder, rank, kind).open("w+", encoding="utf-8", errors="replace")
            for kind in _KINDS
        }
        self._unfinished = {"out": "", "err": ""}

    def read(self, kind: str) -> str:
        return self._files[kind].read()

    def output(self, *, finished: bool) -> list[Output]:
        """Return the lines printed since the last call. One without an end waits for `finished`."""
        outputs = []
        for stream, start in self._unfinished.items():
            *lines, rest = (start + self.read(stream)).split("\n")
            if finished and rest:
                lines, rest = [*lines, rest], ""
            self._unfinished[stream] = rest
            if lines:
                outputs.append(Output(stream, lines))
        return outputs

    def wait_for_stack(self) -> str:
        """Return the stack that the rank writes when it gets SIGUSR1."""
        stack, deadline = "", time.monotonic() + 5
        while time.monotonic() < deadline:
            time.sleep(0.05)
            more = self.read("stack")
            if stack and not more:
                break
            stack += more
        # The frames below the task are ours, and those of the process that we were forked from.
        lines = stack.splitlines()
        return "\n".join(itertools.takewhile(lambda line: not _runs_task(line), lines))

    def close(self) -> None:
        for file in self._files.values():
            file.close()


def _runs_task(frame: str) -> bool:
    return "worker.py" in frame and frame.endswith(" in _run")
