"""A checkpoint on disk: a safetensors file per rank, and a manifest that names them.

A save writes files under new names and then replaces the manifest, which is one step. So the folder
holds a whole checkpoint at every instant. A first save works in a hidden folder and renames that.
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

from ._files import replacing, sync_folder, write_durably
from ._model import listed

FORMAT = "mindspeed-mm checkpoint"
VERSION = 1
MANIFEST = "checkpoint.json"
SEGMENT_BYTES = 32 * 2**20  # each has its own checksum, so that the ranks can share the checking

_LOCK = ".saving"
_DATA_FILE = re.compile(r"rank-\d+\.[0-9a-f]{12}\.safetensors")
_PARTIAL_MANIFEST = re.compile(rf"{re.escape(MANIFEST)}\.[0-9a-f]{{12}}\.partial")
_USE_ANOTHER = "Copy the checkpoint again, or load an earlier one."


def data_file(rank: int, token: str) -> str:
    return f"rank-{rank:05}.{token}.safetensors"


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).is_file() and _claims_our_format(path / MANIFEST)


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
        self._lock = _lock(self.folder / _LOCK, path)
        self._remove_unlisted()  # what a killed save left may be what fills the disk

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
            self.folder = self.folder.rename(self.path)
            sync_folder(self.path.parent)

    def close(self) -> None:
        """Remove the files of the previous checkpoint or, after a failure, those of this one."""
        self._remove_unlisted()
        with suppress(OSError):
            (self.folder / _LOCK).unlink()
        os.close(self._lock)
        if self.folder != self.path:
            with suppress(OSError):
                self.folder.rmdir()

    def _remove_unlisted(self) -> None:
        # Under a manifest that cannot be read, every file may still be needed.
        with suppress(OSError, ValueError):
            keep = read_manifest(self.folder)["files"] if (self.folder / MANIFEST).exists() else {}
            for file in list(self.folder.iterdir()):
                if _is_ours(file.name) and file.name not in keep:
                    file.unlink(missing_ok=True)


def _is_ours(name: str) -> bool:
    return bool(_DATA_FILE.fullmatch(name) or _PARTIAL_MANIFEST.fullmatch(name))


def _require_replaceable(path: Path) -> None:
    if not path.is_dir():
        raise FileExistsError(
            f"{path} is a file, but a checkpoint is a folder. Save to a new path."
        )
    names = sorted(file.name for file in path.iterdir() if file.name != _LOCK)
    others = [name for name in names if not _is_ours(name)]
    # A damaged checkpoint may be replaced as well, so the manifest need not be readable.
    has_data = len(others) < len(names)
    if others and not (MANIFEST in others and (has_data or _claims_our_format(path / MANIFEST))):
        raise FileExistsError(
            f"{path} is not a checkpoint and holds other files: {listed(others)}. "
            "Save to a new or empty folder."
        )


def _claims_our_format(manifest: Path) -> bool:
    with manifest.open("rb") as stream:
        return FORMAT.encode() in stream.read(100)


def _lock(file: Path, path: Path) -> int:
    """Keep a second job from deleting this one's files. The lock dies with the process."""
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):  # any other: the file system has no locks
            os.close(descriptor)
            raise OSError(
                f"Another process is saving to {path}. Give each job a folder of its own."
            ) from None
    return descriptor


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
        content = json.loads(file.read_bytes())
        stated, version, crc = content.pop("format"), content.pop("version"), content.pop("crc32")
    except (ValueError, LookupError, TypeError, AttributeError):
        stated = None
    if stated != FORMAT:
        raise ValueError(f"{file} is truncated, or is no {FORMAT}. {_USE_ANOTHER}")
    if version != VERSION:
        raise ValueError(
            f"{file} has format version {version}, but this release reads version {VERSION}. "
            "Upgrade mindspeed-mm."
        )
    if crc != _crc_of(content):
        raise ValueError(f"{file} is corrupted: its checksum does not match. {_USE_ANOTHER}")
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


def verify(path: Path, files: Mapping[str, Any], rank: int, ranks: int) -> None:
    """Check that every file is there, and this rank's share of the checksums."""
    for name, record in files.items():
        file = path / name
        if not _DATA_FILE.fullmatch(name) or not file.is_file():
            raise FileNotFoundError(f"{file} is missing from the checkpoint. {_USE_ANOTHER}")
        if (size := file.stat().st_size) != record["bytes"]:
            fault = "truncated" if size < record["bytes"] else "corrupted"
            raise ValueError(
                f"{file} is {fault}: it has {size} bytes, not {record['bytes']}. {_USE_ANOTHER}"
            )
    segments = [
        (path / name, number * record["segment_bytes"], record["segment_bytes"], crc)
        for name, record in files.items()
        for number, crc in enumerate(record["crc32"])
    ]
    for file, start, size, crc in segments[rank::ranks]:
        with file.open("rb") as stream:
            stream.seek(start)
            data = stream.read(size)
        if zlib.crc32(data) != crc:
            raise ValueError(
                f"{file} is corrupted: the checksum of bytes {start} to {start + len(data) - 1} "
                f"does not match. {_USE_ANOTHER}"
            )
