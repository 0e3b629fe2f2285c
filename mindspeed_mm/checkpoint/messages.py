"""Shorten lists for error messages. Internal."""

from __future__ import annotations

from collections.abc import Iterable


def listed(items: Iterable[str], limit: int = 8) -> str:
    items = list(items)
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more
