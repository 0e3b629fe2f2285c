"""The pytest plugin that decides whether torchrun's processes make one run. PYTEST_DONT_REWRITE

All of them collect the tests. If those use this kit, rank 0 runs them and the others lend it their
ranks. Any other project is left alone, and does not import torch on our account.

Internal.
"""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

import pytest

from mindspeed_mm.testing.options import SETTING
from mindspeed_mm.testing.pytest_internals import fixture_modules, hold_terminal_output

_MODES = ("auto", "once", "everywhere")
_CLAIM = "MINDSPEED_MM_PYTEST_JOB"  # tells a pytest that a test starts that it is not torchrun's
_KIT = "mindspeed_mm.testing"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        SETTING,
        "under torchrun, run the tests `once` on the job's ranks, or `everywhere`, in each of its "
        "processes; `auto` chooses by what the tests do",
        default="auto",
    )


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    mode = config.getini(SETTING)
    if mode not in _MODES:
        raise pytest.UsageError(f"{SETTING} must be one of {', '.join(_MODES)}, got {mode!r}.")
    job = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get(_CLAIM) == job:
        return
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    environment.setenv(_CLAIM, job)
    if config.pluginmanager.has_plugin("dsession"):
        if mode == "once":
            raise pytest.UsageError(
                f"{SETTING}=once runs one test at a time. Leave out xdist's -n."
            )
    elif mode != "everywhere":
        config.pluginmanager.register(_ModeChooser(config, mode))


class _ModeChooser:
    """Watches the collection, and then gives this process its role."""

    def __init__(self, config: pytest.Config, mode: str) -> None:
        self._insists = mode == "once"
        self._mentions_kit = False
        self._show_report = (
            hold_terminal_output(config) if os.environ["RANK"] != "0" else lambda: None
        )

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        # The text also tells of an import inside a test, and in a file that fails to load.
        if isinstance(collector, pytest.Module) and not self._mentions_kit:
            with contextlib.suppress(OSError):
                file = getattr(collector, "path", None) or Path(collector.fspath)
                self._mentions_kit = _KIT.encode() in file.read_bytes()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        session.config.pluginmanager.unregister(self)
        if sys.exc_info()[0] is not KeyboardInterrupt and self._suits_one_run(session):
            from ._shared_run import join_shared_run

            join_shared_run(session, self._insists, self._show_report)
        else:
            self._show_report()

    def pytest_unconfigure(self) -> None:
        self._show_report()

    def _suits_one_run(self, session: pytest.Session) -> bool:
        if self._insists:
            return True
        dist = sys.modules.get("torch.distributed")
        if dist and dist.is_available() and dist.is_initialized():
            return False
        fixtures = {module for item in session.items for module in fixture_modules(item)}
        return (
            self._mentions_kit
            or f"{_KIT}.ranks.run" in sys.modules
            or any(str(module).startswith(f"{_KIT}.") for module in fixtures)
        )
