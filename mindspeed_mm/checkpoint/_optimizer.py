"""Optimizer state by parameter name, so that it is resharded together with the parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.parameters.pieces import is_fully_sharded

from ._values import Node, ShardedLike, ValueReader, ValueWriter, entries, unsharded_tensors
from .messages import listed
from .model_state import ModelState

Optimizers = Optimizer | Sequence[Optimizer] | None

# These choose the implementation, which is a matter of the device that training resumes on.
_OF_THIS_RUN = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_KEEP_THE_LAYOUT = "Resume in the layout that saved it, or load without the optimizer."


def as_list(optimizers: Optimizers) -> list[Optimizer]:
    if optimizers is None:
        return []
    given: list[Any] = list(optimizers) if isinstance(optimizers, Sequence) else [optimizers]
    if not all(hasattr(optimizer, "param_groups") for optimizer in given):
        raise TypeError(
            f"`optimizer` is a {type(optimizers).__name__}, not an optimizer or a list of them. "
            "Other values go into extra=."
        )
    return given


def encode_optimizer(
    optimizer: Optimizer, encoder: ValueWriter, context: ParallelContext, place: str
) -> Node:
    saved, names = dict(optimizer.state_dict()), _names(optimizer, encoder.model)
    groups, states = saved.pop("param_groups"), saved.pop("state")
    by_name = {}
    for name, index in _indices(groups, names).items():
        held = encoder.model.tensors[name]
        # An empty shard may get no gradient, so its step count means nothing.
        if index in states and held.tensor.numel():
            by_name[name] = {
                field: ShardedLike(name, held.like(value))
                if _per_element(value, held.tensor)
                else value
                for field, value in states[index].items()
            }
    options = [{k: v for k, v in group.items() if k not in _OF_THIS_RUN} for group in groups]
    document = {
        "class": type(optimizer).__name__,
        "cut": _sharding(optimizer, context),
        "names": names,
        "options": options,
        "state": by_name,
        "rest": saved,
    }
    return encoder.encode(document, place)


def merge_optimizer(
    own: Node, all_ranks: Sequence[Node], same_layout: bool, origin: str
) -> dict[str, Node]:
    """Add the state of shards that were empty on one rank. Across layouts, all must agree."""
    saved = entries(own)
    states = entries(saved["state"])
    for other in map(entries, all_ranks):
        differing = [] if other["options"] == saved["options"] else ["the parameter groups"]
        for name, state in entries(other["state"]).items():
            if same_layout and any(unsharded_tensors(state, name)):
                continue
            if states.setdefault(name, state) != state:
                differing.append(name)
        if differing and not same_layout:
            raise ValueError(
                f"{saved['class']}'s state of {listed(differing, 3)} differed between the ranks "
                f"that saved {origin}, so it cannot be resharded. {_KEEP_THE_LAYOUT}"
            )
    return saved | {"state": {"type": "dict", "items": list(states.items())}}


def decode_optimizer(
    optimizer: Optimizer,
    saved: dict[str, Node],
    decoder: ValueReader,
    context: ParallelContext,
    origin: str,
) -> dict[str, Any]:
    """Return the state dict for `optimizer.load_state_dict`, or say why it does not fit."""
    names = _names(optimizer, decoder.model)
    if saved["class"] != type(optimizer).__name__:
        raise ValueError(
            f"{origin} holds the state of {saved['class']}, not of {type(optimizer).__name__}. "
            "Build the same optimizer, or load without one."
        )
    _require_same_groups(saved["names"], names, origin)
    places = [place for place, _ in unsharded_tensors(saved["state"], "state")]
    if places and saved["cut"] != (sharding := _sharding(optimizer, context)):
        raise ValueError(
            f"{saved['class']}'s {listed(places, 3)} in {origin} cannot be resharded, as it is "
            f"not one value per weight. It was saved with {saved['cut']}, not {sharding}. "
            f"{_KEEP_THE_LAYOUT}"
        )
    groups = optimizer.state_dict()["param_groups"]
    index_of = _indices(groups, names)
    return {
        **decoder.decode(saved["rest"]),
        "state": {index_of[name]: state for name, state in decoder.decode(saved["state"]).items()},
        "param_groups": [
            group | options
            for group, options in zip(groups, decoder.decode(saved["options"]), strict=True)
        ],
    }


def _per_element(value: Any, parameter: Tensor) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0 and value.shape == parameter.shape


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _names(optimizer: Optimizer, model: ModelState) -> list[list[str]]:
    """Return the names of the parameters of each group."""
    name_of = {id(held.tensor): names[0] for held, names in model.aliases().items()}
    if foreign := [str(list(p.shape)) for p in _parameters(optimizer) if id(p) not in name_of]:
        raise ValueError(
            f"The optimizer has parameters that are not the model's, of shapes {listed(foreign)}."
            " Pass a module that holds them all, such as an nn.ModuleDict, and build the optimizer "
            "after fully_shard."
        )
    return [[name_of[id(p)] for p in group["params"]] for group in optimizer.param_groups]


def _indices(groups: Sequence[dict[str, Any]], names: list[list[str]]) -> dict[str, int]:
    return {
        name: index
        for group, in_group in zip(groups, names, strict=True)
        for name, index in zip(in_group, group["params"], strict=True)
    }


def _sharding(optimizer: Optimizer, context: ParallelContext) -> str:
    sharded = any(is_fully_sharded(parameter) for parameter in _parameters(optimizer))
    return f"tp={context.tp_size}" + (" under FSDP2" if sharded else "")


def _require_same_groups(saved: list[list[str]], names: list[list[str]], origin: str) -> None:
    remedy = "Build it with the same parameter groups, or load without it."
    if len(saved) != len(names):
        raise ValueError(
            f"The optimizer has {len(names)} parameter group(s), but that of {origin} had "
            f"{len(saved)}. {remedy}"
        )
    for number, (then, now) in enumerate(zip(saved, names, strict=True)):
        if differing := sorted(set(then) ^ set(now)):
            raise ValueError(
                f"Parameter group {number} of the optimizer differs from that of {origin} in "
                f"{listed(differing)}. {remedy}"
            )
