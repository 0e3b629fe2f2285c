"""Format the message of a failed comparison. Internal."""

from collections.abc import Sequence

_SUMMARY_LINES = 6


def report(headings: Sequence[str], complaints: Sequence[str]) -> str:
    """Return the text of a failure: what matters most, then the first few complaints."""
    shown = list(complaints[:_SUMMARY_LINES])
    if len(complaints) > len(shown):
        shown.append(f"{len(complaints) - len(shown)} more tensors differ.")
    return "\n  ".join(["\n".join(headings), *shown])


def listed(names: Sequence[str]) -> str:
    more = len(names) - _SUMMARY_LINES
    return ", ".join(names[:_SUMMARY_LINES]) + (f" and {more} more" if more > 0 else "")
