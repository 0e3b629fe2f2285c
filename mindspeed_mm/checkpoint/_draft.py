"""A checkpoint that is still being written."""

from __future__ import annotations

import errno
import fcntl
import json
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from ._clutter import is_clutter
from ._mounts import remove, require_file_rename, require_folder_rename
from .atomic_writes import replacing, sync_folder, write_durably
from .folder import (
    DATA_FILE,
    FORMAT,
    MANIFEST,
    VERSION,
    crc_of,
    is_checkpoint,
    read_manifest,
)
from .messages import listed

_LOCK = ".saving"
_PARTIAL_MANIFEST = re.compile(rf"{re.escape(MANIFEST)}\.[0-9a-f]{{12}}\.partial")


class Draft:
    """The first rank's hold on a folder, from the start of a save to its end."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.token = uuid.uuid4().hex[:12]
        self.folder = self.path
        if self.path.exists():
            _require_replaceable(self.path)
        else:
            self.folder = self.path.with_name(f".{self.path.name}.partial")
            self.folder.mkdir(parents=True, exist_ok=True)
        self._require_renames()  # before the lock, whose file such a mount may never give up
        self._lock = _lock(self.folder / _LOCK, path)
        if self.folder != self.path and self.path.exists():  # another job's first save just ended
            self.close()
            raise _busy(path)
        self._remove_unlisted()  # what a killed save left may be what fills the disk

    def _require_renames(self) -> None:
        if self.folder == self.path:
            require_file_rename(self.path / MANIFEST)
            return
        try:
            require_folder_rename(self.folder / MANIFEST, self.path)
            require_file_rename(self.folder / MANIFEST)
        except OSError:
            remove(self.folder)
            raise

    def commit(self, content: dict[str, Any]) -> None:
        for name, record in content["files"].items():
            file = self.folder / name
            if not file.is_file() or file.stat().st_size != record["bytes"]:
                raise OSError(
                    f"The first rank does not see all of {file}, which another rank wrote. "
                    "Save to a file system that all ranks share."
                )
        manifest = {"format": FORMAT, "version": VERSION, "crc32": crc_of(content), **content}
        sync_folder(self.folder)
        with replacing(self.folder / MANIFEST) as partial:
            write_durably(partial, [json.dumps(manifest).encode()])
        if self.folder != self.path:
            try:
                self.folder = self.folder.rename(self.path)
            except OSError as error:
                raise OSError(
                    f"The checkpoint is complete in {self.folder}, which could not be renamed to "
                    f"{self.path} ({error.strerror}). Load it from there, or move it."
                ) from None
            sync_folder(self.path.parent)

    def close(self) -> None:
        """Remove the files of the previous checkpoint or, after a failure, those of this one."""
        self._remove_unlisted()
        remove(self.folder / _LOCK)
        os.close(self._lock)
        if self.folder != self.path:
            remove(self.folder)

    def _remove_unlisted(self) -> None:
        # Under a manifest that cannot be read, every file may still be needed.
        with suppress(OSError, ValueError):
            keep = read_manifest(self.folder)["files"] if (self.folder / MANIFEST).exists() else {}
            for file in list(self.folder.iterdir()):
                if _is_ours(file.name) and file.name not in keep:
                    remove(file)


def _is_ours(name: str) -> bool:
    return bool(DATA_FILE.fullmatch(name) or _PARTIAL_MANIFEST.fullmatch(name))


def _require_replaceable(path: Path) -> None:
    if not path.is_dir():
        raise FileExistsError(
            f"{path} is a file, but a checkpoint is a folder. Save to a new path."
        )
    names = sorted(file.name for file in path.iterdir() if not is_clutter(file.name))
    others = [name for name in names if not _is_ours(name)]
    # A damaged checkpoint may be replaced as well, so the manifest need not be readable.
    has_data = len(others) < len(names)
    if others and not (MANIFEST in others and (has_data or is_checkpoint(path))):
        raise FileExistsError(
            f"{path} is not a checkpoint and holds other files: {listed(others)}. "
            "Save to a new or empty folder."
        )


def _lock(file: Path, path: Path) -> int:
    """Keep a second job from deleting this one's files. The lock dies with the process."""
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # A save that has just ended deleted the file, and a lock on a deleted file stops nobody.
        taken = not os.path.samestat(os.fstat(descriptor), file.stat())
    except OSError as error:  # any other code means that the file system has no locks
        taken = error.errno in (errno.EACCES, errno.EAGAIN, errno.ENOENT, errno.ESTALE)
    if taken:
        os.close(descriptor)
        raise _busy(path)
    return descriptor


def _busy(path: Path) -> OSError:
    return OSError(f"Another process is saving to {path}. Give each job a folder of its own.")
