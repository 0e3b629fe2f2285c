"""A loopback link of the benchmark's own, which can be slowed and whose bytes are counted."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

_OUTER = "MINDSPEED_MM_OUTER_NETWORK"


def enter_own_network() -> None:
    """Start this script again in a new network namespace, unless it is in that one already."""
    if has_own_network():
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    if missing := [tool for tool in ("unshare", "ip", "tc") if shutil.which(tool) is None]:
        raise OSError(f"--link needs {missing}. Install util-linux and iproute2, or leave it out.")
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    environment = os.environ | {_OUTER: _network(), "GLOO_SOCKET_IFNAME": "lo"}
    os.execvpe("unshare", ["unshare", "--net", *as_root, sys.executable, *sys.argv], environment)


def has_own_network() -> bool:
    return _OUTER in os.environ and os.environ[_OUTER] != _network()


def _network() -> str:
    return str(Path("/proc/self/ns/net").readlink())


def limit(megabits: float) -> None:
    """Limit what all ranks together send per second."""
    if not has_own_network():
        raise RuntimeError(
            "The link is limited only in a network namespace of the benchmark's own."
        )
    bucket = ["tbf", "rate", f"{megabits:.0f}mbit", "burst", "256kb", "latency", "2s"]
    subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", *bucket], check=True)


def bytes_sent() -> int:
    """Count everything that has crossed the link, headers included."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(
        int(line.split(":")[1].split()[0]) for line in lines if line.split()[0][:3] == "lo:"
    )
