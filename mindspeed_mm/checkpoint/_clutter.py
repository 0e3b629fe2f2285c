"""The entries that a file system puts into a folder by itself."""

from __future__ import annotations

# By ext4 and XFS, Windows, macOS, and network storage. The others' names start with a dot.
_SYSTEM_NAMES = frozenset(
    {
        "lost+found",
        "system volume information",
        "$recycle.bin",
        "thumbs.db",
        "desktop.ini",
        "__macosx",
        "~snapshot",
        "#snapshot",
        "#recycle",
        "@eadir",
        "@recycle",
        "@recently-snapshot",
    }
)


def is_clutter(name: str) -> bool:
    """Say whether a folder's entry is hidden or the system's, and so nobody's data."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES
