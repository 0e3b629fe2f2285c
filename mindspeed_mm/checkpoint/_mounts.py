"""Find out whether a mounted file system can rename, before a save depends on it."""

from __future__ import annotations

import errno
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# The disk is full, or another job has tidied up. Neither says that renames do not work.
_INCONCLUSIVE = (errno.ENOSPC, errno.EDQUOT, errno.ENOENT)
_COPY_INSTEAD = (
    "Save to a disk or a network file system, and copy the result there. It loads from the copy."
)


def partial_name(file: Path) -> Path:
    """Return an unused path next to `file`, for what is not yet complete."""
    return file.with_name(f"{file.name}.{uuid.uuid4().hex[:12]}.partial")


def require_file_rename(file: Path) -> None:
    """Try on empty files the rename that will put `file` in its place."""
    source, target = partial_name(file), partial_name(file)
    with _removing(source, target):
        try:
            source.touch(exist_ok=False)
            if replaces := file.exists():  # some mounts rename, but only to a new name
                target.touch(exist_ok=False)
        except OSError:
            return  # the real write will name the cause
        what = "one file over another" if replaces else "files"
        _try_rename(source, target, what, file, _COPY_INSTEAD)


def require_folder_rename(sibling: Path, folder: Path) -> None:
    """Try on an empty folder, next to the file `sibling`, the rename that will create `folder`."""
    source, target = partial_name(sibling), partial_name(sibling)
    with _removing(source, target):
        try:
            source.mkdir()
        except OSError:
            return  # the real write will name the cause
        remedy = f"{_COPY_INSTEAD} If the mount can rename files, create {folder} before saving."
        _try_rename(source, target, "folders", folder, remedy)


def _try_rename(source: Path, target: Path, what: str, goal: Path, remedy: str) -> None:
    try:
        source.replace(target)
    except OSError as error:
        if error.errno not in _INCONCLUSIVE:
            raise OSError(
                f"{goal} was not written, because its file system cannot rename {what} "
                f"({error.strerror}), as is usual for a mounted bucket such as S3. Without a "
                f"rename, a crash could leave it half written. {remedy}"
            ) from None


def remove(path: Path) -> None:
    """Remove a file or an empty folder, if it is there and the file system allows that."""
    with suppress(OSError):
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink()


@contextmanager
def _removing(*paths: Path) -> Iterator[None]:
    try:
        yield
    finally:
        for path in paths:
            remove(path)
