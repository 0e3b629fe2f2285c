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

from .file_keys import EACH, TRANSPOSED, literal_key
from .files import PathLike, open_together, open_weights, spec_in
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
# A name may have the `*` or the `.mT` of `file_keys`.
Rename = Callable[[str], str | Sequence[str | Stored] | None]


_STATE_DICT = "The state dict"


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Part(NamedTuple):
    """Rows of a tensor of the model, and their place in a file. `stored.shape` is always set.

    Attributes:
        entry: an index along dim 0, if the file has a tensor for each. `rows` are then along dim 1.
        transposed: whether the file has the last two axes swapped.
    """

    held: Held
    rows: Span
    stored: Stored
    entry: int | None = None
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.held.shape if self.entry is None else self.held.shape[1:]
        return (self.rows.size, *shape[1:]) if shape else ()

    def of(self, full: Tensor) -> Tensor:
        """Return this part of the full tensor, with its axes in the file's order."""
        values = full if self.entry is None else full[self.entry]
        values = self.rows.of(values, 0) if values.dim() else values
        return values.mT if self.transposed else values

    def as_found_in(self, source: Mapping[str, Tensor]) -> Part:
        """A tensor that may be transposed is not, if it has our own shape."""
        if self.transposed and tuple(spec_in(source, self.stored.key).shape) == self.shape:
            return self._replace(stored=replace(self.stored, shape=self.shape), transposed=False)
        return self

    def box_in(self, source: Mapping[str, Tensor]) -> Box:
        values = source[self.stored.key]
        if self.stored.start is not None:
            values = values.narrow(0, self.stored.start, (self.stored.shape or ())[0])
        corner = (self.rows.start, *[0] * len(self.shape))[: len(self.shape)]
        values = values.mT if self.transposed else values.reshape(self.shape)
        if self.entry is None:
            return Box(corner, values)
        return Box((self.entry, *corner), values[None])


def parts_of(name: str, held: Held, rename: Rename | None) -> list[Part]:
    places = name if rename is None else rename(name) or ()
    places = [places] if isinstance(places, str) else places
    if any(isinstance(place, str) and EACH in place.split(".") for place in places):
        return _series(name, held, places)
    rows = rows_of_parts(name, held, len(places))
    return [_part(name, held, *pair) for pair in zip(places, rows, strict=True)]


def _series(name: str, held: Held, places: Sequence[str | Stored]) -> list[Part]:
    """Each index along dim 0 has tensors of its own, which split dim 1 evenly."""
    numbered = [place for place in places if isinstance(place, str) and EACH in place.split(".")]
    if len(numbered) < len(places) or len(held.shape) < 2 or held.shape[1] % len(places):
        raise ValueError(
            f"{name} has shape {list(held.shape)}, which cannot become {list(places)}. Every name "
            f"needs a {EACH} for the index along dim 0, and their number must divide dim 1."
        )
    rows = Partition.balanced(held.shape[1], len(places)).spans
    return [
        _part(name, held, *pair, entry)
        for entry in range(held.shape[0])
        for pair in zip(numbered, rows, strict=True)
    ]


def _part(name: str, held: Held, place: str | Stored, rows: Span, entry: int | None = None) -> Part:
    stored = Stored(literal_key(place, entry or 0)) if isinstance(place, str) else place
    part = Part(held, rows, stored, entry)
    own = part.shape
    shape = own if stored.shape is None else tuple(stored.shape)
    if isinstance(place, str) and place.endswith(TRANSPOSED):
        # As in transformers, which has only the shape to go by, square matrices stay as they are.
        shape = (*own[:-2], *reversed(own[-2:]))
        part = part._replace(transposed=shape != own)
    if math.prod(shape) != math.prod(own):
        raise ValueError(f"{name} has shape {list(own)}, which cannot become {place}.")
    return part._replace(stored=replace(stored, shape=shape))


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
        if assign and held not in settings:
            dtype = spec_in(tensors, parts[0].stored.key).dtype
            dtype = torch.promote_types(dtype, torch.float32) if held in state.wide else dtype
            _renew(held.tensor, dtype, context.device)
        held.fill([part.box_in(tensors) for part in _needed_here(held, parts)])
    if assign:
        state.note_loaded()
        state.restore_settings()
    else:
        state.finish_loading({})
    return mismatch


def _needed_here(held: Held, parts: Sequence[Part]) -> Sequence[Part]:
    """Leave out the tensors of a series that belong to other ranks."""
    if parts[0].entry is None:
        return parts
    own = {box.corner[0] + index for box in held.boxes() for index in range(len(box.values))}
    return [part for part in parts if part.entry in own]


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
    found = {key: spec_in(tensors, key) for key in shapes}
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
            plan[held] = [part.as_found_in(source) for part in present[0]]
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
