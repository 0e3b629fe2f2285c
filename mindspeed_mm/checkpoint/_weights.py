"""Between a sharded model and files of whole tensors, whose names and shapes may differ."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mindspeed_mm.parallel.agreement import share
from mindspeed_mm.parallel.partition import Partition, Span

from ._files import (
    DTYPE_CODES,
    PathLike,
    Spec,
    bytes_of,
    open_weights,
    replacing,
    safetensors_header,
    share_opening,
    write_durably,
)
from ._held import Box, Held
from ._model import ModelState, context_of, listed, require_one_stage


@dataclass(frozen=True)
class Stored:
    """Where a tensor of the model, or one part of a fused one, lies in a file.

    Args:
        key: the name of the file's tensor.
        shape: the shape in the file, if the same values are laid out in another one there.
        start: its first row, if it is only some rows of the file's tensor.
    """

    key: str
    shape: tuple[int, ...] | None = None
    start: int | None = None


# From a name in the model to the file's tensors, stacked on dim 0. Nothing means: leave it out.
Rename = Callable[[str], str | Sequence[str | Stored] | None]


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class _Part(NamedTuple):
    """Rows of a tensor of the model, and their place in a file. `stored.shape` is always set."""

    held: Held
    rows: Span
    stored: Stored

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows.size, *self.held.shape[1:]) if self.held.shape else ()

    def box_in(self, source: Mapping[str, Tensor]) -> Box:
        values = source[self.stored.key]
        if self.stored.start is not None:
            values = values.narrow(0, self.stored.start, (self.stored.shape or ())[0])
        corner = (self.rows.start, *[0] * len(self.shape))[: len(self.shape)]
        return Box(corner, values.reshape(self.shape))


def _parts(name: str, held: Held, rename: Rename | None) -> list[_Part]:
    places = name if rename is None else rename(name) or ()
    places = [places] if isinstance(places, str) else places
    parts = []
    for place, rows in zip(places, _rows(name, held, len(places)), strict=True):
        part = _Part(held, rows, Stored(place) if isinstance(place, str) else place)
        shape = part.shape if part.stored.shape is None else tuple(part.stored.shape)
        if math.prod(shape) != math.prod(part.shape):
            raise ValueError(f"{name} has shape {list(part.shape)}, which cannot become {place}.")
        parts.append(part._replace(stored=replace(part.stored, shape=shape)))
    return parts


def _rows(name: str, held: Held, count: int) -> Sequence[Span]:
    """Cut dim 0 into the parts of a fused weight; where it declares none, into equal ones."""
    length, shard = held.shape[0] if held.shape else 1, held.shard
    if count <= 1:
        return [Span(0, length)] * count
    if shard is not None and shard.dim == 0 and len(shard.local_spans) == count:
        by_part = list(zip(*shard.spans, strict=True))
        return [Span(min(s.start for s in part), max(s.stop for s in part)) for part in by_part]
    if length % count:
        raise ValueError(f"{name} has {length} rows, which do not make {count} equal tensors.")
    return Partition.balanced(length, count).spans


def _file_shapes(parts: Sequence[_Part]) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor in the file. One that is sliced ends with its last slice."""
    shapes: dict[str, tuple[int, ...]] = {}
    for part in parts:
        key, shape = part.stored.key, part.stored.shape or ()
        if part.stored.start is not None:
            shape = (part.stored.start + shape[0], *shape[1:])
        shapes[key] = max(shape, shapes.get(key, ()))
    return shapes


def load_weights(
    model: nn.Module,
    source: PathLike | Mapping[str, Tensor],
    rename: Rename | None = None,
    *,
    ignore: Sequence[str] = (),
    strict: bool = True,
    assign: bool = False,
) -> Mismatch:
    """Fill `model` from whole tensors, of which each rank reads its own slices. A collective.

    Whatever does not fit raises on every rank, before any weight has changed.

    Args:
        ignore: patterns of keys in `source` that the model may have no use for.
        strict: whether a missing or unexpected tensor is an error. A wrong shape always is.
        assign: whether the model's tensors take the file's dtype, and memory if they have none.
    """
    context = context_of(model)
    state = ModelState(model)
    origin = "The state dict" if isinstance(source, Mapping) else str(source)
    tensors: Mapping[str, Tensor] = {}
    plan: dict[Held, list[_Part]] = {}
    mismatch = Mismatch([], [])

    def check() -> None:
        nonlocal tensors, plan, mismatch
        tensors = source if isinstance(source, Mapping) else open_weights(source)
        if not assign:
            state.require_values()
        plan, mismatch = _match(state, tensors, rename, ignore)
        shapes = _file_shapes([*chain.from_iterable(plan.values())])
        found = {key: tensors[key].shape for key in shapes}
        # With nothing in common, it is another model's file or its keys have a prefix.
        fatal = mismatch if strict or not plan else Mismatch([], [])
        require_fit(origin, *fatal, {key: (found[key], shapes[key]) for key in shapes})

    share_opening(context.groups.stage_host, None if isinstance(source, Mapping) else source, check)
    for held, parts in plan.items():
        boxes = [part.box_in(tensors) for part in parts]
        if assign:
            _renew(held.tensor, boxes[0].values.dtype, context.device)
        held.fill(boxes)
    if assign:
        state.note_loaded()
    else:
        state.finish_loading({})
    return mismatch


