"""The format of a checkpoint's folder.

It holds a safetensors file for each rank, and a manifest that names them.

A save writes files under new names and then replaces the manifest, which is one step. So the folder
holds a complete checkpoint at every instant. A first save works in a hidden folder and renames
that.

Internal.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .atomic_writes import write_durably
from .json_files import read_json

FORMAT = "mindspeed-mm checkpoint"
VERSION = 1
MANIFEST = "checkpoint.json"
SEGMENT_BYTES = 32 * 2**20  # each has its own checksum, so that the ranks can share the checking
DATA_FILE = re.compile(r"rank-\d+\.[0-9a-f]{12}\.safetensors")
USE_ANOTHER = "Copy the checkpoint again, or load an earlier one."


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
    if crc != crc_of(content):
        raise ValueError(f"{file} is corrupted: its checksum does not match. {USE_ANOTHER}")
    return content


def crc_of(content: Mapping[str, Any]) -> int:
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
