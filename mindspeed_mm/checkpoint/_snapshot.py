"""Reading one version of a checkpoint, which another job may replace at any moment.

A save never changes a data file; it deletes it. A file that is open stays readable on most file
systems. On the others, such as NFS, reading it fails, and the load has to start again. That is why
nothing here is mapped into memory: the same failure would then be a SIGBUS.
"""

from __future__ import annotations

import errno
import json
import os
import resource
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .folder import DATA_FILE, USE_ANOTHER, manifest_head, read_manifest


class Snapshot:
    """The manifest that is at `path` now, and its data files."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._head = b""
        self._descriptors: dict[str, int] = {}
        self._starts: dict[str, dict[str, int]] = {}
        self.manifest: dict[str, Any] = {}

    def open(self) -> None:
        """Read the manifest, and check that every file is there with its size."""
        self._head = manifest_head(self._path)
        self.manifest = read_manifest(self._path)
        # A large job writes more files than a small one may hold open. The rest are read by name.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        for name, record in self.manifest["files"].items():
            file = self._path / name
            if not DATA_FILE.fullmatch(name) or not file.is_file():
                raise FileNotFoundError(f"{file} is missing from the checkpoint. {USE_ANOTHER}")
            if (size := file.stat().st_size) != record["bytes"]:
                fault = "truncated" if size < record["bytes"] else "corrupted"
                raise ValueError(
                    f"{file} is {fault}: it has {size} bytes, not {record['bytes']}. {USE_ANOTHER}"
                )
            if limit == resource.RLIM_INFINITY or len(self._descriptors) < limit // 4:
                self._descriptors[name] = os.open(file, os.O_RDONLY)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def is_outdated(self) -> bool:
        """Say whether `path` has stopped holding this version."""
        return manifest_head(self._path) != self._head

    def verify(self, rank: int, ranks: int) -> None:
        """Check this rank's part of the checksums."""
        segments = [
            (name, number * record["segment_bytes"], record, crc)
            for name, record in self.manifest["files"].items()
            for number, crc in enumerate(record["crc32"])
        ]
        for name, start, record, crc in segments[rank::ranks]:
            data = self._bytes(name, start, min(record["segment_bytes"], record["bytes"] - start))
            if zlib.crc32(data) != crc:
                raise ValueError(
                    f"{self._path / name} is corrupted: the checksum of bytes {start} to "
                    f"{start + len(data) - 1} does not match. {USE_ANOTHER}"
                )

    def read_entry(self, name: str, entry: str, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` with the bytes of a tensor in the file `name`, from `offset` on."""
        if name not in self._starts:
            length = int.from_bytes(self._bytes(name, 0, 8), "little")
            header = json.loads(self._bytes(name, 8, length))
            header.pop("__metadata__", None)
            self._starts[name] = {k: 8 + length + v["data_offsets"][0] for k, v in header.items()}
        self._read(name, self._starts[name][entry] + offset, buffer)

    def _bytes(self, name: str, start: int, size: int) -> bytearray:
        data = bytearray(size)
        self._read(name, start, memoryview(data))
        return data

    def _read(self, name: str, start: int, buffer: memoryview) -> None:
        try:
            with self._descriptor(name) as descriptor:
                while buffer:
                    if not (count := os.preadv(descriptor, [buffer], start)):
                        raise OSError(errno.EIO, "The file was cut short while it was being read")
                    start, buffer = start + count, buffer[count:]
        except OSError as error:  # a read names no file
            raise OSError(error.errno, error.strerror, str(self._path / name)) from None

    @contextmanager
    def _descriptor(self, name: str) -> Iterator[int]:
        if name in self._descriptors:
            yield self._descriptors[name]
        else:
            with (self._path / name).open("rb", buffering=0) as stream:
                yield stream.fileno()
