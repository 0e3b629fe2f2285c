"""The thread that watches for a wait that is overdue.

It posts this rank's progress, so that the threads of other ranks can compare theirs with it.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch.distributed as dist

from mindspeed_mm.backends.torch_internals import open_groups
from mindspeed_mm.parallel.mesh.progress import Channel, started_collectives

from ._places import Place, lost_peer, place_of_error, place_of_thread
from ._store import ReportStore
from .diagnosis import SILENT, Report, Verdict, diagnose

_LONGEST_TICK = 0.5
_REPORTS_PER_SECOND = 500  # from the whole job
_SHORTEST_SILENCE = 1.5  # seconds without a report after which a rank counts as not responding
_WATCHDOG_MARGIN = 30.0  # seconds before NCCL's or HCCL's timeout at which we speak
_SAME_STOP = 60.0  # seconds within which a second verdict on the same ranks is not printed
_POLL = 0.02

# Launchers hear here what this rank waits for, in case it is ended before it can raise.
listeners: list[Callable[[str], None]] = []

_monitors: list[Monitor] = []
_said_at: dict[str, float] = {}
os.register_at_fork(after_in_child=_monitors.clear)  # the threads stay in the parent


class Monitor:
    """Watches all process groups of this rank. Only its thread uses the store, which may hang."""

    def __init__(self, store: ReportStore, rank: int, timeout: float) -> None:
        self._store: ReportStore | None = store
        self._rank, self._timeout, self._host = rank, timeout, store.host
        self._tick = max(min(_LONGEST_TICK, timeout / 20), store.size / _REPORTS_PER_SECOND)
        self._silence = max(_SHORTEST_SILENCE, 3 * self._tick)
        self._watched_thread = threading.get_ident()
        self._report = Report()
        self._counts: dict[Channel, int] = {}
        self._unchanged_since: dict[Channel, float] = {}
        self._examined: dict[Channel, int] = {}
        self._still_since = time.monotonic()
        self._news = 0
        self._departed: dict[int, Report] = {}
        self._heard: Verdict | None = None
        # Requests from other threads, and the answer.
        self._failed_in: Place | None = None
        self._farewell: Report | None = None
        self._explanation: str | None = None
        self._wake, self._answered = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="mindspeed_mm liveness", daemon=True)

    @classmethod
    def start(cls, name: str, timeout: float) -> Monitor | None:
        """Start one on every rank, under a new `name`. None may be asked before all have."""
        if (store := ReportStore.connect(name)) is None:
            return None
        monitor = cls(store, dist.get_rank(), timeout)
        monitor._post_report()
        store.news()  # its reply shows that the report has arrived
        _said_at.clear()
        _monitors.append(monitor)
        monitor._thread.start()
        atexit.unregister(_leave_at_exit)
        atexit.register(_leave_at_exit)  # last in, so it runs before the groups are destroyed
        return monitor

    def place(self) -> Place:
        return place_of_thread(self._watched_thread)

    def explain(self, place: Place) -> str | None:
        """Return why a collective has failed at `place`, or None if that cannot be found out."""
        self._failed_in = self._failed_in or place
        self._wake.set()
        if not self._answered.wait(3 * self._silence) and self._host not in (None, self._rank):
            reports = {self._rank: Report(place=place.text), self._host: Report(gone=SILENT)}
            self._explanation = diagnose(reports, self._rank).text  # the store hangs with its host
            _say(self._explanation)
            self._answered.set()
        return self._explanation

    def leave(self, how: str, groups: Iterable[dist.ProcessGroup] | None = None) -> None:
        """Tell the others that this rank is done with `groups`, by default all, and stop."""
        if self not in _monitors:
            return
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if (cause := _lost_peer_behind(error)) and self._failed_in is None:
            self.explain(place_of_error(cause))
        elif isinstance(error, Exception) and not hasattr(sys, "ps1"):
            how += f" after {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        counts = self._counts | started_collectives(open_groups())
        if groups is not None:
            counts = started_collectives(groups)
        self._farewell = replace(self._report, counts=_by_name(counts), gone=how.rstrip("."))
        self._wake.set()
        self._thread.join(2 * self._silence)
        _monitors.remove(self)

    def _run(self) -> None:
        while self._farewell is None:
            self._wake.wait(self._tick)
            self._wake.clear()
            try:
                self._take_turn()
            except dist.DistError:  # the store has gone without a word
                self._store = None
                if self._host is not None:
                    self._departed.setdefault(self._host, Report(gone=SILENT))
                self._wake.set()
        with contextlib.suppress(dist.DistError):
            self._say_farewell(self._farewell)

    def _take_turn(self) -> None:
        if self._farewell is not None:
            return
        if not dist.is_initialized():
            gone = "has destroyed its process group"
            self._farewell = replace(self._report, gone=gone)
            self._answered.set()
            return
        self._post_report()
        self._read_news()
        if self._failed_in is None:
            self._end_if_deserted()
            self._examine_overdue()
        elif not self._answered.is_set():
            if verdict := self._ask("failure"):
                self._explanation = verdict.text
                _say(verdict.text)
            self._answered.set()

    # Reporting

    def _post_report(self) -> None:
        now, counts = time.monotonic(), started_collectives(open_groups()) or self._counts
        self._unchanged_since = {
            channel: self._unchanged_since[channel] if self._counts.get(channel) == count else now
            for channel, count in counts.items()
        }
        moved, self._counts = counts != self._counts, counts
        place = self._failed_in or (Place() if moved else self.place())
        if moved or (self._report.place and place.text != self._report.place):
            self._still_since = now
        failed, beat = self._failed_in is not None, self._report.beat + 1
        self._report = Report(beat, _by_name(counts), place.text, place.communicating, failed)
        if self._store is not None:
            self._store.post(self._rank, self._report)

    def _read_news(self) -> None:
        if (store := self._store) is None or (news := store.news()) == self._news:
            return
        self._news = news
        if (verdict := store.verdict()) != self._heard and verdict is not None:
            self._heard = verdict
            if self._rank in verdict.waiting and self._failed_in is None:
                self._examined = dict(self._counts)
                _say(verdict.text)
        leavers = {store.first_to_leave(c.name) for c in self._counts if not c.blocks_host}
        ranks = {rank for rank in (*leavers, self._host) if rank is not None}
        if ranks := ranks - self._departed.keys():
            self._departed |= {
                rank: each for rank, each in store.reports(ranks).items() if each.gone
            }
        if self._host in self._departed:  # torch would log a warning for a request that is too late
            store.sign_off()
            self._store = None

    def _say_farewell(self, report: Report) -> None:
        if (store := self._store) is None:
            return
        self._store = None
        on_devices = [name for name in report.counts if not name.startswith("gloo")]
        store.post_farewell(self._rank, report, on_devices)
        store.sign_off()
        deadline = time.monotonic() + self._silence
        while self._rank == self._host and time.monotonic() < deadline:
            if store.all_signed_off():
                break
            time.sleep(_POLL)

    # Looking into waits

    def _end_if_deserted(self) -> None:
        """End the process if its device waits for a rank that has left. Gloo notices by itself."""
        deserted = any(
            report.counts.get(channel.name, count) < count
            for channel, count in self._counts.items()
            for report in self._departed.values()
            if not channel.blocks_host
        )
        if deserted and self._report.place and (verdict := self._ask("desertion")):
            _say(verdict.text)
            # Aborting the communicator instead would let the host go on with what was never sent.
            os._exit(1)

    def _examine_overdue(self) -> None:
        """Speak just before a wait times out. A group that merely lies idle looks the same."""
        now = time.monotonic()
        for channel, count in list(self._counts.items()):
            timeout = channel.timeout or self._timeout
            if channel.blocks_host:  # its error is explained too, but the program may catch that
                waited = now - self._still_since if self._report.communicating else 0
                overdue = waited > timeout - 3 * self._tick
            else:
                waited = now - self._unchanged_since.get(channel, now)
                overdue = waited > timeout - min(_WATCHDOG_MARGIN, timeout / 3)
            if overdue and count and self._examined.get(channel) != count and self._store:
                self._examined[channel] = count
                if self._store.claim(f"{channel.name} at {count}"):
                    self._examine(self._store, channel, count)

    def _examine(self, store: ReportStore, channel: Channel, count: int) -> None:
        def is_ahead(reports: dict[int, Report]) -> bool:
            return any(each.counts.get(channel.name, count) < count for each in reports.values())

        # One stop makes many groups overdue at once, and one round of reports serves them all.
        if is_ahead(store.reports(channel.ranks)) and store.claim(question := f"{self._news}"):
            if is_ahead(reports := self._fresh_reports(store)):
                store.post_verdict(question, diagnose(reports, self._rank))
            else:
                store.announce()
            self._read_news()

    def _ask(self, question: str) -> Verdict | None:
        """Have the first rank that asks find the answer for all."""
        deadline = time.monotonic() + 2 * self._silence
        if (store := self._store) is not None and store.claim(question):
            store.post_verdict(question, diagnose(self._fresh_reports(store), self._rank))
        while self._store is not None and time.monotonic() < deadline:
            if verdict := self._store.verdict(question):
                return verdict
            time.sleep(self._tick / 4)
            self._post_report()
        relayed = any(report.failed for report in self._departed.values())
        if self._heard is not None and (relayed or self._rank in self._heard.waiting):
            return self._heard
        reports = {**self._departed, self._rank: self._report}
        return diagnose(reports, self._rank) if self._departed else None

    def _fresh_reports(self, store: ReportStore) -> dict[int, Report]:
        """Return fresh reports. It takes two, since a rank shows its place once it stands still."""
        first = store.reports(range(store.size))
        reports, deadline = dict(first), time.monotonic() + self._silence
        unheard = {rank for rank, report in first.items() if not report.gone}
        while unheard and time.monotonic() < deadline:
            time.sleep(self._tick / 2)
            self._post_report()
            reports |= store.reports(unheard)
            unheard = {
                rank
                for rank in unheard
                if not reports[rank].gone and reports[rank].beat < first[rank].beat + 2
            }
        silent = [rank for rank in unheard if reports[rank].beat == first[rank].beat]
        return reports | {rank: replace(reports[rank], gone=SILENT) for rank in silent}


def who_is_missing(failed_in: Place) -> str | None:
    """Return why a collective has failed, from the newest context that knows."""
    return next(filter(None, (monitor.explain(failed_in) for monitor in _monitors[::-1])), None)


def what_is_awaited() -> str | None:
    """For a launcher whose own time is up: return whom this rank waits for, if it seems to wait."""
    for monitor in _monitors[::-1]:
        if (place := monitor.place()).communicating:
            return monitor.explain(place)
    return None


def leave_all(how: str) -> None:
    """Tell the other ranks that this one will start no more collectives."""
    for monitor in _monitors[::-1]:
        monitor.leave(how)


def _leave_at_exit() -> None:
    leave_all("has exited")


def _lost_peer_behind(error: BaseException | None) -> BaseException | None:
    seen = set()
    while error is not None and id(error) not in seen:
        if lost_peer(error):
            return error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None


def _by_name(counts: dict[Channel, int]) -> dict[str, int]:
    return {channel.name: count for channel, count in counts.items()}


def _say(text: str) -> None:
    heading, now = text.partition(".")[0], time.monotonic()
    if now > _said_at.get(heading, -_SAME_STOP) + _SAME_STOP:
        _said_at[heading] = now
        sys.stderr.write(f"mindspeed_mm: {text}\n")
        sys.stderr.flush()
    for listener in listeners:
        listener(text)
