"""Reading weight files without loading them, and writing safetensors a tensor at a time."""

from __future__ import annotations

import json
import math
import os
import pickle
import uuid
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ._model import listed

PathLike = str | os.PathLike[str]

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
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
        path = _weights_in(path)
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


def _weights_in(folder: Path) -> Path:
    for pattern in ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "*model.bin"):
        found = sorted(folder.glob(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            names = listed(file.name for file in found)
            raise ValueError(f"{folder} holds several sets of weights: {names}. Name one file.")
    raise FileNotFoundError(f"{folder} holds no .safetensors file. Name the file to load.")


def _open_index(index: Path) -> Mapping[str, Tensor]:
    try:
        file_of = json.loads(index.read_text(encoding="utf-8-sig"))["weight_map"]
        files = [index.parent / name for name in sorted(set(file_of.values()))]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{index} is not an index with a 'weight_map': {error!r}. Fetch it again."
        ) from None
    if all(file.suffix == ".safetensors" for file in files):
        return _Safetensors(files)
    return {name: tensor for file in files for name, tensor in _unpickle_tensors(file).items()}


class _Safetensors(Mapping[str, Tensor]):
    """Each tensor maps its file anew, so that its pages leave memory together with it."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._file_of = {name: file for file in files for name in open_safetensors(file).keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> Tensor:
        return open_safetensors(self._file_of[name]).get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._file_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_of)

    def __len__(self) -> int:
        return len(self._file_of)


def open_safetensors(file: Path) -> Any:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing. Copy or download it again.")
    try:
        with torch.device("cpu"):
            return safe_open(file, framework="pt")
    except SafetensorError as error:
        raise ValueError(
            f"{file} ({file.stat().st_size} bytes) is truncated or is not a safetensors file: "
            f"{error}. Copy or download it again."
        ) from None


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
    """Yield a file to write. It takes the place of `file` in one step, if nothing fails."""
    partial = file.with_name(f"{file.name}.{uuid.uuid4().hex[:12]}.partial")
    try:
        yield partial
        partial.replace(file)
        sync_folder(file.parent)
    finally:
        partial.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
