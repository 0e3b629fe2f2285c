"""Notice a signal to stop, even while the main thread waits in a collective."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

_NUMBERS = (signal.SIGTERM, signal.SIGINT)


@contextlib.contextmanager
def on_signals(action: Callable[[], None]) -> Iterator[None]:
    """Call `action`, on any thread and perhaps twice. A second Ctrl-C interrupts, as before."""

    def handle(number: int, _: Any) -> None:
        # Not so a second SIGTERM: a rank may get one from systemd, and one from its launcher.
        if number == signal.SIGINT:
            signal.signal(number, previous[number])
        action()

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous: dict[int, Any] = {number: signal.getsignal(number) for number in _NUMBERS}
    try:
        with _listening(action):
            for number in _NUMBERS:
                signal.signal(number, handle)
            yield
    finally:
        for number in _NUMBERS:
            signal.signal(number, previous[number])


@contextlib.contextmanager
def _listening(action: Callable[[], None]) -> Iterator[None]:
    """Python runs a handler only between bytecodes, but writes to the wakeup socket at once."""

    def listen() -> None:
        with receiver:
            while numbers := receiver.recv(1):
                if numbers[0] in _NUMBERS:
                    action()

    receiver, sender = socket.socketpair()
    with sender:
        sender.setblocking(False)
        threading.Thread(target=listen, daemon=True).start()
        previous = signal.set_wakeup_fd(sender.fileno())
        # A signal to a forked child of the model must not stop the server.
        os.register_at_fork(after_in_child=lambda: sender.fileno() < 0 or signal.set_wakeup_fd(-1))
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
