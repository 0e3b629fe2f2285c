"""The parent of all rank processes. It imports modules once, forks ranks, and outlives none.

It runs no tensor code, so forking it is safe. `multiprocessing`'s fork server is not used because
it cannot import anything after its start, and runs the caller's `__main__` again in each child.
"""

import contextlib
import gc
import os
import shutil
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import NoReturn

from mindspeed_mm.testing._pickled_call import Surroundings


class Nursery:
    """Each public method is a request that the pool can send."""

    def __init__(self, connection: Connection, folder: Path) -> None:
        self._connection = connection
        self._folder = folder
        self._children: set[int] = set()

    def learn(self, surroundings: Surroundings) -> float:
        """Import modules for all future ranks, and return the processor seconds that it took."""
        start = time.process_time()
        # The ranks will meet the same error, and report it with its traceback.
        with contextlib.suppress(BaseException):
            surroundings.enter()
            surroundings.import_modules()
        return time.process_time() - start

    def start(self, rank: int, fresh_interpreter: bool) -> int:
        """Start a rank on the connection that follows this request, and return its process id."""
        handle = recv_handle(self._connection)
        gc.freeze()  # or each rank's first collection would copy every page that it inherited
        if (pid := os.fork()) == 0:
            self._become_rank(handle, rank, fresh_interpreter)
        os.close(handle)
        self._children.add(pid)
        return pid

    def stop(self, pid: int) -> int:
        """End a rank unless it has ended already, and return its exit code."""
        os.kill(pid, signal.SIGKILL)
        self._children.remove(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _become_rank(self, handle: int, rank: int, fresh_interpreter: bool) -> NoReturn:
        try:
            self._connection.close()
            if fresh_interpreter:
                os.set_inheritable(handle, True)
                command = python_command("worker", handle, rank, self._folder)
                os.execv(command[0], command)
            from mindspeed_mm.testing.worker import serve

            serve(Connection(handle), rank, self._folder)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _serve(self) -> NoReturn:
        # In a session of its own, this process survives whatever kills the caller, and tidies up.
        os.setsid()
        try:
            while True:
                request, arguments = self._connection.recv()
                self._connection.send(getattr(self, request)(*arguments))
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            for pid in list(self._children):
                self.stop(pid)
            shutil.rmtree(self._folder, ignore_errors=True)
            os.killpg(0, signal.SIGKILL)  # this process, and any that the ranks started
            os._exit(1)


def run_fork_server(connection: Connection, folder: Path) -> NoReturn:
    Nursery(connection, folder)._serve()


def python_command(module: str, *arguments: object) -> list[str]:
    """The command that runs one of this package's modules with this process's import path."""
    script = (
        f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!r}; "
        f"from {__package__}.{module} import main; main(*sys.argv[1:])"
    )
    return [sys.executable, "-c", script, *map(str, arguments)]


def main(handle: str, folder: str) -> None:
    run_fork_server(Connection(int(handle)), Path(folder))