def _match(
    state: ModelState, source: Mapping[str, Tensor], rename: Rename | None, ignore: Sequence[str]
) -> tuple[dict[Held, list[_Part]], Mismatch]:
    plan, missing, known = {}, [], set()
    for held, names in state.aliases().items():
        choices = [parts for name in names if (parts := _parts(name, held, rename))]
        known |= {part.stored.key for parts in choices for part in parts}
        present = [parts for parts in choices if all(p.stored.key in source for p in parts)]
        if present:
            plan[held] = present[0]
        elif choices:
            missing += [part.stored.key for part in choices[0] if part.stored.key not in source]
    stray = [key for key in source if key not in known]
    unexpected = [key for key in stray if not any(fnmatchcase(key, each) for each in ignore)]
    return plan, Mismatch(missing, unexpected)


def require_fit(
    origin: str,
    missing: Sequence[str],
    unexpected: Sequence[str],
    shapes: Mapping[str, tuple[Sequence[int], Sequence[int]]],
) -> None:
    """Raise unless stored tensors fit a model. `shapes` pairs a stored shape with the model's."""
    misshapen = [
        f"{key} is {list(stored)} but the model needs {list(needed)}"
        for key, (stored, needed) in shapes.items()
        if tuple(stored) != tuple(needed)
    ]
    faults = {"Missing": missing, "Unexpected": unexpected, "Wrong shape": misshapen}
    if found := [f"{fault}: {listed(keys)}." for fault, keys in faults.items() if keys]:
        raise ValueError(
            f"{origin} does not fit this model, so nothing was loaded. {' '.join(found)} "
            "Build the model with the settings that the weights were saved from."
        )


def _renew(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    """Give a tensor new memory. It stays the same object, so ties and optimizers survive."""
    if tensor.is_meta or tensor.dtype != dtype:
        new = torch.empty_like(tensor, dtype=dtype, device=device if tensor.is_meta else None)
        if isinstance(tensor, nn.Parameter):
            new = nn.Parameter(new, tensor.requires_grad)
        new.__dict__.update(tensor.__dict__)
        torch.utils.swap_tensors(tensor, new)


def export(
    path: PathLike,
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    rename: Rename | None = None,
    amend: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
) -> None:
    """Write the whole model to one safetensors file, gathering a tensor at a time. A collective.

    The file appears in one step. A tied weight is written once, under its first name.

    Args:
        dtype: what to cast floating-point tensors to. None keeps each one's own.
        rename: gives the name in the file for a name in the model; for a fused weight, a list with
            a name per part; None to leave the tensor out.
        amend: by a name in the model, what turns the whole tensor into the one to write.
    """
    context = context_of(model)
    require_one_stage(context)
    group, state, path = context.groups.stage_host, ModelState(model), Path(path)
    parts: list[_Part] = []
    specs: dict[str, Spec] = {}

    def plan() -> None:
        state.require_values()
        if path.suffix != ".safetensors" or path.is_dir():
            raise ValueError(f"{path} must name a file that ends in .safetensors.")
        for held, names in state.aliases().items():
            parts.extend(next(filter(None, (_parts(n, held, rename) for n in names)), []))
        specs.update(_lay_out(parts, dtype))

    share(group, plan)
    changes = {state.tensors[name]: change for name, change in (amend or {}).items()}
    pieces = _gathered(parts, specs, changes)

    def write() -> None:
        try:
            if group.rank == 0:
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as partial:
                    write_durably(
                        partial, chain([safetensors_header(specs)], map(bytes_of, pieces))
                    )
        finally:
            for _ in pieces:  # every rank takes part in every gather, also after a failure
                pass

    share(group, write)


def _lay_out(parts: list[_Part], dtype: torch.dtype | None) -> dict[str, Spec]:
    """Return the file's tensors, and sort `parts` into the order of their bytes."""
    if dtype is not None and not dtype.is_floating_point:
        raise ValueError(f"dtype={dtype} must be a floating-point dtype, or None.")
    shapes, specs = _file_shapes(parts), {}
    filled = dict.fromkeys(shapes, 0)
    for part in sorted(parts, key=lambda part: part.stored.start or 0):
        key, own = part.stored.key, part.held.tensor.dtype
        specs[key] = Spec(dtype if dtype and own.is_floating_point else own, shapes[key])
        if specs[key].dtype not in DTYPE_CODES:
            raise ValueError(
                f"{key} has dtype {specs[key].dtype}, which cannot be exported. "
                "Leave it out with rename=, or register it with persistent=False."
            )
        if (part.stored.start or 0) * math.prod(shapes[key][1:]) != filled[key]:
            raise ValueError(f"The tensors that are renamed to {key} overlap or leave a gap.")
        filled[key] += math.prod(part.shape)
    specs = dict(sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize))
    place = {key: number for number, key in enumerate(specs)}
    parts.sort(key=lambda part: (place[part.stored.key], part.stored.start or 0))
    return specs


def _gathered(
    parts: Sequence[_Part],
    specs: Mapping[str, Spec],
    changes: Mapping[Held, Callable[[Tensor], Tensor]],
) -> Iterator[Tensor]:
    for held, run in groupby(parts, key=lambda part: part.held):
        whole = changes[held](held.gather()) if held in changes else held.gather()
        for part in run:
            rows = part.rows.of(whole, 0) if whole.dim() else whole
            yield rows.to(specs[part.stored.key].dtype)
