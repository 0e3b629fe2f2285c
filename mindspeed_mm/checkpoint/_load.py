"""Load a checkpoint in any layout. Everything is checked on every rank before anything changes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from mindspeed_mm import backends
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.context import context_of
from mindspeed_mm.parallel.mesh.agreement import gather_results, require_same
from mindspeed_mm.random import RandomState, set_random_state

from . import _background
from ._boxes import BoxReader
from ._optimizer import Optimizers, as_list, decode_optimizer, merge_optimizer
from ._snapshot import Snapshot
from ._values import Node, ValueReader, entries
from .files import READ_ATTEMPTS, PathLike, replaced_too_often
from .messages import listed
from .model_state import ModelState
from .ranks import layout_of, require_one_stage
from .weights import require_fit


def load(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    into: Mapping[str, Any] | None = None,
    random_states: bool = True,
) -> Any:
    """Restore what `save` wrote, in the same or another layout, and return its `extra`.

    All ranks must call it. A damaged checkpoint, or one of another model, raises on every rank and
    changes nothing. While another job saves to `path`, all ranks get the same complete checkpoint,
    either the old or the new one.

    Args:
        path: The folder that `save` wrote.
        model: The model to fill in place. It may be wrapped by `ddp` or `fully_shard`.
        optimizer: An optimizer, or a list of them, with the class and the parameter groups that
            were saved. It need not have taken a step. With None, the saved state is ignored.
        into: Objects to restore in place from the entries of `extra` with the same keys. Each is a
            module or has a `load_state_dict`. The result holds these objects under those keys.
        random_states: Whether to restore the generators of Python, numpy and torch.
    """
    context = context_of(model)
    require_one_stage(context)
    warned: list[str] = []
    partly_loaded = False
    try:
        for _ in range(READ_ATTEMPTS):
            with closing(Snapshot(Path(path))) as snapshot:
                job = _Load(Path(path), snapshot, context)
                plan = partial(job.plan, model, optimizer, into or {}, random_states)
                if not (job.open() and job.run(job.verify) and job.run(plan)):
                    continue
                for warning in job.warnings:
                    if warning not in warned:
                        warnings.warn(warning, stacklevel=2)
                warned += job.warnings
                if job.run(job.apply):
                    return job.extra
                partly_loaded = True
        raise replaced_too_often(path)
    except (OSError, ValueError) as error:
        if not partly_loaded:
            raise
        raise OSError(
            f"{path} was deleted or replaced during the load, and its file system does not keep "
            "open files. The model is partly loaded: load a checkpoint before using it. "
            f"Starting again failed: {error}"
        ) from error


class _Load:
    """The steps of one attempt to load. Only the last one changes anything."""

    def __init__(self, path: Path, snapshot: Snapshot, context: ParallelContext) -> None:
        self._path = path
        self._snapshot = snapshot
        self._context = context
        self._group = context.groups.stage_host
        self._changes: list[Callable[[], Any]] = []
        self.warnings: list[str] = []
        self.extra: Any = None

    def run(self, step: Callable[[], None]) -> bool:
        """Take a step on all ranks. False means that a save took the files from one of them."""
        return all(gather_results(self._group, lambda: self._completes(step)))

    def _completes(self, step: Callable[[], None]) -> bool:
        try:
            step()
        except OSError:
            if self._snapshot.is_outdated():
                return False
            raise
        return True

    def open(self) -> bool:
        """Open the same checkpoint on all ranks. False means that a save came in between."""

        def open_here() -> dict[str, str] | None:
            _background.finish_latest()
            if not self._completes(self._snapshot.open):
                return None
            self._manifest = self._snapshot.manifest
            return {"checkpoint's first file": min(self._manifest["files"])}

        facts = [fact for fact in gather_results(self._group, open_here) if fact is not None]
        if len(facts) < self._group.size:
            return False
        differ = any(fact != facts[0] for fact in facts)
        if differ and any(gather_results(self._group, self._snapshot.is_outdated)):
            return False
        require_same(self._group, facts, "Load the same folder on every rank.")
        return True

    def verify(self) -> None:
        self._snapshot.verify(self._group.rank, self._group.size)

    def plan(
        self, model: nn.Module, optimizer: Optimizers, into: Mapping[str, Any], random_states: bool
    ) -> None:
        state = ModelState(model)
        self._decoder = ValueReader(BoxReader(self._snapshot), state)
        self._plan_module(state, self._document("model"), str(self._path))
        if optimizers := as_list(optimizer):
            self._plan_optimizers(optimizers)
        self._plan_extra(self._document("extra"), into)
        if random_states:
            self._plan_random_state(self._decoder.decode(self._document("random")))

    def apply(self) -> None:
        for change in self._changes:
            change()

    def _plan_module(self, state: ModelState, document: Node, origin: str) -> None:
        state.require_values()
        saved = entries(document)
        tensors = {name: n for name, n in saved.items() if isinstance(n, dict) and "shape" in n}
        absent = state.settings.keys() - tensors.keys()
        missing = [name for name in state.tensors if name not in tensors and name not in absent]
        missing += [name for name in state.others if name not in saved]
        known = state.tensors | state.others
        unexpected = [name for name in saved if name not in known]
        shared = [name for name in state.tensors if name in tensors]
        shapes = {name: (tensors[name]["shape"], state.tensors[name].shape) for name in shared}
        require_fit(origin, missing, unexpected, shapes)
        for held, names in state.aliases().items():
            if names[0] in absent:
                continue
            if len({saved[name]["key"] for name in names}) > 1:
                raise ValueError(
                    f"{listed(names)} are tied in this model, but not in {origin}. "
                    "Build the model as it was saved."
                )
            self._changes.append(partial(self._decoder.fill, held, saved[names[0]]))
        others = {name: self._decoder.decode(saved[name]) for name in state.others}
        self._changes.append(partial(state.finish_loading, others))

    def _plan_optimizers(self, optimizers: list[Any]) -> None:
        pointers, origin = self._manifest["documents"]["optimizers"], str(self._path)
        distinct = {pointer["key"]: pointer for pointer in pointers}
        documents = {key: self._decoder.document(pointer) for key, pointer in distinct.items()}
        own = documents[pointers[self._source_rank()]["key"]]
        if len(own) != len(optimizers):
            raise ValueError(
                f"{origin} was saved with {len(own)} optimizer(s), but {len(optimizers)} were "
                "given. Pass the same ones, or none to load the weights alone."
            )
        for optimizer, node, *all_ranks in zip(optimizers, own, *documents.values(), strict=True):
            saved = merge_optimizer(node, all_ranks, self._same_layout(), origin)
            state = decode_optimizer(optimizer, saved, self._decoder, self._context, origin)
            self._changes.append(partial(optimizer.load_state_dict, state))

    def _plan_extra(self, document: Node, into: Mapping[str, Any]) -> None:
        saved = entries(document)
        for key, target in into.items():
            if key not in saved:
                raise ValueError(
                    f"`into` names {key!r}, but the extra of {self._path} has only {list(saved)}. "
                    "Leave it out, or save it."
                )
            if isinstance(target, nn.Module):
                self._plan_module(ModelState(target), saved[key], f"extra[{key!r}] of {self._path}")
            elif hasattr(target, "load_state_dict"):
                value = self._decoder.decode(saved[key])
                # First, since the object may still refuse it, and then no weight has changed.
                self._changes.insert(0, partial(target.load_state_dict, value))
            else:
                raise TypeError(
                    f"into[{key!r}] is a {type(target).__name__}, which has no load_state_dict. "
                    "Take the value from what load returns."
                )
        if into:
            rest = [[key, node] for key, node in document["items"] if key not in list(into)]
            self.extra = {**self._decoder.decode(document | {"items": rest}), **into}
        else:
            self.extra = self._decoder.decode(document)

    def _plan_random_state(self, state: RandomState) -> None:
        if self._manifest["device_type"] != backends.detect_device_type():
            state = replace(state, torch_device=None)  # it means nothing to another generator
        self._changes.append(partial(set_random_state, state))

    def _same_layout(self) -> bool:
        return self._manifest["layout"] == layout_of(self._context)

    def _source_rank(self) -> int:
        """Return the saving rank whose own values this rank takes over."""
        if self._same_layout():
            return self._group.rank
        then = self._manifest["layout"]
        return self._context.dp_rank % then["dp"] * then["tp"] * then["cp"]

    def _document(self, name: str) -> Node:
        pointers = self._manifest["documents"][name]
        if not self._same_layout():
            self._note_lost_values(name, pointers)
        return self._decoder.document(pointers[self._source_rank()])

    def _note_lost_values(self, name: str, pointers: list[Node]) -> None:
        then = self._manifest["layout"]
        # With as many replicas as before, each of them keeps its own values.
        peers = then["tp"] * then["cp"] if then["dp"] == self._context.dp_size else len(pointers)
        for rank, pointer in enumerate(pointers):
            if pointer != (first := pointers[rank - rank % peers]):
                one, other = (entries(self._decoder.document(each)) for each in (pointer, first))
                places = [f"{name}[{k!r}]" for k in one | other if one.get(k) != other.get(k)]
                self.warnings.append(
                    f"{listed(places or [name], 4)} differed between the ranks that saved "
                    f"{self._path} in the layout {then}. Each replica now takes the values of one "
                    "saved replica's first rank."
                )
                return
