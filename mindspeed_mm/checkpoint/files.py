"""Reading weight files without loading them, and writing safetensors a tensor at a time.

Internal.
"""

from __future__ import annotations

import json
import math
import os
import pickle
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mindspeed_mm.parallel.mesh.agreement import gather_results, true_on_all
from mindspeed_mm.parallel.mesh.group import Group

from ._mounts import partial_name, remove, require_file_rename
from .model_state import listed
from .weight_files import files_in_index, find_weights

PathLike = str | os.PathLike[str]
T = TypeVar("T")

READ_ATTEMPTS = 20  # how often a load starts again because another job has saved

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_BYTES_PER_MAPPING = 2**24
_PICKLED = (".pt", ".pth", ".bin", ".ckpt")


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[int]


def open_weights(path: PathLike) -> Mapping[str, Tensor]:
    """Return the tensors of a weight file, of an index of files, or of a folder that has one.

    They are mapped into memory, so only the values that are used get read.
    """
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Check the path, or fetch the file again.")
    if path.is_dir():
        path = find_weights(path)
    if path.suffix == ".json":
        return _open_index(path)
    if path.suffix == ".safetensors":
        return _Safetensors([path])
    if path.suffix in _PICKLED:
        return _unpickle_tensors(path)
    raise ValueError(
        f"{path} is not a weight file. Its name must end in one of "
        f"{listed(['.safetensors', '.index.json', *_PICKLED])}."
    )


def _open_index(index: Path) -> Mapping[str, Tensor]:
    files = [index.parent / name for name in files_in_index(index)]
    if all(file.suffix == ".safetensors" for file in files):
        return _Safetensors(files)
    return {name: tensor for file in files for name, tensor in _unpickle_tensors(file).items()}


class _Safetensors(Mapping[str, Tensor]):
    """The tensors of several files, which are read only where they are used."""

    def __init__(self, files: Sequence[Path]) -> None:
        opened = [_OpenFile(file) for file in files]
        self._file_of = {name: file for file in opened for name in file.names}

    def __getitem__(self, name: str) -> Tensor:
        return self._file_of[name].tensor(name)

    def __deepcopy__(self, memo: dict) -> _Safetensors:
        return self  # a copy of a model that waits for these weights reads the same files

    def __contains__(self, name: object) -> bool:
        return name in self._file_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_of)

    def __len__(self) -> int:
        return len(self._file_of)


class _OpenFile:
    """A safetensors file that stays the same when an export gives its name to another."""

    def __init__(self, file: Path) -> None:
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing. Copy or download it again.")
        descriptor = os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self._file = file
        # The library takes only names. This one leads to the open file, whatever became of it.
        alias = Path(f"/dev/fd/{descriptor}")
        self._alias = alias if alias.exists() else file
        self._mapped, self._bytes_given = self._map(), 0
        self.names: list[str] = self._mapped.keys()

    def tensor(self, name: str) -> Tensor:
        """Pages leave memory only with their mapping, and each new one parses the header again."""
        x = self._mapped.get_tensor(name)
        self._bytes_given += x.nbytes
        if self._bytes_given > _BYTES_PER_MAPPING:
            self._mapped, self._bytes_given = self._map(), 0
        return x

    def _map(self) -> Any:
        try:
            with torch.device("cpu"):
                return safe_open(self._alias, framework="pt")
        except SafetensorError as error:
            raise ValueError(
                f"{self._file} ({self._alias.stat().st_size} bytes) is truncated or is not a "
                f"safetensors file: {error}. Copy or download it again."
            ) from None


def open_together(group: Group, path: PathLike | None, open_here: Callable[[], T]) -> list[T]:
    """Run a step that opens the weights at `path`, so that all ranks get the same version.

    The step is repeated if any rank's file was replaced before the last rank had opened its own.
    """
    for _ in range(READ_ATTEMPTS):
        before = _version_of(path)
        results = gather_results(group, open_here)
        if true_on_all(group, _version_of(path) == before):
            return results
    raise replaced_too_often(path)


def _version_of(path: PathLike | None) -> list[tuple[int, int]]:
    if path is not None:
        with suppress(OSError):  # opening it will name the cause
            files = sorted(Path(path).glob("*.safetensors")) or [Path(path)]
            stats = [file.stat() for file in files if file.is_file()]
            return [(stat.st_ino, stat.st_mtime_ns) for stat in stats]
    return []


def replaced_too_often(path: PathLike | None) -> OSError:
    return OSError(
        f"Another job replaced {path} during each of {READ_ATTEMPTS} attempts to load it. "
        "Have that job save less often, or to a new path each time."
    )


def _unpickle_tensors(file: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{file} is corrupted, or holds objects other than tensors and plain values, which "
            "are never unpickled. Save its state dict alone, or as safetensors."
        ) from error
    except Exception as error:  # what torch raises depends on where the file breaks off
        raise ValueError(
            f"{file} is truncated or was not written by torch.save. Copy or download it again."
        ) from error
    for wrapper in ("model", "state_dict"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if not isinstance(content, Mapping):
        raise ValueError(f"{file} holds a {type(content).__name__}. Save a state dict instead.")
    return {str(name): value for name, value in content.items() if isinstance(value, Tensor)}


def safetensors_header(specs: Mapping[str, Spec]) -> bytes:
    """Return the start of a file in which the bytes of these tensors follow, in this order.

    The library's own writer wants all tensors in memory at once. Put wide dtypes first, so that
    every tensor is aligned.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, (dtype, shape) in specs.items():
        stop = start + math.prod(shape) * dtype.itemsize
        header[name] = {
            "dtype": DTYPE_CODES[dtype],
            "shape": [*shape],
            "data_offsets": [start, stop],
        }
        start = stop
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return len(text).to_bytes(8, "little") + text


def bytes_of(tensor: Tensor) -> memoryview:
    """Return a tensor's bytes. Those of a contiguous CPU tensor are not copied."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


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
