"""From a folder or a name on the Hugging Face Hub to the files of one model."""

from __future__ import annotations

import codecs
import os
import re
import socket
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindspeed_mm.parallel.agreement import require_same, share
from mindspeed_mm.parallel.group import Group

from ._config import read_json

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHT_STEMS = {"transformers": "model", "diffusers": "diffusion_pytorch_model"}
_SINGLE_FILES = [f"{stem}.safetensors" for stem in WEIGHT_STEMS.values()]
_INDEXES = [f"{file}.index.json" for file in _SINGLE_FILES]
# What tokenizers and processors read. It travels with the weights.
_COMPANIONS = (
    "added_tokens.json",
    "chat_template.*",
    "merges.txt",
    "*processor_config.json",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.*",
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HEARTBEAT_SECONDS = 1.0


@dataclass(frozen=True)
class Source:
    """A folder with a config.json, and usually weights."""

    folder: Path

    def config(self) -> dict[str, Any]:
        return read_json(self.folder / CONFIG)

    def generation_config(self) -> dict[str, Any] | None:
        path = self.folder / GENERATION_CONFIG
        return read_json(path) if path.exists() else None

    def weights(self, library: str) -> Path:
        """Return the one safetensors file, or the index of many."""
        # Saving over a folder can leave both. Read the one that the library itself would.
        names = _INDEXES + _SINGLE_FILES if library == "diffusers" else _SINGLE_FILES + _INDEXES
        for name in names:
            if (self.folder / name).is_file():
                return self.folder / name
        raise FileNotFoundError(
            f"{self.folder} has none of {', '.join(names)}. Only safetensors are read: "
            "load other weights with transformers or diffusers, and call save_pretrained there."
        )

    def companions(self) -> dict[str, bytes]:
        paths = (path for pattern in _COMPANIONS for path in self.folder.glob(pattern))
        # transformers cannot read a file that starts with a byte order mark.
        return {p.name: p.read_bytes().removeprefix(codecs.BOM_UTF8) for p in paths if p.is_file()}


def locate(
    name: str | os.PathLike[str],
    group: Group,
    *,
    subfolder: str | None = None,
    revision: str | None = None,
    weights: bool = True,
) -> Source:
    """Find a model's files, on every rank of `group`. One rank of each host downloads them."""
    path = Path(name).expanduser()
    may_be_remote = isinstance(name, str) and _HUB_NAME.fullmatch(name) is not None
    ranks = share(group, lambda: (socket.gethostname(), path.is_dir()))
    if may_be_remote and not any(is_local for _, is_local in ranks):
        hosts = [host for host, _ in ranks]
        path = _once_per_host(
            group, hosts, lambda: _download(str(name), subfolder, revision, weights)
        )
    elif revision is not None:
        raise ValueError(f"revision={revision!r} is for hub names, but {name} is a path. Omit it.")
    folders = share(group, lambda: str(_model_folder(path, subfolder)))
    return Source(Path(folders[group.rank]))


def _subfolders(subfolder: str | None) -> list[str]:
    return ["", "transformer"] if subfolder is None else [subfolder]


def _model_folder(root: Path, subfolder: str | None) -> Path:
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder. Pass the one that holds {CONFIG}.")
    candidates = [root / name for name in _subfolders(subfolder)]
    if (root / "model_index.json").exists():
        candidates.reverse()  # a config.json beside a pipeline's index is not its transformer's
    for folder in candidates:
        if (folder / CONFIG).is_file():
            return folder
    raise FileNotFoundError(
        f"There is no {CONFIG} in {' or '.join(map(str, candidates))}. Pass a folder that "
        "save_pretrained wrote, with subfolder= if the model lies below it."
    )


def _once_per_host(group: Group, hosts: list[str], download: Callable[[], str]) -> Path:
    if group.size == 1:
        return Path(download())
    leader = hosts.index(hosts[group.rank])
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(download if leader == group.rank else str)
        # A download may outlast the group's timeout, so the ranks meet again and again.
        folders: list[Any] = [None]
        while None in folders:
            wait([job], _HEARTBEAT_SECONDS)
            folders = share(group, lambda: job.result() if job.done() else None)
    commits = [{"revision": Path(folders[hosts.index(host)]).name} for host in hosts]
    require_same(group, commits, "Pass revision=, so that all hosts load the same weights.")
    return Path(folders[leader])


def _download(name: str, subfolder: str | None, revision: str | None, weights: bool) -> str:
    """Fetch one model's files, and none of the other models and formats in its repository."""
    configs = [Path(folder, CONFIG).as_posix() for folder in _subfolders(subfolder)]
    root = _snapshot(name, revision, [*configs, "model_index.json"], quiet=True)
    if not weights:
        return str(root)
    folder = _model_folder(root, subfolder)

    def fetch(files: Iterable[str], quiet: bool) -> None:
        paths = [(folder / file).relative_to(root).as_posix() for file in files]
        _snapshot(name, root.name, paths, quiet)

    fetch([*_INDEXES, *_COMPANIONS, GENERATION_CONFIG], quiet=True)
    if index := next((folder / file for file in _INDEXES if (folder / file).exists()), None):
        shards = set(read_json(index).get("weight_map", {}).values())
        fetch(shards, quiet=all((folder / file).exists() for file in shards))
    else:
        fetch(_SINGLE_FILES, quiet=any((folder / file).exists() for file in _SINGLE_FILES))
    return str(root)


def _snapshot(name: str, revision: str | None, patterns: list[str], quiet: bool) -> Path:
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm
    except ImportError as error:
        raise ModuleNotFoundError(
            f"{name} is no folder, and names on the hub need `pip install mindspeed-mm[hub]`.",
            name="huggingface_hub",
        ) from error

    class NoBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    options: dict[str, Any] = {"revision": revision, "tqdm_class": NoBar if quiet else None}
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, **options))
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        if cached := getattr(error, "snapshot_path", None):
            # Offline, with a part of the files. Whatever is needed and missing raises later.
            warnings.warn(reason, stacklevel=2)
            return Path(cached)
        raise OSError(f"{name} is no folder, and the hub did not supply it: {reason}") from error
