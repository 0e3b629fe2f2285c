"""A checkpoint on disk: a safetensors file per rank, and a manifest that names them.

A save writes files under new names and then replaces the manifest, which is one step. So the folder
holds a whole checkpoint at every instant. A first save works in a hidden folder and renames that.

Internal.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ._mounts import is_clutter, remove, require_file_rename, require_folder_rename
from .files import replacing, sync_folder, write_durably
from .json_files import read_json
from .model_state import listed

FORMAT = "mindspeed-mm checkpoint"
VERSION = 1
MANIFEST = "checkpoint.json"
SEGMENT_BYTES = 32 * 2**20  # each has its own checksum, so that the ranks can share the checking
DATA_FILE = re.compile(r"rank-\d+\.[0-9a-f]{12}\.safetensors")
USE_ANOTHER = "Copy the checkpoint again, or load an earlier one."

_LOCK = ".saving"
_PARTIAL_MANIFEST = re.compile(rf"{re.escape(MANIFEST)}\.[0-9a-f]{{12}}\.partial")


def data_file(rank: int, token: str) -> str:
    return f"rank-{rank:05}.{token}.safetensors"


def is_checkpoint(path: Path) -> bool:
    return FORMAT.encode() in manifest_head(path)


def manifest_head(path: Path) -> bytes:
    """Return the manifest's start, which names the format and differs from save to save."""
    with suppress(OSError):
        if (path / MANIFEST).is_file():
            with (path / MANIFEST).open("rb") as stream:
                return stream.read(100)
    return b""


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
        manifest = {"format": FORMAT, "version": VERSION, "crc32": _crc_of(content), **content}
        sync_folder(self.folder)
        with replacing(self.folder / MANIFEST) as partial:
            write_durably(partial, [json.dumps(manifest).encode()])
        if self.folder != self.path:
            try:
                self.folder = self.folder.rename(self.path)
            except OSError as error:
                raise OSError(
                    f"The checkpoint is whole in {self.folder}, which could not be renamed to "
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


def read_manifest(path: Path) -> dict[str, Any]:
    file = path / MANIFEST
    if path.is_file():
        raise ValueError(
            f"{path} is a file, but a checkpoint is a folder. Read a file of weights with "
            "mindspeed_mm.models.common.checkpoint.load_checkpoint."
        )
    if not file.is_file():
        raise FileNotFoundError(
            f"There is no checkpoint at {path}: {file if path.exists() else 'it'} does not exist. "
            "Pass a folder that mindspeed_mm.checkpoint.save has written."
        )
    try:
        content = read_json(file)
        stated, version, crc = content.pop("format"), content.pop("version"), content.pop("crc32")
    except (ValueError, LookupError, TypeError, AttributeError):
        stated = None
    if stated != FORMAT:
        raise ValueError(f"{file} is truncated, or is no {FORMAT}. {USE_ANOTHER}")
    if version != VERSION:
        raise ValueError(
            f"{file} has format version {version}, but this release reads version {VERSION}. "
            "Upgrade mindspeed-mm."
        )
    if crc != _crc_of(content):
        raise ValueError(f"{file} is corrupted: its checksum does not match. {USE_ANOTHER}")
    return content


def _crc_of(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def write_data_file(file: Path, pieces: Iterable[bytes | memoryview]) -> dict[str, Any]:
    """Write a file, and return what the manifest records to check it by."""
    record: dict[str, Any] = {"bytes": 0, "segment_bytes": SEGMENT_BYTES, "crc32": []}

    def summed() -> Iterator[memoryview]:
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                used = record["bytes"] % SEGMENT_BYTES
                head, rest = rest[: SEGMENT_BYTES - used], rest[SEGMENT_BYTES - used :]
                record["crc32"].append(zlib.crc32(head, record["crc32"].pop() if used else 0))
                record["bytes"] += len(head)
                yield head

    write_durably(file, summed())
    return record
