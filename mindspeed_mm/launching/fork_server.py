"""The caller's handle on the process that forks the ranks.

The server imports modules once for all ranks. It runs in a session of its own, so it survives
whatever kills the caller, and then kills the ranks.

The fork server of `multiprocessing` is not used, because it cannot import anything after its
start, cannot be a copy of the caller, and runs the caller's script again in every child.

Internal.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import torch

from ._server_process import python_command, run_server
from .failure import RankError

IMPORT_TIMEOUT = 600.0
_UNKNOWN_EXIT_CODE = 255


def can_fork_ranks() -> bool:
    """A device's driver does not survive a fork, and a mere import may start it."""
    return sys.platform == "linux" and not torch.accelerator.is_available()


class ForkServer:
    """Starts a server process, and sends it one request at a time.

    Args:
        fork: whether ranks are forks of the server. Otherwise each is a fresh interpreter.
        clone_caller: make the server a fork of this process if that is safe, so that it has all
            our imports.
        folder: a folder for the server to delete when it ends.
    """

    def __init__(
        self, *, fork: bool, clone_caller: bool = False, folder: Path | None = None
    ) -> None:
        self.forks = fork
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._connection, theirs = Pipe()
        self._process: subprocess.Popen | None = None
        with theirs:
            arguments = theirs.fileno(), str(folder or "")
            if clone_caller and fork and threading.active_count() == 1:
                self._pid = os.fork()
                if self._pid == 0:
                    self._connection.close()
                    os.setsid()
                    run_server(*arguments)
            else:
                self._process = subprocess.Popen(
                    python_command("run_server", *arguments),
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
                self._pid = self._process.pid

    @property
    def usable(self) -> bool:
        if self._owner != os.getpid() or self._connection.closed:
            return False
        return self._process is None or self._process.poll() is None

    def preload(
        self, importer: Callable[[], object], while_waiting: Callable[[], None] = lambda: None
    ) -> float:
        """Call `importer` in the server, and return the processor seconds that it took.

        Its errors are ignored. `while_waiting` is called now and then, and may raise to give up.
        """
        return self._ask("preload", pickle.dumps(importer), while_waiting=while_waiting)

    def start(self, connection: Connection, module: str, *arguments: object) -> int:
        """Start a process that calls the module's `main(connection, *arguments)`; return its pid.

        The arguments arrive as strings. What `main` returns is the exit code.
        """
        entry = module, *map(str, arguments)
        return self._ask("start", not self.forks, *entry, handle=connection.fileno())

    def stop(self, pid: int, grace: float = 0.0) -> int:
        """Kill a process unless it exits within `grace` seconds. Return its exit code."""
        if self.usable:
            with contextlib.suppress(RankError):  # it must not hide how the ranks have ended
                return self._ask("stop", pid, grace)
        return _UNKNOWN_EXIT_CODE

    def close(self) -> None:
        """End the server, which first kills the ranks that are left."""
        if not self.usable:
            return
        # Closing alone would go unnoticed if a fork of this process holds the connection too.
        with self._connection, contextlib.suppress(OSError):
            self._connection.send(None)
        if self._process is None:
            os.waitpid(self._pid, 0)
        else:
            self._process.wait()

    def _ask(
        self,
        request: str,
        *arguments: object,
        handle: int | None = None,
        while_waiting: Callable[[], None] = lambda: None,
    ) -> Any:
        with self._lock:
            try:
                self._connection.send((request, arguments))
                if handle is not None:
                    send_handle(self._connection, handle, 0)
                deadline = time.monotonic() + IMPORT_TIMEOUT
                while not self._connection.poll(0.1):
                    while_waiting()
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"no answer in {IMPORT_TIMEOUT:g} s")
                return self._connection.recv()
            except BaseException as error:
                self._abandon()
                if isinstance(error, EOFError | OSError):
                    raise RankError(
                        f"The process that starts the ranks failed: {error!r}"
                    ) from error
                raise

    def _abandon(self) -> None:
        """Give the server up, since a late answer would pass for that to the next request."""
        if self.usable:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGTERM)  # it may be in the middle of an import
        self._connection.close()
