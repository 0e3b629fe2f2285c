"""One pytest run under torchrun: rank 0 leads and reports, and the other processes follow it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import pytest

from mindspeed_mm.launching.failure import RankError

from ._job import JobRanks, Keeper, Link
from ._meeting import meet
from ._options import SETTING
from ._own_groups import before_group_of
from ._pytest_internals import drop_junit_file, temporary_folders
from .pool import Pool, share_pool

_EXIT_TIMEOUT = 20.0
_JOB_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
# A failed run's connections close when this process ends, which the followers wait for.
_open_until_exit: list[Link] = []


def take_role(session: pytest.Session, insists: bool, show_report: Callable[[], None]) -> None:
    """Make this process the leader or a follower. With `insists`, the run is never split up."""
    keeper = Keeper()  # it copies this process, so it comes before any thread or connection
    session.config.add_cleanup(keeper.close)
    try:
        connections = meet()
        if keeper.seat().rank == 0:
            session.config.pluginmanager.register(_Leader(session, keeper, connections, insists))
            return
    except (OSError, RuntimeError) as error:  # torch's stores raise the second
        show_report()
        raise pytest.UsageError(
            f"torchrun's pytest processes could not meet: {error}. Give every host the same "
            f"command and tests, or pass `-o {SETTING}=everywhere` to keep the processes apart."
        ) from error
    follower = _Follower(session, keeper, connections[0], show_report)
    session.config.pluginmanager.register(follower)
    follower.serve()


class _Leader:
    """Runs the tests, with the job's ranks behind `run_ranks`."""

    def __init__(
        self,
        session: pytest.Session,
        keeper: Keeper,
        connections: dict[int, Connection],
        insists: bool,
    ) -> None:
        self._session = session
        self._links = {rank: Link(rank, connection) for rank, connection in connections.items()}
        self._undo = contextlib.ExitStack()
        self._test: str | None = None
        self._ran_on_ranks: set[str] = set()
        self._why_split: str | None = None
        config = session.config
        self._ranks = JobRanks(keeper, self._links, lambda: temporary_folders(config))
        self._pool = share_pool(Pool(self._ranks))
        if insists:
            self._hide_job()
        elif self._others_have_other_tests():
            self._split("they have collected different tests")
        else:
            self._undo.enter_context(before_group_of(len(self._ranks.seats), self._split_for_group))

    def pytest_report_collectionfinish(self) -> str:
        seats = self._ranks.seats
        return f"torchrun: {len(seats)} rank(s) on {len({seat.node for seat in seats})} host(s)"

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        self._test, calls = item.nodeid, self._ranks.calls
        yield
        self._test = None
        if self._ranks.calls > calls:
            self._ran_on_ranks.add(item.nodeid)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Iterator[None]:
        # The followers finish first, so that whatever a plugin writes at the end is ours.
        self._undo.close()
        self._pool.close()
        self._ask_all("finish")
        yield

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._why_split:
            terminalreporter.write_line(
                f"Each of torchrun's processes ran the tests by itself, because {self._why_split}. "
                f"Set {SETTING} to `once` or `everywhere` to choose."
            )

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        sys.stdout.flush()
        self._ask_all("exit", int(self._session.exitstatus))
        _open_until_exit.extend(self._links.values())

    def _hide_job(self) -> None:
        """Outside of the ranks, a test then sees what it sees without torchrun."""
        environment = self._undo.enter_context(pytest.MonkeyPatch.context())
        for name in _JOB_VARIABLES:
            environment.delenv(name)

    def _others_have_other_tests(self) -> bool:
        option = self._session.config.getoption
        if self._session.testsfailed or option("lf", False) or option("stepwise", False):
            return False  # the choice depends on a cache, which only rank 0 keeps up
        own = {item.nodeid for item in self._session.items}
        return any(not own.issuperset(theirs) for theirs in self._ask_all("tests"))

    def _split_for_group(self) -> None:
        if not self._why_split:
            self._split(f"{self._test or 'a hook'} starts a process group of its own")

    def _split(self, why: str) -> None:
        """Have the others run the tests too, and wait until they have caught up with us."""
        self._why_split = why
        self._pool.close()
        self._ask_all("run", self._ran_on_ranks, self._test, timeout=None)
        for link in self._links.values():
            link.close()

    def _ask_all(self, request: str, *arguments: object, **limit: float | None) -> list[Any]:
        """Return the answers of the followers that are still there."""
        answers = []
        for link in self._links.values():
            with contextlib.suppress(RankError):
                link.ask(request, *arguments)
        for link in self._links.values():
            with contextlib.suppress(RankError):
                answers.append(link.answer(**limit))
        return answers


class _Follower:
    """Runs no test and reports nothing, unless the leader finds that the tests need that."""

    def __init__(
        self,
        session: pytest.Session,
        keeper: Keeper,
        leader: Connection,
        show_report: Callable[[], None],
    ) -> None:
        self._session, self._keeper, self._leader = session, keeper, leader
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
            self._keeper.close()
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
        seat = self._keeper.seat()
        if seat.local_rank == 0:
            self._say(f"pytest has ended with status {status:d}. Its report is on rank 0's host.")

    def _answer_until(self, *requests: str) -> tuple[str, Any]:
        while True:
            request, arguments = self._leader.recv()
            if request in requests:
                return request, arguments
            if request == "tests":
                self._leader.send([item.nodeid for item in self._session.items])
            else:
                self._leader.send(self._keeper.answer(request, arguments))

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
