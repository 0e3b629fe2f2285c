"""Run a user's module in any layout, from full inputs to full outputs. Internal."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.parameters.shard import Shard, named_shards

from .locations import Location
from .nested import map_tensors, named_tensors

Key = int | str  # an argument's position or keyword
ShardDim = int | tuple[int, str] | None  # `split_sequence`'s dim and `over`; None replicates
Inputs = Tensor | Sequence[Any] | Mapping[Key, Any]
C = TypeVar("C", bound="ModuleCall")

# `Module.to(dtype)` would drop the imaginary part of a complex rotary table.
_CASTS: dict[torch.dtype, Callable[[nn.Module], nn.Module]] = {
    torch.float64: nn.Module.double,
    torch.float32: nn.Module.float,
    torch.float16: nn.Module.half,
    torch.bfloat16: nn.Module.bfloat16,
}


class LocalTensor(NamedTuple):
    """What this rank holds of a tensor."""

    tensor: Tensor
    shard: Shard | None = None

    def local_part(self, full: Tensor) -> Tensor:
        return full if self.shard is None else self.shard.cut(full)


@dataclass(frozen=True)
class Pass:
    """One forward pass, on full leaves and with full outputs."""

    parallel: ParallelContext
    module: nn.Module
    leaves: dict[str, Tensor]
    output: Any
    outputs: dict[str, Tensor]

    def backward(self, upstream: Callable[[str, Tensor], Tensor]) -> dict[Location, LocalTensor]:
        """Return the reduced gradients of all inputs and parameters that take one.

        Every rank takes the same loss, so the mean of the ranks' losses is that of one device.
        """
        gradients = {name: upstream(name, x) for name, x in self.outputs.items()}
        if roots := {name: x for name, x in self.outputs.items() if x.requires_grad}:
            with self.parallel.as_current():  # ported code asks for it again when it is recomputed
                torch.autograd.backward(list(roots.values()), [gradients[name] for name in roots])
        found = {
            Location("input gradient", "", name): LocalTensor(
                self._mean_over_ranks(_gradient(leaf))
            )
            for name, leaf in self.leaves.items()
            if leaf.requires_grad
        }
        if self.parallel.groups.stage.size > 1:
            self.parallel.reduce_gradients(self.module)
        shards = {
            k: shard for k, shard in named_shards(self.module).items() if shard.group.size > 1
        }
        return found | {
            Location.of_member("parameter gradient", name): LocalTensor(
                _gradient(x), shards.get(name)
            )
            for name, x in self.module.named_parameters()
            if x.requires_grad
        }

    def _mean_over_ranks(self, x: Tensor) -> Tensor:
        stage = self.parallel.groups.stage
        if stage.size == 1:
            return x
        mean = (x.to(torch.promote_types(x.dtype, torch.float32)) / stage.size).contiguous()
        dist.all_reduce(mean, group=stage.process_group)
        return mean


@dataclass(frozen=True)
class ModuleCall:
    """The arguments of `assert_matches_one_device`, which explains them."""

    build: Callable[[], nn.Module]
    inputs: Mapping[Key, Any]
    shard_dims: Mapping[Key, ShardDim]
    output_dims: ShardDim | list[ShardDim]
    constants: Collection[Key] = ()
    dtype: torch.dtype | None = None
    perturb: float = 0.0
    tolerance: float | None = None
    keep_dtype: Collection[Key] = ()

    searches_objects: ClassVar[bool] = False  # see `map_tensors`

    @classmethod
    def of(
        cls: type[C],
        build: Callable[[], nn.Module],
        inputs: Inputs,
        sequence_dims: int | Mapping[Key, ShardDim] | None,
        output_dims: ShardDim | list[ShardDim] | Literal["same"],
        layout: Mapping[str, Any],
        **options: Any,
    ) -> C:
        """Check a user's arguments, and spell out their short forms."""
        if isinstance(build, nn.Module):
            raise TypeError(
                f"build is a {type(build).__name__}, but the module has to be built in each "
                f"layout. Pass a function that returns it: lambda: {type(build).__name__}(...)."
            )
        if "world_size" in layout:
            raise ValueError("world_size is no layout. Pass tp, cp, dp and ep, such as tp=2, cp=4.")
        arguments = _by_key(inputs)
        if isinstance(sequence_dims, int):
            sequence_dims = {next(iter(arguments), 0): sequence_dims}
        if not isinstance(sequence_dims, Mapping | None):
            raise TypeError(
                f"sequence_dims={sequence_dims!r} must be a dim of the first input, or a dict by "
                "position or keyword, such as {0: 1, 'table': (0, 'cp')}."
            )
        shard_dims = dict(sequence_dims or {})
        for option in ("constants", "keep_dtype"):
            if isinstance(options[option], str | int):
                options[option] = [options[option]]
        named = (*shard_dims, *options["constants"], *options["keep_dtype"])
        if unknown := [key for key in named if key not in arguments]:
            raise ValueError(f"{unknown} are not among the inputs, which are {list(arguments)}.")
        output_dims = (
            next(iter(shard_dims.values()), None) if output_dims == "same" else output_dims
        )
        return cls(build, arguments, shard_dims, output_dims, **options)

    def module(self, parallel: ParallelContext) -> nn.Module:
        _seed(0, parallel)
        with parallel.as_current():
            module = self.build()
            if not isinstance(module, nn.Module):
                raise TypeError(f"build returned a {type(module).__name__}. Return the module.")
            if self.dtype in _CASTS:
                return _CASTS[self.dtype](module).to(parallel.device)
            return module.to(parallel.device, self.dtype)

    def forward(self, parallel: ParallelContext, module: nn.Module) -> Pass:
        leaves: dict[str, Tensor] = {}

        def shard(key: Key, name: str, x: Tensor) -> Tensor:
            leaves[name] = leaf = self._leaf(parallel, key, x)
            # A copy, since the module may work in place, which a leaf does not allow.
            return _along(parallel.split_sequence, self.shard_dims.get(key), leaf).clone()

        given: dict[Any, Any] = {
            key: self.map(partial(shard, key), value, input_name(key))
            for key, value in self.inputs.items()
        }
        args = [given.pop(position) for position in sorted(k for k in given if isinstance(k, int))]
        _seed(2, parallel)
        with parallel.as_current():
            output = self._gather(parallel, module(*args, **given))
        outputs = self.tensors(output, "output")
        if not outputs and parallel.groups.stage.size == 1:
            raise ValueError(f"The module returned a {type(output).__name__} of no tensors.")
        return Pass(parallel, module, leaves, output, outputs)

    def map(self, function: Callable[[str, Tensor], Any], value: Any, name: str = "") -> Any:
        return map_tensors(function, value, name, objects=self.searches_objects)

    def tensors(self, value: Any, name: str) -> dict[str, Tensor]:
        return named_tensors(value, name, objects=self.searches_objects)

    def on_cpu(self, output: Any) -> Any:
        return self.map(lambda _, x: x.detach().cpu(), output)

    def _leaf(self, parallel: ParallelContext, key: Key, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x.to(parallel.device)
        dtype = None if key in self.keep_dtype else self.dtype
        leaf = x.detach().cpu().to(dtype).to(parallel.device, copy=True)
        return leaf.requires_grad_(key not in self.constants)

    def _gather(self, parallel: ParallelContext, output: Any) -> Any:
        count = len(self.tensors(output, ""))
        shard_dims = (
            self.output_dims if isinstance(self.output_dims, list) else [self.output_dims] * count
        )
        if len(shard_dims) != count:
            raise ValueError(
                f"output_dims={shard_dims} must have an entry for each of {count} tensors."
            )
        left = iter(shard_dims)
        return self.map(lambda _, x: _along(parallel.gather_sequence, next(left), x), output)


def input_name(key: Key) -> str:
    return f"input {key!r}"


def one_device_like(parallel: ParallelContext) -> ParallelContext:
    return ParallelContext.single_device(parallel.device, params_dtype=parallel.params_dtype)


def _by_key(inputs: Any) -> dict[Key, Any]:
    if isinstance(inputs, Tensor):
        return {0: inputs}
    arguments = dict(inputs) if isinstance(inputs, Mapping) else dict(enumerate(inputs))
    positions = sorted(key for key in arguments if isinstance(key, int))
    if positions != list(range(len(positions))):
        raise ValueError(f"The inputs' positions are {positions}. Number them from 0, with no gap.")
    return arguments


def _along(operation: Callable[..., Tensor], dim: ShardDim, x: Tensor) -> Tensor:
    if dim is None or x.dim() == 0:
        return x
    return operation(x, dim) if isinstance(dim, int) else operation(x, *dim)


def _seed(seed: int, parallel: ParallelContext) -> None:
    torch.default_generator.manual_seed(seed)
    backends.seed_device(seed, parallel.device)


def _gradient(x: Tensor) -> Tensor:
    return torch.zeros_like(x) if x.grad is None else x.grad.to_dense()
