"""Save a checkpoint. Each rank writes its own shards, and one rename then commits them all."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from mindspeed_mm import __version__, backends
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.context import NO_CONTEXT, context_of
from mindspeed_mm.parallel.mesh.agreement import gather_results, require_same
from mindspeed_mm.random import get_current_random_state

from . import _background
from ._background import BackgroundSave
from ._boxes import LocalBoxes
from ._draft import Draft
from ._optimizer import Optimizers, as_list, encode_optimizer
from ._values import ValueWriter, unsharded_tensors
from .files import PathLike
from .folder import data_file
from .messages import listed
from .model_state import ModelState
from .ranks import layout_of, require_one_stage


def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    background: bool = False,
) -> BackgroundSave | None:
    """Save a model, its optimizer and the random states, so that `load` works in any layout.

    All ranks must call it with the same arguments. Each rank writes its own shards, so nothing is
    gathered. A checkpoint that is already at `path` stays intact until the new one is complete. The
    result is a `BackgroundSave` if `background` is set, and otherwise None.

    Args:
        path: A folder that all ranks see. It must be new, empty or a checkpoint.
        model: The model, which may be wrapped by `ddp` or `fully_shard`.
        optimizer: An optimizer over the model's parameters, or a list of them.
        extra: What `load` will return. It may nest plain values, tensors and arrays. It may also
            hold modules, such as a moving average of the model, and other objects that have a
            `state_dict()`. Nothing is pickled.
        background: Whether to copy everything to host memory, and write it while training goes on.
            An error is raised by the result's `wait()`, or else by the next save or load.
    """
    path, context = Path(path), context_of(model)
    require_one_stage(context)
    _require_layout(context)
    job = _Save(path, context, background)
    job.collect(model, optimizer, extra)
    job.claim_folder()
    if background:
        return _background.start(path, job.write)
    job.write()
    return None


class _Save:
    """The steps of one save. Each is a collective, and fails on all ranks or on none."""

    def __init__(self, path: Path, context: ParallelContext, background: bool) -> None:
        # Torch takes a second to import its part, and cannot once the interpreter is exiting.
        from ._dcp import write_all

        self._write_all = write_all
        self._path = path
        self._context = context
        self._background = background
        self._group = context.groups.stage_host
        self._boxes_by_key: dict[str, LocalBoxes] = {}
        self._draft: Draft | None = None  # on the first rank

    def collect(self, model: nn.Module, optimizer: Optimizers, extra: Any) -> None:
        reports = gather_results(self._group, lambda: self._encode(model, optimizer, extra))
        facts, unsharded, self._documents = zip(*reports, strict=True)
        remedy = "Call save on every rank, with the same model and the same arguments."
        require_same(self._group, facts, remedy)
        _require_no_shards(unsharded, self._context.tp_size)

    def _encode(self, model: nn.Module, optimizer: Optimizers, extra: Any) -> tuple[Any, ...]:
        _background.finish_latest()
        encoder, optimizers = ValueWriter(ModelState(model)), as_list(optimizer)
        documents = {
            "model": encoder.module(encoder.model, "model"),
            "optimizers": [
                encode_optimizer(each, encoder, self._context, f"optimizers[{number}]")
                for number, each in enumerate(optimizers)
            ],
            "extra": encoder.encode(extra, "extra"),
            "random": encoder.encode(get_current_random_state(), "random"),
        }
        pointers = {name: encoder.store(document) for name, document in documents.items()}
        self._boxes_by_key = encoder.boxes_by_key
        if self._background:
            self._boxes_by_key = {
                key: local.snapshot() for key, local in encoder.boxes_by_key.items()
            }
        facts = {
            "checkpoint's path": str(self._path),
            "value of `background`": bool(self._background),
            "number of optimizers": len(optimizers),
            "checksum of the parameters' names, shapes and dtypes": _structure_checksum(
                encoder.model
            ),
        }
        unsharded = unsharded_tensors(documents["extra"], "extra")
        return (
            facts,
            {at: node["key"] for at, node in unsharded if "float" in node["dtype"]},
            pointers,
        )

    def claim_folder(self) -> None:
        def claim() -> list[str]:
            if self._group.rank > 0:
                return []
            self._draft = Draft(self._path)
            return [str(self._draft.folder), self._draft.token]

        try:
            folder, token = gather_results(self._group, claim)[0]
            self._file = Path(folder) / data_file(self._group.rank, token)
            if self._background:
                self._group = _background.group_for_threads(self._context)
        except BaseException:
            self._release()
            raise

    def write(self) -> None:
        try:
            self._write_all(self._boxes_by_key, self._file, self._group, self._commit)
        finally:
            self._release()

    def _commit(self, files: dict[str, Any]) -> None:
        assert self._draft is not None
        by_rank = {name: [each[name] for each in self._documents] for name in self._documents[0]}
        self._draft.commit(
            {
                "written_by": __version__,
                "device_type": backends.detect_device_type(),
                "layout": layout_of(self._context),
                "documents": by_rank,
                "files": files,
            }
        )
        self._release()  # before the other ranks return, and perhaps copy the folder

    def _release(self) -> None:
        self._boxes_by_key.clear()
        if self._draft is not None:
            self._draft.close()
            self._draft = None


def _require_layout(context: ParallelContext) -> None:
    if context is NO_CONTEXT and dist.is_initialized() and dist.get_world_size() > 1:
        raise RuntimeError(
            f"This job has {dist.get_world_size()} ranks, but the model belongs to no layout, so "
            "each would overwrite the others' checkpoint. Call initialize_model_parallel() before "
            "building the model, and save on every rank."
        )


def _structure_checksum(model: ModelState) -> int:
    tensors = model.tensors.items()
    parameters = [
        (n, h.shape, h.tensor.dtype) for n, h in tensors if isinstance(h.tensor, nn.Parameter)
    ]
    return zlib.crc32(repr(parameters).encode())


def _require_no_shards(keys_by_rank: Sequence[dict[str, str]], tp_size: int) -> None:
    """Refuse tensors in `extra` that differ between TP ranks, as their sharding is unknown."""
    for rank, keys in enumerate(keys_by_rank):
        first = keys_by_rank[rank - rank % tp_size]
        if differing := [place for place, key in keys.items() if first.get(place, key) != key]:
            raise ValueError(
                f"{listed(differing, 3)} differs between tensor-parallel ranks, so it could not be "
                "loaded in another layout. Pass the module that owns such shards, or a dict that "
                "names each like the model's own tensor, or gather them."
            )
