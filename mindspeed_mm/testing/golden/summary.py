"""The summary that `pytest --update-golden` prints. Importing this loads no torch. Internal."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import pytest

from ._update_log import changes_in

SUMMARY_PLUGIN = "mindspeed-mm-golden-summary"


class GoldenSummary:
    """A plugin that lists the recordings that a run has written."""

    def __init__(self) -> None:
        self.__name__ = SUMMARY_PLUGIN  # pluggy registers it under this name
        self.update_log: Path | None = None
        self._changes: dict[str, str | None] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.update_log is not None:
            self._add(changes_in(self.update_log))
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput[SUMMARY_PLUGIN] = self._changes

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._add(getattr(node, "workeroutput", {}).get(SUMMARY_PLUGIN, {}))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._changes:
            return
        written = {path: change for path, change in sorted(self._changes.items()) if change}
        unchanged = len(self._changes) - len(written)
        terminalreporter.section(f"golden: {len(written)} written, {unchanged} unchanged")
        for path, change in written.items():
            terminalreporter.line(f"{os.path.relpath(path)}: {change}")

    def _add(self, changes: dict[str, str | None]) -> None:
        for path, change in changes.items():
            self._changes[path] = self._changes.get(path) or change
