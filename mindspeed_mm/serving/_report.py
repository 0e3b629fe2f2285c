"""The result of a load test."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ._clients import ClientResult, Plan

if TYPE_CHECKING:
    from rich.table import Table

_FORMAT_VERSION = 1
_PERCENTILES = (50, 95, 99)


@dataclass(frozen=True)
class LoadReport:
    """The result of one `load_test`. Throughput and latency count only the correct replies.

    Attributes:
        model: the name of the model.
        protocol: "grpc" or "http".
        mode: "sync" or "async".
        processes: the number of client processes.
        reference: where the expected outputs came from, "given" or "server".
        correct: the number of replies with the expected outputs.
        wrong: the number of replies with other outputs, or with another request's id.
        failed: the number of requests that got an error, or no reply in time.
        unsent: the number of requests that were left when `max_seconds` had passed.
        seconds: the wall time from the first request to the last reply, over all processes.
        requests_per_second: the correct replies per second.
        samples_per_second: the same, counting each row of a batched request.
        p50_ms: the median latency in milliseconds, or None without a correct reply.
        p95_ms: the 95th percentile.
        p99_ms: the 99th percentile.
        problems: the first few wrong and failed requests of each process.
    """

    model: str
    protocol: str
    mode: str
    processes: int
    reference: str
    correct: int
    wrong: int
    failed: int
    unsent: int
    seconds: float
    requests_per_second: float
    samples_per_second: float
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    problems: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether some reply was correct, and no request was wrong or failed."""
        return self.correct > 0 and not (self.wrong or self.failed)

    @staticmethod
    def table(reports: Sequence[LoadReport]) -> Table:
        """Return a table for `rich.print`, with a row for each report."""
        from rich.table import Table

        counts, times = ("correct", "wrong", "failed"), [f"p{p}_ms" for p in _PERCENTILES]
        table = Table("mode", box=None, pad_edge=False)
        for title in ("clients", *counts, "samples/s", *times):
            table.add_column(title.replace("_", " "), justify="right")
        for report in reports:
            numbers = [report.samples_per_second, *(getattr(report, name) for name in times)]
            table.add_row(
                report.mode,
                *(str(getattr(report, name)) for name in ("processes", *counts)),
                *("-" if number is None else f"{number:.1f}" for number in numbers),
            )
        return table

    @staticmethod
    def save_json(reports: Sequence[LoadReport], path: str | os.PathLike[str]) -> None:
        """Write the reports to `path` as a JSON object with a `version` and a list of `runs`."""
        document = {"version": _FORMAT_VERSION, "runs": [asdict(report) for report in reports]}
        Path(path).write_text(json.dumps(document, indent=2) + "\n")

    @staticmethod
    def save_plot(reports: Sequence[LoadReport], path: str | os.PathLike[str]) -> None:
        """Draw the throughput and the latency of each report. This needs the `plot` extra.

        Args:
            reports: the runs to compare.
            path: the image file to write. Its suffix selects the format.
        """
        from matplotlib.figure import Figure

        figure = Figure(figsize=(max(8, 1.6 * len(reports)), 3.6), layout="constrained")
        throughput, latency = figure.subplots(1, 2)
        places = np.arange(len(reports))
        throughput.bar(places, [report.samples_per_second for report in reports], 0.6)
        for shift, percentile in enumerate(_PERCENTILES, -1):
            values = [getattr(report, f"p{percentile}_ms") or np.nan for report in reports]
            latency.bar(places + shift / 4, values, 1 / 4, label=f"p{percentile}")
        latency.legend()
        for axes, label in ((throughput, "samples per second"), (latency, "latency (ms)")):
            axes.set_xticks(places, [f"{r.protocol}\n{r.mode} x {r.processes}" for r in reports])
            axes.set_ylabel(label)
        figure.suptitle(", ".join({report.model: 0 for report in reports}), parse_math=False)
        figure.savefig(path)


def summarize(
    plan: Plan, outcomes: Sequence[ClientResult], rows: Sequence[int], reference: str
) -> LoadReport:
    """`rows` says how many samples each of the plan's inputs counts for."""
    answered = [each for outcome in outcomes for each in outcome.answered]
    wrong, failed = sum(t.wrong for t in outcomes), sum(t.failed for t in outcomes)
    seconds = max(outcome.end for outcome in outcomes) - min(outcome.start for outcome in outcomes)
    latencies = [1000 * latency for _, latency in answered]
    p50, p95, p99 = np.percentile(latencies, _PERCENTILES).tolist() if answered else [None] * 3
    return LoadReport(
        model=plan.target.model,
        protocol=plan.target.protocol,
        mode="async" if plan.concurrency else "sync",
        processes=plan.processes,
        reference=reference,
        correct=len(answered),
        wrong=wrong,
        failed=failed,
        unsent=plan.requests - len(answered) - wrong - failed,
        seconds=seconds,
        requests_per_second=len(answered) / seconds,
        samples_per_second=sum(rows[sample] for sample, _ in answered) / seconds,
        p50_ms=p50,
        p95_ms=p95,
        p99_ms=p99,
        problems=tuple(problem for outcome in outcomes for problem in outcome.problems),
    )
