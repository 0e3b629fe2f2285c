"""From a folder or a name on the Hugging Face Hub to the files of one model."""

from __future__ import annotations

import codecs
import os
import re
import socket
import warnings
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mindspeed_mm.checkpoint.json_files import read_config
from mindspeed_mm.checkpoint.weight_files import WeightNames, files_in_index
from mindspeed_mm.parallel.mesh.agreement import gather_results, require_same
from mindspeed_mm.parallel.mesh.group import Group

from ._config import with_whole_token_ids

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
_PIPELINE_INDEX = "model_index.json"
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
# What tokenizers and processors read. It is saved with the weights.
_COMPANIONS = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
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


Choose = Callable[[dict[str, Any]], WeightNames]  # from a config, which it may also refuse


@dataclass(frozen=True)
class Hub:
    """The options of huggingface_hub's downloads."""

    revision: str | None = None
    token: str | bool | None = None
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Source:
    """A folder with a config.json, and usually weights."""

    folder: Path

    def config(self) -> dict[str, Any]:
        return read_config(self.folder / CONFIG)

    def generation_config(self) -> dict[str, Any] | None:
        path = self.folder / GENERATION_CONFIG
        return with_whole_token_ids(read_config(path)) if path.exists() else None

    def has_adapter(self) -> bool:
        return (self.folder / _ADAPTER_FILES[0]).is_file()

    def has_second_transformer(self) -> bool:
        """Wan 2.2 has one for the noisy steps, and `transformer_2` for the others."""
        index = self.folder.parent / _PIPELINE_INDEX
        entry = read_config(index).get("transformer_2") if index.is_file() else None
        return self.folder.name == "transformer" and isinstance(entry, list) and any(entry)

    def companions(self) -> dict[str, bytes]:
        paths = (path for pattern in _COMPANIONS for path in self.folder.glob(pattern))
        # transformers cannot read a file that starts with a byte order mark.
        return {
            path.relative_to(self.folder).as_posix(): path.read_bytes().removeprefix(
                codecs.BOM_UTF8
            )
            for path in paths
            if path.is_file()
        }


def find_source(
    name: str | os.PathLike[str],
    group: Group,
    subfolder: str | None,
    hub: Hub,
    choose: Choose | None = None,
) -> Source:
    """Find a model's files, on every rank of `group`. One rank of each host downloads them.

    Without `choose`, only the config is downloaded.
    """
    path = Path(name).expanduser()
    may_be_remote = isinstance(name, str) and _HUB_NAME.fullmatch(name) is not None
    ranks = gather_results(group, lambda: (socket.gethostname(), path.is_dir()))
    if may_be_remote and not any(is_local for _, is_local in ranks):
        hosts = [host for host, _ in ranks]
        path = _once_per_host(group, hosts, lambda: _download(str(name), subfolder, hub, choose))
    elif (revision := hub.revision) is not None:
        raise ValueError(f"revision={revision!r} is for hub names, but {name} is a path. Omit it.")
    folders = gather_results(group, lambda: str(_model_folder(path, subfolder)))
    return Source(Path(folders[group.rank]))


def _subfolders(subfolder: str | None) -> list[str]:
    return ["", "transformer"] if subfolder is None else [subfolder]


def _model_folder(root: Path, subfolder: str | None) -> Path:
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder. Pass the one that holds {CONFIG}.")
    candidates = [root / name for name in _subfolders(subfolder)]
    if (root / _PIPELINE_INDEX).exists():
        candidates.reverse()  # a config.json beside a pipeline's index is not its transformer's
    for folder in candidates:
        if (folder / CONFIG).is_file():
            return folder
    if (root / _ADAPTER_FILES[0]).is_file():
        raise FileNotFoundError(
            f"{root} holds an adapter and no {CONFIG}. Load its base model, and then call "
            "mindspeed_mm.models.common.lora.load_adapter(model, folder)."
        )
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
            folders = gather_results(group, lambda: job.result() if job.done() else None)
    commits = [{"revision": Path(folders[hosts.index(host)]).name} for host in hosts]
    require_same(group, commits, "Pass revision=, so that all hosts load the same weights.")
    return Path(folders[leader])


def _download(name: str, subfolder: str | None, hub: Hub, choose: Choose | None) -> str:
    """Fetch one model's files, and none of the other models and formats in its repository."""
    configs = [Path(folder, CONFIG).as_posix() for folder in _subfolders(subfolder)]
    root = _snapshot(name, hub, [*configs, _PIPELINE_INDEX], quiet=True)
    if choose is None:
        return str(root)
    folder = _model_folder(root, subfolder)
    names = choose(read_config(folder / CONFIG))

    def fetch(files: Collection[str], quiet: bool = False) -> None:
        paths = [(folder / file).relative_to(root).as_posix() for file in files]
        is_cached = all((folder / file).exists() for file in files)
        _snapshot(name, replace(hub, revision=root.name), paths, quiet or is_cached)

    fetch([*_COMPANIONS, GENERATION_CONFIG, *_ADAPTER_FILES], quiet=True)
    for entry in names.entries:
        fetch([entry], quiet=entry.endswith(".json"))
        if (folder / entry).exists():
            if entry.endswith(".json"):
                fetch(files_in_index(folder / entry))
            break
    return str(root)


def _snapshot(name: str, hub: Hub, patterns: list[str], quiet: bool) -> Path:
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

    options: dict[str, Any] = {"revision": None, "tqdm_class": NoBar if quiet else None}
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, **options | hub.given()))
    except Exception as error:  # the errors of its HTTP client have no common base with its own
        reason = " ".join(str(error).split())
        if cached := getattr(error, "snapshot_path", None):
            # Offline, with a part of the files. Whatever is needed and missing raises later.
            warnings.warn(reason, stacklevel=2)
            return Path(cached)
        raise OSError(
            f"{name} is no folder, and the hub did not supply it: {reason} If the download was "
            "cut, try again. It keeps the files that have arrived."
        ) from error
