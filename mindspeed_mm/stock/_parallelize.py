"""Turn a stock model into one that shards its activations."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.parameters.shard import require_module

from . import _transformers
from ._blocks import Block, find_blocks, halves, is_callable
from ._calls import Passes, is_wrapped, wrap

M = TypeVar("M", bound=nn.Module)


def parallelize(
    model: M,
    *,
    blocks: Iterable[nn.Module] | None = None,
    dim: int | None = None,
    parallel: ParallelContext | None = None,
) -> M:
    """Shard the activations of an unmodified model over the CP ranks, and return the same model.

    Its class, its parameters and its state dict stay as they are. All ranks of a replica then call
    it with the same full inputs, and get the full outputs of one device. Call
    `parallel.reduce_gradients(model)` after backward. An operator that cannot run sharded runs
    replicated, and the first one inside a block gives a `ReplicationWarning`.

    Args:
        model: A model of diffusers or transformers, or any other made of plain torch modules. It
            must have the same weights on all ranks.
        blocks: The submodules whose first input is sharded. The default is a transformer's repeated
            blocks, a VAE's encoder and decoder, or a convolutional network as a whole.
        dim: The sharded dim of that input. The default is the longer of the height and the width
            for a convolutional block, and otherwise the longest dim but the last.
        parallel: The context, which must have no tensor parallelism. The default is the current
            one.
    """
    require_module(model)
    parallel = get_parallel_context() if parallel is None else parallel
    _check(model, dim, parallel)
    chosen = set(find_blocks(model)) if blocks is None else _given_blocks(model, blocks)
    if not chosen:
        raise ValueError(
            f"{type(model).__name__} has no blocks to shard. Pass the modules that do most of its "
            "work as blocks=[...], or blocks=[model] to shard its first input."
        )
    passes = Passes(parallel)
    # Between the calls of an autoencoder's halves, its own code tiles and samples full tensors.
    unwrapped = [model] if blocks is None and halves(model) else []
    for module in model.modules():
        if module in chosen:
            wrap(module, passes, Block.of(module, dim))
        elif is_callable(module) and module not in unwrapped and chosen & set(module.modules()):
            wrap(module, passes, None)
    vars(model).update(_parallel_context=parallel, _parallel_passes=passes)
    _transformers.register_for(model)
    parallel.watch(model)
    return model


def passes_of(model: nn.Module) -> list[Passes]:
    """Return the state of each parallelized model inside `model`, such as a PEFT wrapper."""
    return [vars(m)["_parallel_passes"] for m in model.modules() if "_parallel_passes" in vars(m)]


def _check(model: nn.Module, dim: int | None, parallel: ParallelContext) -> None:
    name = type(model).__name__
    parallel.check_usable()
    if parallel.tp_size > 1:
        raise ValueError(
            f"parallelize shards activations only, but the context has tensor_model_parallel_size="
            f"{parallel.tp_size}. Use context parallelism alone, with parallel.fully_shard for "
            "large weights. For tensor parallelism, use the layers of mindspeed_mm.models.common."
        )
    if dim is not None and type(dim) is not int:
        raise TypeError(f"dim={dim!r} must be an int, or None to choose the dim in each call.")
    if passes_of(model) or any(map(is_wrapped, model.modules())):
        raise ValueError(
            f"{name} is parallelized already, or a part of it is. Call parallelize once."
        )
    for path, module in model.named_modules():
        if isinstance(module, ParallelLayer) and module.parallel.cp_size > 1:
            raise ValueError(
                f"{name} has our layer {type(module).__name__} at {path!r}, which shards its "
                "tokens already. Leave out parallelize, or call it on the stock part alone."
            )


def _given_blocks(model: nn.Module, blocks: Iterable[nn.Module]) -> set[nn.Module]:
    if isinstance(blocks, nn.Module) and not isinstance(blocks, Iterable):
        raise TypeError(
            f"blocks is one {type(blocks).__name__}. Pass a list, as in blocks=[module]."
        )
    modules, blocks = set(model.modules()), list(blocks)
    for block in blocks:
        if not (isinstance(block, nn.Module) and block in modules and is_callable(block)):
            raise ValueError(
                f"blocks holds a {type(block).__name__}, which is no submodule of the model with a "
                "forward. Pass the blocks themselves, such as model.blocks."
            )
    return set(blocks)
