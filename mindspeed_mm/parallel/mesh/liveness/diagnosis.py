"""Explain from the ranks' last reports which of them are at the root of a wait. Internal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

SILENT = "does not respond: it is paused, frozen or killed"

_MOST_NAMED = 8
_MOST_SENTENCES = 4


@dataclass(frozen=True)
class Report:
    """What one rank says of itself."""

    beat: int = 0  # rises for as long as the rank's process runs
    counts: dict[str, int] = field(default_factory=dict)  # collectives started, by channel
    place: str = ""  # empty while the counts move
    communicating: bool = False
    failed: bool = False  # a collective has raised for lack of another rank
    gone: str = ""  # why it will start no more, such as "has returned"


@dataclass(frozen=True)
class Verdict:
    text: str
    waiting: list[int]


def diagnose(reports: Mapping[int, Report], asker: int) -> Verdict:
    """Name the ranks that keep `asker` waiting, directly or through ranks that wait themselves."""
    members: dict[str, dict[int, int]] = defaultdict(dict)
    for rank, report in reports.items():
        for channel, count in report.counts.items():
            members[channel][rank] = count
    lowest = {channel: min(counts.values()) for channel, counts in members.items()}

    def awaited_channels(rank: int) -> list[str]:
        report = reports[rank]
        if report.gone and not report.failed:
            return []
        # A wait on gloo shows in the stack. A device may wait while its host is anywhere.
        return [
            channel
            for channel, count in report.counts.items()
            if count > lowest[channel] and (report.communicating or not channel.startswith("gloo"))
        ]

    reached, frontier, expanded = {asker}, [asker], set()
    while frontier:
        rank = frontier.pop()
        for channel in awaited_channels(rank):
            if (channel, count := members[channel][rank]) not in expanded:
                expanded.add((channel, count))
                behind = {peer for peer, n in members[channel].items() if n < count} - reached
                reached |= behind
                frontier.extend(behind)

    waiting = {rank for rank in reports if reports[rank].failed or awaited_channels(rank)} | {asker}
    others = reports.keys() - waiting
    gone = {rank for rank in others if reports[rank].gone}
    elsewhere = gone | {rank for rank in others if not reports[rank].communicating}
    # The counts miss a rank that stopped inside a collective, and gloo's sends can blur them.
    suspects = [reached & elsewhere, gone, reached & others, elsewhere]
    if not (missing := next(filter(None, suspects), None)):
        advice = (
            "All ranks must call the same collectives in the same order. Check that all loaders "
            "give the same number of batches."
        )
        sentences = ["The ranks wait for each other.", *_waits(reports, reports, ""), advice]
        return Verdict(" ".join(sentences), sorted(reports))
    return Verdict(_describe(reports, missing, waiting), sorted(waiting))


def _describe(reports: Mapping[int, Report], missing: set[int], waiting: set[int]) -> str:
    def state(report: Report) -> str:
        return report.gone or (f"is late: it is in {report.place}" if report.place else "is late")

    causes = _by_text({rank: state(reports[rank]) for rank in missing})
    sentences = [
        f"{'each of ' if len(ranks) > 1 else ''}{name_ranks(ranks)}".capitalize() + f" {text}."
        for text, ranks in causes
    ]
    if any(reports[rank].gone not in ("", SILENT) for rank in missing):
        advice = (
            "Every rank must make the same calls. Look for an error in its log, and check that all "
            "loaders give the same number of batches."
        )
    else:
        advice = "Check its log and its host. If it only needs more time, raise the timeout."
    heading = f"The job is waiting for {name_ranks(missing)}."
    return " ".join([heading, *sentences, *_waits(reports, waiting, "a collective"), advice])


def _waits(reports: Mapping[int, Report], ranks: Iterable[int], unknown: str) -> list[str]:
    places = _by_text({rank: reports[rank].place or unknown for rank in ranks})
    return [
        f"{name_ranks(ranks).capitalize()} {'wait' if len(ranks) > 1 else 'waits'} in {place}."
        for place, ranks in places
        if place
    ]


def _by_text(texts: Mapping[int, str]) -> list[tuple[str, list[int]]]:
    ranks = defaultdict(list)
    for rank in sorted(texts):
        ranks[texts[rank]].append(rank)
    return sorted(ranks.items(), key=lambda item: -len(item[1]))[:_MOST_SENTENCES]


def name_ranks(ranks: Iterable[int]) -> str:
    names = [str(rank) for rank in sorted(ranks)]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1} more"]
    if len(names) > 1:
        return f"ranks {', '.join(names[:-1])} and {names[-1]}"
    return f"rank {''.join(names)}"
