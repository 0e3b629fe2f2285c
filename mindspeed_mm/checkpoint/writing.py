"""Write a sharded model as full tensors, gathering one at a time. Internal."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from pathlib import Path

import torch
from torch import Tensor, nn

from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.context import context_of
from mindspeed_mm.parallel.mesh.agreement import gather_results

from .atomic_writes import replacing, write_durably
from .files import PathLike
from .held import Held
from .model_state import ModelState
from .ranks import require_one_stage
from .safetensors_format import DTYPE_CODES, Spec, bytes_of, safetensors_header
from .weights import Part, Rename, file_shapes, parts_of


def export(
    path: PathLike,
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    rename: Rename | None = None,
    amend: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
) -> None:
    """Write the full model to one safetensors file, which other tools can read.

    All ranks must call it. They gather one tensor at a time, and the first rank writes. The file
    appears only once it is complete. A tied weight is written once, under its first name.

    Args:
        path: The file to write. Its name must end in ".safetensors".
        model: The model, which may be wrapped by `ddp` or `fully_shard`.
        dtype: What to cast floating-point tensors to. With None, each keeps its own dtype.
        rename: A function from a name in the model to the name in the file. It may return None to
            leave the tensor out. For a fused weight, it may return a list with a name for each
            part. A `*` in a name writes a tensor for each index along dim 0, such as each expert.
        amend: For some names in the model, a function that turns the full tensor into the one to
            write. It must keep the shape.
    """

    def one_file(specs: Mapping[str, Spec]) -> dict[str, Path]:
        if Path(path).suffix != ".safetensors" or Path(path).is_dir():
            raise ValueError(f"{path} must name a file that ends in .safetensors.")
        return dict.fromkeys(specs, Path(path))

    write_weights(context_of(model), ModelState(model), one_file, dtype, rename, amend or {})


def write_weights(
    context: ParallelContext,
    state: ModelState,
    choose_files: Callable[[Mapping[str, Spec]], dict[str, Path]],
    dtype: torch.dtype | None,
    rename: Rename | None,
    amend: Mapping[str, Callable[[Tensor], Tensor]],
) -> None:
    """Do the work of `export`.

    Args:
        choose_files: gives each tensor's file. A file takes consecutive tensors.
    """
    require_one_stage(context)
    group = context.groups.stage_host
    parts: list[Part] = []
    specs: dict[str, Spec] = {}
    files: dict[str, Path] = {}

    def plan() -> None:
        state.require_values()
        for held, names in state.aliases().items():
            parts.extend(next(filter(None, (parts_of(n, held, rename) for n in names)), []))
        uncast = state.wide | {state.tensors[name] for name in state.settings}
        specs.update(_lay_out(parts, dtype, uncast))
        files.update(choose_files(specs))

    gather_results(group, plan)
    changes = {state.tensors[name]: change for name, change in amend.items()}
    pieces = _gathered(parts, specs, changes)

    def write() -> None:
        try:
            if group.rank == 0:
                for path, in_file in groupby(parts, key=lambda part: files[part.stored.key]):
                    keys = [part.stored.key for part in in_file]
                    header = safetensors_header({key: specs[key] for key in keys})
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with replacing(path) as partial:
                        values = map(bytes_of, islice(pieces, len(keys)))
                        write_durably(partial, chain([header], values))
        finally:
            for _ in pieces:  # every rank takes part in every gather, also after a failure
                pass

    gather_results(group, write)


def _lay_out(parts: list[Part], dtype: torch.dtype | None, uncast: set[Held]) -> dict[str, Spec]:
    """Return the file's tensors, and sort `parts` into the order of their bytes."""
    if dtype is not None and not dtype.is_floating_point:
        raise ValueError(f"dtype={dtype} must be a floating-point dtype, or None.")
    shapes, specs = file_shapes(parts), {}
    filled = dict.fromkeys(shapes, 0)
    for part in sorted(parts, key=lambda part: part.stored.start or 0):
        key, own = part.stored.key, part.held.tensor.dtype
        is_cast = own.is_floating_point and part.held not in uncast
        specs[key] = Spec(dtype if dtype and is_cast else own, shapes[key])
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
    parts: Sequence[Part],
    specs: Mapping[str, Spec],
    changes: Mapping[Held, Callable[[Tensor], Tensor]],
) -> Iterator[Tensor]:
    for held, of_tensor in groupby(parts, key=lambda part: part.held):
        full = changes[held](held.gather()) if held in changes else held.gather()
        for part in of_tensor:
            yield part.of(full).to(specs[part.stored.key].dtype)
