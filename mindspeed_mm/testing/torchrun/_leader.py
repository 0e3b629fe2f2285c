"""The pytest plugin of rank 0, which runs the tests on the ranks of the whole job."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import pytest

from mindspeed_mm.launching.failure import RankError
from mindspeed_mm.testing.options import SETTING
from mindspeed_mm.testing.pytest_internals import temporary_folders
from mindspeed_mm.testing.ranks.pool import Pool, set_shared_pool

from ._job_ranks import JobRanks
from ._own_groups import before_group_of
from ._peer import Peer
from ._supervisor import RankSupervisor

_JOB_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
# A failed run's connections close when this process ends, which the followers wait for.
_open_until_exit: list[Peer] = []


class Leader:
    """Runs the tests, with the job's ranks behind `run_ranks`."""

    def __init__(
        self,
        session: pytest.Session,
        supervisor: RankSupervisor,
        connections: dict[int, Connection],
        insists: bool,
    ) -> None:
        self._session = session
        self._peers = {rank: Peer(rank, connection) for rank, connection in connections.items()}
        self._undo = contextlib.ExitStack()
        self._test: str | None = None
        self._ran_on_ranks: set[str] = set()
        self._why_split: str | None = None
        config = session.config
        self._ranks = JobRanks(supervisor, self._peers, lambda: temporary_folders(config))
        self._pool = set_shared_pool(Pool(self._ranks))
        if insists:
            self._hide_job()
        elif self._others_have_other_tests():
            self._split("they have collected different tests")
        else:
            self._undo.enter_context(
                before_group_of(len(self._ranks.processes), self._split_for_group)
            )

    def pytest_report_collectionfinish(self) -> str:
        processes = self._ranks.processes
        hosts = {info.node for info in processes}
        return f"torchrun: {len(processes)} rank(s) on {len(hosts)} host(s)"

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
        _open_until_exit.extend(self._peers.values())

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
        for peer in self._peers.values():
            peer.close()

    def _ask_all(self, request: str, *arguments: object, **limit: float | None) -> list[Any]:
        """Return the answers of the followers that are still there."""
        answers = []
        for peer in self._peers.values():
            with contextlib.suppress(RankError):
                peer.ask(request, *arguments)
        for peer in self._peers.values():
            with contextlib.suppress(RankError):
                answers.append(peer.answer(**limit))
        return answers
