"""The state dicts of modules that hold shards.

A state dict's `_metadata`, which `torch.save` keeps, says which part of each tensor it holds.

Internal.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from mindspeed_mm.backends.torch_internals import has_state_dict_hook, is_fake

from .pieces import local_piece
from .shard import shards_of

FIRST_VALUES = 16
_LABELS = "mindspeed_mm_shards"
_CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module."


def guard_state_dict(module: nn.Module) -> None:
    """Label the shards and FSDP pieces that `module` saves, and check those that it loads."""
    if not has_state_dict_hook(module, _label_shards):
        module.register_state_dict_post_hook(_label_shards)
        module.register_load_state_dict_pre_hook(_take_own_shards)


def refuse_renamed(module: nn.Module) -> None:
    """Raise if a shard has moved to another name, under which it would pass for a full tensor."""
    for name, shard in shards_of(module).items():
        if shard.group.size > 1 and name not in module._parameters and name not in module._buffers:
            raise RuntimeError(
                f"{name!r} of {type(module).__name__} is sharded over {shard.group.size} "
                f"{shard.kind} ranks, but is no longer a parameter. weight_norm, spectral_norm, "
                "prune and parametrize rename it, and would take the shard for the full weight. "
                "Apply them to a plain nn.Linear, or compute the weight from "
                "full_parameter(module, name). To change the values once, apply and remove them "
                "inside gathered_parameters(module)."
            )


def note_loaded(module: nn.Module, name: str, values: Tensor) -> None:
    """Remember the first values of a shard that was not drawn, for the drift check to skip."""
    piece = local_piece(values)
    if not piece.is_meta and not is_fake(piece):
        first = piece.detach().flatten()[:FIRST_VALUES].tolist()
        module.__dict__.setdefault("_loaded_values", {})[name] = first


def loaded_values(module: nn.Module, name: str) -> list[float]:
    return module.__dict__.get("_loaded_values", {}).get(name, [])


def _part_held(module: nn.Module, name: str, tensor: Any) -> dict[str, list]:
    """Say which part of the full tensor this is, in types that `torch.load` accepts."""
    part: dict[str, list] = {}
    shard = shards_of(module).get(name)
    if shard is not None and shard.local_length != shard.length:
        part["spans"] = [list(span) for span in shard.local_spans if span.size]
    if hasattr(tensor, "device_mesh") and tensor.device_mesh.size() > 1:
        mesh = tensor.device_mesh
        axes = zip(tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True)
        part["piece"] = [[index, count] for placement, index, count in axes if placement.is_shard()]
    return part


def _label_shards(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    refuse_renamed(module)
    for name in [*module._parameters, *module._buffers]:
        tensor, shard = state.get(prefix + name), shards_of(module).get(name)
        if not isinstance(tensor, Tensor):
            continue
        if part := _part_held(module, name, tensor):
            label = {"rank": dist.get_rank(), "shape": list(tensor.shape), "part": part}
            metadata.setdefault(_LABELS, {})[name] = label
            if _CHECKPOINT_WRAPPER in prefix and hasattr(state, "_metadata"):
                # torch's wrapper takes its name out of the keys, but not out of the metadata.
                plain = prefix.replace(_CHECKPOINT_WRAPPER, "")[:-1]
                state._metadata.setdefault(plain, {})[_LABELS] = metadata[_LABELS]
        if shard is not None and shard.group.size > 1 and not isinstance(tensor, nn.Parameter):
            # The second keeps `torch.save` from storing either.
            vars(tensor).update(__create_write_items__=_refuse_stock_dcp, __getstate__=dict)


def _refuse_stock_dcp(key: str, _: Any) -> None:
    """Distributed Checkpoint would take the ranks' shards for copies, and keep just one."""
    raise ValueError(
        f"{key} is one rank's shard, and torch.distributed.checkpoint would lose "
        "the others. Use mindspeed_mm.checkpoint.save."
    )


def _take_own_shards(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any
) -> None:
    """Let `load_state_dict` take full tensors and this rank's shards, but no other rank's."""
    refuse_renamed(module)
    errors, shards = rest[-1], shards_of(module)
    if shards:
        state.pop(f"{prefix}_extra_state", None)  # Megatron's linears save one, always None
    for name, own in (module._parameters | module._buffers).items():
        key, shard = prefix + name, shards.get(name)
        given = state.get(key)
        if own is None or not isinstance(given, Tensor):
            continue
        _refuse_foreign(key, given, metadata.get(_LABELS, {}).get(name), module, name, own)
        full = own.shape if shard is None else shard.full_shape(own.shape)
        if given.shape == own.shape:
            note_loaded(module, name, given)
        elif shard is not None and given.shape == full:
            state[key] = shard.cut(given)
            note_loaded(module, name, state[key])
        elif shard is not None and shard.group.size > 1:
            errors.append(
                f"{key} has shape {list(given.shape)}, which is neither the full "
                f"{list(full)} nor {list(own.shape)}, the shard of {shard.kind} rank "
                f"{shard.group.rank} of {shard.group.size}. Load full tensors of this model, "
                "or shards that were saved in this layout."
            )


def _refuse_foreign(
    key: str, given: Tensor, label: Any, module: nn.Module, name: str, own: Tensor
) -> None:
    # A label is stale if the caller has put a full tensor in the place of the shard.
    if label is None or label["shape"] != list(given.shape):
        return
    saved = {
        kind: where
        for kind, where in label["part"].items()
        if kind == "spans" or hasattr(given, "device_mesh")
    }
    if saved and saved != _part_held(module, name, own):
        raise RuntimeError(
            f"{key} in this state dict is only the shard that rank {label['rank']} held, and this "
            "rank holds another part of the parameter. Save full tensors: call state_dict() "
            "inside `with gathered_parameters(model):`, which all ranks enter, and load it there "
            "too. Or use mindspeed_mm.checkpoint.save."
        )
