"""The pytest plugin of every process but that of rank 0, which lends its rank to the leader."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any

import pytest

from mindspeed_mm.testing.pytest_internals import drop_junit_file

from ._supervisor import RankSupervisor

_EXIT_TIMEOUT = 20.0


class Follower:
    """Runs no test and reports nothing, unless the leader finds that the tests need that."""

    def __init__(
        self,
        session: pytest.Session,
        supervisor: RankSupervisor,
        leader: Connection,
        show_report: Callable[[], None],
    ) -> None:
        self._session, self._supervisor, self._leader = session, supervisor, leader
        self._show_report = show_report
        self._dismissed = self._running_tests = False
        self._awaited_test: str | None = None

    def serve(self) -> None:
        """Answer the leader. Return only if this process is to run the tests itself."""
        request, arguments = "", ()
        try:
            request, arguments = self._answer_until("run", "finish")
        except (EOFError, OSError):
            self._say("The connection to rank 0, which runs the tests, has ended.")
            pytest.exit("rank 0 is gone", pytest.ExitCode.INTERNAL_ERROR)
        finally:
            self._supervisor.close()
            if request != "run":
                drop_junit_file(self._session.config)
        if request == "run":
            self._run_tests(*arguments)
        else:
            self._dismissed = True
            pytest.exit("rank 0 has run the tests", pytest.ExitCode.OK)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if nodeid == self._awaited_test:
            self._let_leader_go_on()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if not self._dismissed:
            self._let_leader_go_on()

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if not self._dismissed:
            return
        status = self._session.exitstatus = pytest.ExitCode.INTERNAL_ERROR
        with contextlib.suppress(EOFError, OSError, KeyboardInterrupt), self._leader:
            self._leader.send(None)
            _, (status,) = self._answer_until("exit")
            self._session.exitstatus = status
            self._leader.send(None)
            if status:  # torchrun answers that by ending the leader, which may not be through
                self._leader.poll(_EXIT_TIMEOUT)
        info = self._supervisor.info()
        if info.local_rank == 0:
            self._say(f"pytest has ended with status {status:d}. Its report is on rank 0's host.")

    def _answer_until(self, *requests: str) -> tuple[str, Any]:
        while True:
            request, arguments = self._leader.recv()
            if request in requests:
                return request, arguments
            if request == "tests":
                self._leader.send([item.nodeid for item in self._session.items])
            else:
                self._leader.send(self._supervisor.answer(request, arguments))

    def _run_tests(self, done: Iterable[str], awaited: str | None) -> None:
        self._show_report()
        self._session.items[:] = [item for item in self._session.items if item.nodeid not in done]
        self._running_tests, self._awaited_test = True, awaited
        if awaited is None:
            self._let_leader_go_on()

    def _let_leader_go_on(self) -> None:
        with contextlib.suppress(OSError):
            if self._running_tests:
                self._leader.send(None)
        self._leader.close()

    def _say(self, text: str) -> None:
        print(f"[rank {os.environ['RANK']}] {text}", file=sys.stderr, flush=True)
