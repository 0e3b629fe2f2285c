"""The one finder of the files that hold a model's weights. Internal."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from ._clutter import is_clutter
from .json_files import read_json
from .messages import listed

_STEMS = {"transformers": "model", "diffusers": "diffusion_pytorch_model"}
_ANY_NAME = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "*model.bin")


@dataclass(frozen=True)
class WeightNames:
    """What transformers or diffusers calls the files of a model's weights."""

    library: str
    variant: str | None = None

    def __post_init__(self) -> None:
        if self.variant is not None and not re.fullmatch(r"[\w-]+", str(self.variant)):
            raise ValueError(f"variant={self.variant!r} must be a word, such as 'fp16'.")

    @property
    def single(self) -> str:
        return self.shard(1, 1)

    @property
    def index(self) -> str:
        return f"{_STEMS[self.library]}.safetensors.index{self._suffix}.json"

    @property
    def any_shard(self) -> str:
        return f"{_STEMS[self.library]}{self._suffix}-?????-of-?????.safetensors"

    def shard(self, number: int, count: int) -> str:
        place = f"-{number:05d}-of-{count:05d}" if count > 1 else ""
        return f"{_STEMS[self.library]}{self._suffix}{place}.safetensors"

    @property
    def entries(self) -> list[str]:
        """The files to look for. Saving over a folder can leave both, so the order is theirs."""
        libraries = sorted(_STEMS, key=lambda library: library != self.library)
        pairs = ((x.single, x.index) for x in (replace(self, library=name) for name in libraries))
        return [
            name for pair in pairs for name in pair[:: -1 if self.library == "diffusers" else 1]
        ]

    @property
    def _suffix(self) -> str:
        return "" if self.variant is None else f".{self.variant}"


def find_weights(folder: Path, names: WeightNames | None = None) -> Path:
    """Return the one file of weights in `folder`, or the index of many.

    Args:
        names: what a library calls them. If None, any name will do.
    """
    for pattern in _ANY_NAME if names is None else names.entries:
        found = sorted(file for file in folder.glob(pattern) if not is_clutter(file.name))
        if len(found) == 1:
            return found[0]
        if found:
            several = listed(file.name for file in found)
            raise ValueError(f"{folder} holds several sets of weights: {several}. Name one file.")
    if names is None:
        raise FileNotFoundError(f"{folder} holds no .safetensors file. Name the file to load.")
    raise FileNotFoundError(
        f"{folder} has none of {', '.join(names.entries)}. Only safetensors are read: "
        "load other weights with transformers or diffusers, and call save_pretrained there."
    )


def files_in_index(index: Path) -> list[str]:
    """Return the names of the files that an index lists."""
    try:
        return sorted(str(Path(name)) for name in set(read_json(index)["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{index} is not an index with a 'weight_map': {error!r}. Fetch it again."
        ) from None
