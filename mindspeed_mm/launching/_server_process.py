"""The fork server's own process, which is the parent of all ranks.

It runs no tensor code, so forking it is safe. It imports only the standard library until it is
asked for more.
"""

import contextlib
import gc
import importlib
import os
import pickle
import shutil
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

from ._multiprocessing_internals import interpreter

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class _Server:
    """Answers the requests `preload`, `start` and `stop`, which `ForkServer` documents."""

    def __init__(self, connection: Connection, folder: str) -> None:
        self._connection = connection
        self._folder = folder
        self._children: set[int] = set()
        self._ranks_handlers = {each: signal.signal(each, self._on_signal) for each in _SIGNALS}

    def preload(self, pickled_importer: bytes) -> float:
        start = time.process_time()
        # The ranks will meet the same error, and report it with its traceback.
        with contextlib.suppress(BaseException):
            pickle.loads(pickled_importer)()
        return time.process_time() - start

    def start(self, fresh_interpreter: bool, *entry: str) -> int:
        handle = recv_handle(self._connection)
        gc.freeze()  # or each rank's first collection would copy every page that it inherited
        # A rank must not run our handler for a signal that arrives right after the fork.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        if (pid := os.fork()) == 0:
            self._become_rank(handle, fresh_interpreter, entry, mask)
        self._children.add(pid)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(handle)
        return pid

    def stop(self, pid: int, grace: float = 0.0) -> int:
        deadline = time.monotonic() + grace
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            if time.monotonic() >= deadline:
                os.kill(pid, signal.SIGKILL)
                ended = os.waitpid(pid, 0)
                break
            time.sleep(0.005)
        self._children.remove(pid)
        return os.waitstatus_to_exitcode(ended[1])

    def serve(self) -> NoReturn:
        try:
            while request := self._connection.recv():
                name, arguments = request
                self._connection.send(getattr(self, name)(*arguments))
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            self._shut_down()

    def _become_rank(
        self, handle: int, fresh_interpreter: bool, entry: tuple[str, ...], mask: set
    ) -> NoReturn:
        exit_code = 1
        try:
            self._connection.close()
            for number, handler in self._ranks_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if fresh_interpreter:
                os.set_inheritable(handle, True)
                command = python_command("run_rank", handle, *entry)
                os.execv(command[0], command)
            exit_code = run_rank(handle, *entry)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(exit_code)

    def _on_signal(self, *_: object) -> None:
        """A scheduler may signal every process of a job. Its ranks then get to finish."""
        if not self._children:
            self._shut_down()

    def _shut_down(self) -> NoReturn:
        try:
            for pid in list(self._children):
                with contextlib.suppress(OSError):  # if it leads a process group of its own
                    os.killpg(pid, signal.SIGKILL)
                self.stop(pid)
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)
            os.killpg(0, signal.SIGKILL)  # this process, and any that the ranks started
        finally:
            os._exit(1)


def run_server(handle: int | str, folder: str) -> NoReturn:
    """Serve in this process, which must lead a session of its own."""
    _Server(Connection(int(handle)), folder).serve()


def run_rank(handle: int | str, module: str, *arguments: str) -> int:
    os.set_inheritable(int(handle), False)
    return importlib.import_module(module).main(Connection(int(handle)), *arguments) or 0


def python_command(function: str, *arguments: object) -> list[str]:
    """Return the command that calls a function of this module, with this process's import path."""
    script = (
        f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!r}; "
        f"from {__name__} import {function}; sys.exit({function}(*sys.argv[1:]))"
    )
    return [*interpreter(), "-c", script, *map(str, arguments)]
