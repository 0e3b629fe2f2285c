"""Transformer blocks that give one device's numbers in any parallel layout."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .stock import parallelize

__all__ = ["parallelize"]  # each package has its own
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Import torch only on first use, since pytest loads this package in every project."""
    if name != "parallelize":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .stock import parallelize

    return parallelize
