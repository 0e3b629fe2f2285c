"""Compare what a rank holds with its shard of a formula's results. Nothing is sent."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.parameters.pieces import cut_like, local_piece
from mindspeed_mm.parallel.parameters.weights import weights_of
from mindspeed_mm.testing.comparing.tensors import Difference, compare

from .check import Findings
from .networks import Expected, Tensors, after_backward, gradient_of

# Rounding adds up over a block's operators, so in 16 bits these are wider than a single layer's.
LIMITS = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-2, torch.bfloat16: 3e-1}


def compare_step(
    parallel: ParallelContext, module: nn.Module, outputs: Tensors, expected: Expected
) -> Findings:
    """Compare the results of a forward and a backward pass, whose gradients have been reduced."""
    limit = LIMITS[next(module.parameters()).dtype]
    found: Findings = {"output": [], "gradients": []}
    for name, x in after_backward(outputs).items():
        kind = "gradients" if outputs[name].is_leaf else "output"
        found[kind].append(compare_tokens(parallel, name, x, expected.tokens[name], limit))
    found["gradients"] += compare_shards(module, "gradient", gradient_of, expected.gradients, limit)
    return found


def compare_tokens(
    parallel: ParallelContext, name: str, own: Tensor, full: Tensor, limit: float
) -> Difference:
    part = parallel.split_sequence(full, 0) if full.dim() else full
    return compare(name, own, part, limit, scale=_size(full))


def compare_shards(
    module: nn.Module,
    what: str,
    read: Callable[[Tensor], Tensor],
    full_tensors: Tensors,
    limit: float,
) -> list[Difference]:
    """Compare `read(parameter)` with this rank's part, under TP and FSDP, of the full tensor."""
    differences = []
    for weight in weights_of(module):
        full, held = full_tensors[weight.name], read(weight.parameter).detach()
        part = cut_like(full if weight.shard is None else weight.shard.cut(full), held)
        name, scale = f"the {what} of {weight.name}", _size(full)
        differences.append(compare(name, local_piece(held), part, limit, scale=scale))
    return differences


def _size(full: Tensor) -> float:
    """The root mean square. A formula's results are finite, which allows this one pass."""
    return full.norm().item() / full.numel() ** 0.5
