"""Write a file so that a crash never leaves half of it. Internal."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ._mounts import partial_name, remove, require_file_rename


def write_durably(file: Path, pieces: Iterable[bytes | memoryview]) -> None:
    try:
        with file.open("wb") as stream:
            for piece in pieces:
                stream.write(piece)
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:  # a full disk names no file
        raise OSError(error.errno, error.strerror or str(error), str(file)) from None


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yield a file to write. It takes the place of `file` in one step, if nothing fails.

    A file system that could not take that step is refused before anything is written.
    """
    require_file_rename(file)
    partial = partial_name(file)
    try:
        yield partial
        partial.replace(file)
        sync_folder(file.parent)
    finally:
        remove(partial)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
