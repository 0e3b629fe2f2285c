"""Connect each process of a torchrun job to that of rank 0.

The connections carry pickles, as torch's own object collectives do. Rank 0 listens only until all
have come, and accepts only those who know a secret from the job's store.
"""

import contextlib
import hmac
import os
import secrets
import socket
import time
from datetime import timedelta
from multiprocessing.connection import Connection

import torch.distributed as dist

from mindspeed_mm.launching.environment import LOOPBACK, listen
from mindspeed_mm.parallel.mesh.liveness.diagnosis import name_ranks
from mindspeed_mm.parallel.mesh.rendezvous import agree_on_attempt

_TIMEOUT = timedelta(minutes=5)
_GREETING_TIMEOUT = 10.0
# A host that has gone silent breaks its connections after a minute and a half.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6, "TCP_USER_TIMEOUT": 90_000}


def has_other_hosts() -> bool:
    return os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]


def address_of_rank_0() -> str:
    return os.environ["MASTER_ADDR"] if has_other_hosts() else LOOPBACK


def connect_processes() -> dict[int, Connection]:
    """Return a connection to each other rank on rank 0, and one to rank 0 on the others."""
    root, rank, size = next(dist.rendezvous("env://", timeout=_TIMEOUT))
    root.set_timeout(_TIMEOUT)
    store = dist.PrefixStore("mindspeed_mm/pytest", root)
    try:
        attempt = agree_on_attempt(store, rank, size, _TIMEOUT)
    except TimeoutError as error:
        minutes = _TIMEOUT.total_seconds() / 60
        raise TimeoutError(f"not all {size} ranks came within {minutes:g} minutes") from error
    if rank:
        port, secret = store.get(f"address {attempt}").split()
        link = socket.create_connection((address_of_rank_0(), int(port)), _TIMEOUT.total_seconds())
        link.sendall(secret + rank.to_bytes(4, "big"))
        return {0: _as_connection(link)}
    secret = secrets.token_hex(16).encode()
    with listen(other_hosts=has_other_hosts()) as listener:
        listener.listen(size)
        store.set(f"address {attempt}", f"{listener.getsockname()[1]} {secret.decode()}")
        return _accept_all(listener, secret, size)


def _accept_all(listener: socket.socket, secret: bytes, size: int) -> dict[int, Connection]:
    connections: dict[int, Connection] = {}
    deadline = time.monotonic() + _TIMEOUT.total_seconds()
    listener.settimeout(1)
    while missing := [rank for rank in range(1, size) if rank not in connections]:
        if time.monotonic() > deadline:
            port = listener.getsockname()[1]
            raise TimeoutError(f"{name_ranks(missing)} did not reach port {port} of rank 0")
        with contextlib.suppress(OSError), listener.accept()[0] as link:
            link.settimeout(_GREETING_TIMEOUT)
            with link.makefile("rb", buffering=0) as stream:
                greeting = b"".join(stream.read(1) for _ in range(len(secret) + 4))
            if hmac.compare_digest(greeting[:-4], secret):
                connections[int.from_bytes(greeting[-4:], "big")] = _as_connection(link)
    return connections


def _as_connection(link: socket.socket) -> Connection:
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(link.detach())
