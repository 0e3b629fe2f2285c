"""Open weight files without loading them. Internal."""

from __future__ import annotations

import os
import pickle
import weakref
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mindspeed_mm.parallel.mesh.agreement import gather_results, true_on_all
from mindspeed_mm.parallel.mesh.group import Group

from .messages import listed
from .safetensors_format import Spec
from .weight_files import files_in_index, find_weights

PathLike = str | os.PathLike[str]
T = TypeVar("T")

READ_ATTEMPTS = 20  # how often a load starts again because another job has saved

_BYTES_PER_MAPPING = 2**24
_BYTES_PER_NAME = 2**14  # a long header is parsed less often, or the time would be quadratic
_PICKLED = (".pt", ".pth", ".bin", ".ckpt")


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


def spec_in(tensors: Mapping[str, Tensor], name: str) -> Spec:
    """Return the dtype and the shape of a tensor, at a cost that does not depend on its size."""
    x = tensors.unread(name) if isinstance(tensors, _Safetensors) else tensors[name]
    return Spec(x.dtype, x.shape)


def _open_index(index: Path) -> Mapping[str, Tensor]:
    files = [index.parent / name for name in files_in_index(index)]
    if all(file.suffix == ".safetensors" for file in files):
        return _Safetensors(files)
    return {name: tensor for file in files for name, tensor in _unpickle_tensors(file).items()}


class _Safetensors(Mapping[str, Tensor]):
    """The tensors of several files, which are read only where they are used."""

    def __init__(self, files: Sequence[Path]) -> None:
        open_files = [_OpenFile(file) for file in files]
        self._file_of = {name: file for file in open_files for name in file.names}

    def __getitem__(self, name: str) -> Tensor:
        return self._file_of[name].tensor(name)

    def unread(self, name: str) -> Tensor:
        return self._file_of[name].unread(name)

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

    def unread(self, name: str) -> Tensor:
        """Return a tensor of which the caller reads no value."""
        return self._mapped.get_tensor(name)

    def tensor(self, name: str) -> Tensor:
        """Pages leave memory only with their mapping, and each new one parses the header again."""
        x = self.unread(name)
        self._bytes_given += x.nbytes
        if self._bytes_given > max(_BYTES_PER_MAPPING, _BYTES_PER_NAME * len(self.names)):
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
