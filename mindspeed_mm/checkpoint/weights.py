"""Fill a sharded model from files of full tensors. Their names and shapes may differ from ours.

Internal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mindspeed_mm.parallel.context import context_of
from mindspeed_mm.parallel.partition import Partition, Span

from .files import PathLike, open_together, open_weights
from .held import Box, Held
from .messages import listed
from .model_state import ModelState
from .safetensors_format import Spec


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


_STATE_DICT = "The state dict"


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Part(NamedTuple):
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


def parts_of(name: str, held: Held, rename: Rename | None) -> list[Part]:
    places = name if rename is None else rename(name) or ()
    places = [places] if isinstance(places, str) else places
    parts = []
    for place, rows in zip(places, rows_of_parts(name, held, len(places)), strict=True):
        part = Part(held, rows, Stored(place) if isinstance(place, str) else place)
        shape = part.shape if part.stored.shape is None else tuple(part.stored.shape)
        if math.prod(shape) != math.prod(part.shape):
            raise ValueError(f"{name} has shape {list(part.shape)}, which cannot become {place}.")
        parts.append(part._replace(stored=replace(part.stored, shape=shape)))
    return parts


def rows_of_parts(name: str, held: Held, count: int) -> Sequence[Span]:
    """Split dim 0 into the parts of a fused weight; where it declares none, into equal ones."""
    length, shard = held.shape[0] if held.shape else 1, held.shard
    if count <= 1:
        return [Span(0, length)] * count
    if shard is not None and shard.dim == 0 and len(shard.local_spans) == count:
        by_part = list(zip(*shard.spans, strict=True))
        return [Span(min(s.start for s in part), max(s.stop for s in part)) for part in by_part]
    if length % count:
        raise ValueError(f"{name} has {length} rows, which do not make {count} equal tensors.")
    return Partition.balanced(length, count).spans


def file_shapes(parts: Sequence[Part]) -> dict[str, tuple[int, ...]]:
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
    """Fill `model` from full tensors, of which each rank reads its own slices. A collective.

    Whatever does not fit raises on every rank, before any weight has changed.

    Args:
        ignore: patterns of keys in `source` that the model may have no use for.
        strict: whether a missing or unexpected tensor is an error. A wrong shape always is.
        assign: whether the model's tensors take the file's dtype, and memory if they have none.
    """
    context = context_of(model)
    state = ModelState(model)
    origin = _STATE_DICT if isinstance(source, Mapping) else str(source)
    tensors: Mapping[str, Tensor] = {}
    plan: dict[Held, list[Part]] = {}
    mismatch = Mismatch([], [])

    def check() -> None:
        nonlocal tensors, plan, mismatch
        tensors = source if isinstance(source, Mapping) else open_weights(source)
        if not assign:
            state.require_values()
        plan, mismatch = plan_loading(state, tensors, rename, ignore, strict=strict, origin=origin)

    open_together(context.groups.stage_host, None if isinstance(source, Mapping) else source, check)
    settings = {state.tensors[name] for name in state.settings}
    for held, parts in plan.items():
        boxes = [part.box_in(tensors) for part in parts]
        if assign and held not in settings:
            _renew(held.tensor, boxes[0].values.dtype, context.device)
        held.fill(boxes)
    if assign:
        state.note_loaded()
        state.restore_settings()
    else:
        state.finish_loading({})
    return mismatch


def plan_loading(
    state: ModelState,
    tensors: Mapping[str, Tensor],
    rename: Rename | None,
    ignore: Sequence[str],
    *,
    strict: bool = True,
    origin: str = _STATE_DICT,
) -> tuple[dict[Held, list[Part]], Mismatch]:
    """Find each tensor's place in the file, or raise. No value is read."""
    plan, mismatch = _match(state, tensors, rename, ignore)
    shapes = file_shapes([*chain.from_iterable(plan.values())])
    found = {key: Spec(x.dtype, x.shape) for key in shapes for x in [tensors[key]]}
    _refuse_quantised(origin, found, mismatch.unexpected_keys)
    # With nothing in common, it is another model's file or its keys have a prefix.
    fatal = mismatch if strict or not plan else Mismatch([], [])
    require_fit(origin, *fatal, {key: (found[key].shape, shapes[key]) for key in shapes})
    return plan, mismatch


def _refuse_quantised(origin: str, found: Mapping[str, Spec], stray: Sequence[str]) -> None:
    """Tools name the factor `weight_scale`, `weight_scale_inv`, `scale_weight` or `SCB`."""
    scales = {
        layer: key
        for key in stray
        for layer, _, name in [key.rpartition(".")]
        if "scale" in name or name == "SCB"
    }
    for key, spec in found.items():
        if spec.dtype.itemsize == 1 and (scale := scales.get(key.rpartition(".")[0])):
            raise ValueError(
                f"{origin} is quantised: {key} is {spec.dtype}, and means nothing without {scale}. "
                "Nothing was loaded. Use the weights in 16 or 32 bits."
            )


def _match(
    state: ModelState, source: Mapping[str, Tensor], rename: Rename | None, ignore: Sequence[str]
) -> tuple[dict[Held, list[Part]], Mismatch]:
    plan, missing, known = {}, [], set()
    for held, names in state.aliases().items():
        choices = [parts for name in names if (parts := parts_of(name, held, rename))]
        known |= {part.stored.key for parts in choices for part in parts}
        present = [parts for parts in choices if all(p.stored.key in source for p in parts)]
        if present:
            plan[held] = present[0]
        elif choices and names[0] not in state.settings:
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
            "Build the model with the settings that the weights were saved from. In a family of "
            "your own, also check file_names."
        )


def _renew(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    """Give a tensor new memory. It stays the same object, so ties and optimizers survive."""
    if tensor.is_meta or tensor.dtype != dtype:
        new = torch.empty_like(tensor, dtype=dtype, device=device if tensor.is_meta else None)
        if isinstance(tensor, nn.Parameter):
            new = nn.Parameter(new, tensor.requires_grad)
        new.__dict__.update(tensor.__dict__)
        torch.utils.swap_tensors(tensor, new)
