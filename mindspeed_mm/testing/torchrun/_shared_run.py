"""Join torchrun's processes into one pytest run, which rank 0 leads."""

from __future__ import annotations

from collections.abc import Callable

import pytest

from mindspeed_mm.testing.options import SETTING

from ._follower import Follower
from ._leader import Leader
from ._rendezvous import connect_processes
from ._supervisor import RankSupervisor


def join_shared_run(
    session: pytest.Session, insists: bool, show_report: Callable[[], None]
) -> None:
    """Make this process the leader or a follower. With `insists`, the run is never split up."""
    supervisor = (
        RankSupervisor()
    )  # it copies this process, so it comes before any thread or connection
    session.config.add_cleanup(supervisor.close)
    try:
        connections = connect_processes()
        if supervisor.info().rank == 0:
            session.config.pluginmanager.register(Leader(session, supervisor, connections, insists))
            return
    except (OSError, RuntimeError) as error:  # torch's stores raise the second
        show_report()
        raise pytest.UsageError(
            f"torchrun's pytest processes could not meet: {error}. Give every host the same "
            f"command and tests, or pass `-o {SETTING}=everywhere` to keep the processes apart."
        ) from error
    follower = Follower(session, supervisor, connections[0], show_report)
    session.config.pluginmanager.register(follower)
    follower.serve()
