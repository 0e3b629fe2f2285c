"""The file format of all recordings: safetensors, with their origin in the metadata."""

import datetime
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mindspeed_mm import __version__


def write_file(
    path: Path, kind: str, version: str, tensors: dict[str, Tensor], metadata: dict[str, str]
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".tmp")
    unfinished.write_bytes(save(tensors, {"format": kind, "version": version} | metadata))
    unfinished.replace(path)


def read_file(path: Path, kind: str, version: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}). Restore or record it again.") from None
    if metadata.pop("format", None) != kind:
        what = kind.removeprefix("mindspeed-mm ")
        raise ValueError(f"{path} is not a {what}. Record one with --update-golden.")
    if (found := metadata.pop("version", None)) != version:
        raise ValueError(
            f"{path} has format version {found}, but mindspeed-mm {__version__} reads "
            f"version {version}. Upgrade it, or record the output again."
        )
    return tensors, metadata


def unreadable(path: Path, load: Callable[[Path], object]) -> str | None:
    """Return why an update must write `path` whatever it held, if it must."""
    if not path.exists():
        return "New."
    try:
        load(path)
    except ValueError:
        return "It could not be read."
    return None


def missing_file(path: Path) -> str:
    return f"{path} does not exist. Record it with `pytest --update-golden`."


def origin_of(source: str, device: str) -> dict[str, str]:
    return {
        "source": source,
        "device": device,
        "torch": str(torch.__version__),
        "mindspeed_mm": __version__,
        "date": datetime.date.today().isoformat(),
    }


def describe_file(path: Path, origin: Mapping[str, str]) -> str:
    return f"{path} ({', '.join(f'{key}: {value}' for key, value in sorted(origin.items()))})"
