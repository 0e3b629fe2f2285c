"""Count what the server has done, for Triton's statistics or its Prometheus metrics."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ._errors import Status

_COMPUTE = ("compute_input", "compute_infer", "compute_output")
_REASONS = {Status.TRY_LATER: "REJECTED", Status.CANCELLED: "CANCELED", Status.FAILED: "BACKEND"}
_DURATIONS = {
    "success": ("request", "from accepting to answering them"),
    "queue": ("queue", "waiting for a batch"),
    "compute_input": ("compute_input", "on their inputs"),
    "compute_infer": ("compute_infer", "in the model"),
    "compute_output": ("compute_output", "on their outputs"),
}


class _Durations:
    def __init__(self, *names: str) -> None:
        self.totals = {name: {"count": 0, "ns": 0} for name in names}

    def add(self, **durations: int) -> None:
        for name, ns in durations.items():
            self.totals[name]["count"] += 1
            self.totals[name]["ns"] += ns

    def copy(self) -> dict[str, dict[str, int]]:
        return {name: dict(total) for name, total in self.totals.items()}


class Statistics:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests = _Durations(*_DURATIONS, "fail", "cache_hit", "cache_miss")
        self._batches: dict[int, _Durations] = defaultdict(lambda: _Durations(*_COMPUTE))
        self._failures = Counter(dict.fromkeys([*_REASONS.values(), "OTHER"], 0))
        self._rows = self._executions = self._last_ms = 0

    def count_success(self, rows: int, ns: int, queue_ns: int, compute_ns: Sequence[int]) -> None:
        with self._lock:
            self._rows += rows
            self._last_ms = time.time_ns() // 1_000_000
            compute = dict(zip(_COMPUTE, compute_ns, strict=True))
            self._requests.add(success=ns, queue=queue_ns, **compute)

    def count_failure(self, status: Status, ns: int) -> None:
        with self._lock:
            self._requests.add(fail=ns)
            self._failures[_REASONS.get(status, "OTHER")] += 1

    def count_batch(self, rows: int, compute_ns: Sequence[int]) -> None:
        with self._lock:
            self._executions += 1
            self._batches[rows].add(**dict(zip(_COMPUTE, compute_ns, strict=True)))

    def report(self) -> dict[str, Any]:
        with self._lock:
            return {
                "last_inference": self._last_ms,
                "inference_count": self._rows,
                "execution_count": self._executions,
                "inference_stats": self._requests.copy(),
                "batch_stats": [
                    {"batch_size": rows, **self._batches[rows].copy()}
                    for rows in sorted(self._batches)
                ],
            }

    def metrics(self, labels: str, gauges: Mapping[str, tuple[str, int]]) -> str:
        """Return Prometheus text. Its own library would add `_total` to Triton's names."""
        lines = []

        def add(name: str, meaning: str, values: Mapping[str, int], kind: str = "counter") -> None:
            lines.extend([f"# HELP {name} {meaning}", f"# TYPE {name} {kind}"])
            lines.extend(f"{name}{{{labels}{more}}} {value}" for more, value in values.items())

        with self._lock:
            totals = self._requests.totals
            reasons = {f',reason="{reason}"': count for reason, count in self._failures.items()}
            add("nv_inference_request_success", "Answered", {"": totals["success"]["count"]})
            add("nv_inference_request_failure", "Requests that ended in an error", reasons)
            add("nv_inference_count", "Rows of the answered requests", {"": self._rows})
            add("nv_inference_exec_count", "Batches that the model ran", {"": self._executions})
            for key, (name, meaning) in _DURATIONS.items():
                meaning = f"Microseconds that answered requests took {meaning}"
                add(f"nv_inference_{name}_duration_us", meaning, {"": totals[key]["ns"] // 1000})
        for name, (meaning, value) in gauges.items():
            add(name, meaning, {"": value}, "gauge")
        return "\n".join(lines) + "\n"
