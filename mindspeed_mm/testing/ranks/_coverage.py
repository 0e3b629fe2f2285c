"""While coverage.py measures the caller, measure the ranks too.

Its own support for subprocesses needs them to exit in good order, on the caller's host. Ranks are
killed, and may be on another, so each sends its lines along with its result.
"""

import contextlib
import os
import sys
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Lines = dict[str, list[Any]]  # each file's line numbers, or its arcs if branches are measured

_OPTIONS = ("branch", "concurrency", "source", "source_pkgs", "include", "omit")
_RUN = uuid.uuid4().hex[:8]


@dataclass(frozen=True)
class Measurement:
    """What the caller measures, and where it keeps the data."""

    options: dict[str, Any]
    folder: Path  # what paths in the options are relative to
    data_file: Path
    relative_files: bool

    @classmethod
    def current(cls) -> "Measurement | None":
        coverage = sys.modules.get("coverage")
        running = coverage and hasattr(coverage, "Coverage") and coverage.Coverage.current()
        if not coverage or not running:
            return None
        folder = Path(coverage.files.relative_directory())
        return cls(
            {name: running.get_option(f"run:{name}") for name in _OPTIONS},
            folder,
            folder / running.get_option("run:data_file"),
            running.get_option("run:relative_files"),
        )

    @contextlib.contextmanager
    def measuring(self, found: Lines) -> Iterator[None]:
        """On a rank, add to `found` what runs."""
        import coverage

        here = Path.cwd()
        os.chdir(self.folder if self.folder.is_dir() else here)
        try:
            running = coverage.Coverage(data_file=None, config_file=False, **self.options)
            idle = ["module-not-imported", "module-not-measured", "no-data-collected"]
            running.set_option("run:disable_warnings", idle)
            running.start()
        finally:
            os.chdir(here)
        try:
            yield
        finally:
            running.stop()
            data = running.get_data()
            read = data.arcs if self.options["branch"] else data.lines
            found.update({file: ran for file in data.measured_files() if (ran := read(file))})

    def save(self, of_each_rank: Iterable[Lines]) -> None:
        """In the caller, add to a second data file. pytest-cov combines them at the end."""
        import coverage

        data = coverage.CoverageData(str(self.data_file), suffix=f"ranks.{_RUN}.{os.getpid()}")
        data.read()
        add: Any = data.add_arcs if self.options["branch"] else data.add_lines
        for lines in filter(None, of_each_rank):
            add({self._as_stored(Path(file)): ran for file, ran in lines.items()})

    def _as_stored(self, file: Path) -> str:
        relative = self.relative_files and file.is_relative_to(self.folder)
        return str(file.relative_to(self.folder) if relative else file)
