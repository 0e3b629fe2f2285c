"""Hold a module in a parallel layout to its own results on one device."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from mindspeed_mm import backends
from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.parallel.sharding import named_shards

from ._compare import (
    Difference,
    assert_no_complaints,
    compare,
    compare_names,
    named_tensors,
    tolerance_for,
    typical_size,
)
from ._ranks import run_ranks

Key = int | str  # an argument's position or keyword
Cut = int | tuple[int, str] | None  # a dim; a dim and `over`, as in split_sequence; or whole


def assert_matches_one_device(
    build: Callable[[], nn.Module],
    inputs: Tensor | Sequence[Any] | Mapping[Key, Any],
    sequence_dims: int | Mapping[Key, Cut] | None = None,
    *,
    output_dims: Cut | list[Cut] | Literal["same"] = "same",
    constants: Collection[Key] = (),
    dtype: torch.dtype | None = None,
    perturb: float = 0.0,
    tolerance: float | None = None,
    **layout: Any,
) -> Any:
    """Fail unless a module's outputs and all its gradients are those of one device.

    Give a layout as to `run_ranks`, such as `tp=2, cp=4`, or call this on ranks whose context is
    current. It returns the parallel module's output, whole and on the CPU.

    Args:
        build: returns the module. It is called twice, each time with the right context current,
            and the parallel module loads the other's weights.
        inputs: whole inputs. A tensor, a tuple of arguments, or a dict by keyword or position.
        sequence_dims: the inputs that the module takes cut, with the dim to cut: `{"x": 0}`, or
            `{"table": (0, "cp")}` to cut over one axis. A number stands for the first input.
        output_dims: how the output tensors are cut: alike, or a list with an entry for each.
            None is whole. By default they are cut like the first of `sequence_dims`.
        constants: floating-point inputs that take no gradient, such as an additive mask.
        dtype: what to cast the module and the floating-point inputs to.
        perturb: the size of noise to add to all parameters, since zeros and ones can hide faults.
        tolerance: the allowed error, relative to an element's size plus its tensor's root mean
            square. By default one that suits the dtype: 1e-10 for float64.
    """
    __tracebackhide__ = True
    if isinstance(build, nn.Module):
        raise TypeError(
            f"build is a {type(build).__name__}, but the module has to be built in each layout. "
            f"Pass a function that returns it: lambda: {type(build).__name__}(...)."
        )
    if "world_size" in layout:
        raise ValueError("world_size is no layout. Pass tp, cp and dp, such as tp=2, cp=4.")
    arguments = _by_key(inputs)
    if isinstance(sequence_dims, int):
        sequence_dims = {next(iter(arguments)): sequence_dims}
    if not isinstance(sequence_dims, Mapping | None):
        raise TypeError(
            f"sequence_dims={sequence_dims!r} must be a dim of the first input, or a dict by "
            "position or keyword, such as {0: 1, 'table': (0, 'cp')}."
        )
    cuts = dict(sequence_dims or {})
    if unknown := [key for key in (*cuts, *constants) if key not in arguments]:
        raise ValueError(f"{unknown} are not among the inputs, which are {list(arguments)}.")
    if output_dims == "same":
        output_dims = next(iter(cuts.values()), None)
    check = Parity(build, arguments, cuts, output_dims, constants, dtype, perturb, tolerance)
    if layout:
        return run_ranks(_assert_parity, check, **layout)[0]
    if get_parallel_context().mesh is None:
        raise ValueError(
            "There is no layout to compare with one device. Pass one, such as tp=2, cp=2, or call "
            "this on ranks, after initialize_model_parallel."
        )
    return _assert_parity(get_parallel_context(), check)


def _assert_parity(parallel: ParallelContext, check: "Parity") -> Any:
    __tracebackhide__ = True
    output, differences = check.run(parallel)
    # A copy may be wrong on one rank only. Every rank reports it, so that none goes on alone.
    for rank, theirs in from_all_ranks(parallel, differences).items():
        assert_no_complaints(f"Rank {rank} of {parallel} differs from one device.", theirs)
    return pytree.tree_map_only(Tensor, lambda x: x.detach().cpu(), output)


def parity_tolerance(dtypes: Iterable[torch.dtype]) -> float:
    """In 16 bits the tolerance is a few roundings, and here both sides have theirs."""
    return max((tolerance_for([d]) * (2 if d.itemsize == 2 else 1) for d in dtypes), default=0.0)


def from_all_ranks(parallel: ParallelContext, value: Any) -> dict[int, Any]:
    group = parallel.groups.stage_host
    values = [value] * group.size
    if group.size > 1:
        dist.all_gather_object(values, value, group.process_group)
    return dict(zip(group.ranks, values, strict=True))


@dataclass(frozen=True)
class _Pass:
    """One forward pass, on whole leaves and with whole outputs."""

    module: nn.Module
    leaves: dict[str, Tensor]
    output: Any

    @property
    def outputs(self) -> dict[str, Tensor]:
        return named_tensors(self.output, "output")


@dataclass(frozen=True)
class Parity:
    """The comparison behind `assert_matches_one_device`, which explains the fields."""

    build: Callable[[], nn.Module]
    inputs: Mapping[Key, Any]
    cuts: Mapping[Key, Cut]
    output_cuts: Cut | list[Cut]
    constants: Collection[Key] = ()
    dtype: torch.dtype | None = None
    perturb: float = 0.0
    tolerance: float | None = None

    @torch.enable_grad()
    def run(self, parallel: ParallelContext) -> tuple[Any, list[Difference]]:
        """Return the parallel module's whole output, and what this rank finds to differ."""
        alone = ParallelContext.single_device(parallel.device, params_dtype=parallel.params_dtype)
        with torch.random.fork_rng(devices=[]):
            whole, sharded = self._module(alone), self._module(parallel)
            self._perturb(whole)
            sharded.load_state_dict(whole.state_dict())
            expected, actual = self._forward(alone, whole), self._forward(parallel, sharded)
        if not expected.outputs:
            raise ValueError(f"The module returned a {type(actual.output).__name__} of no tensors.")
        tolerance = self.tolerance
        if tolerance is None:
            tensors = (*expected.outputs.values(), *whole.parameters())
            tolerance = parity_tolerance(tensor.dtype for tensor in tensors)
        differences = compare_names(actual.outputs, expected.outputs) or [
            compare(name, actual.outputs[name], output, tolerance)
            for name, output in expected.outputs.items()
        ]
        shapes = [{k: x.shape for k, x in run.outputs.items()} for run in (actual, expected)]
        if all(from_all_ranks(parallel, shapes[0] == shapes[1]).values()):
            _backward(expected)
            _backward(actual)
            differences += _compare_input_gradients(parallel, actual, expected, tolerance)
            differences += _compare_parameter_gradients(parallel, sharded, whole, tolerance)
        return actual.output, differences

    def _module(self, parallel: ParallelContext) -> nn.Module:
        _seed(0, parallel)
        with parallel.as_current():
            return self.build().to(parallel.device, self.dtype)

    @torch.no_grad()
    def _perturb(self, module: nn.Module) -> None:
        generator = torch.Generator().manual_seed(1)
        for parameter in module.parameters() if self.perturb else ():
            parameter.add_(_noise_like(parameter, generator), alpha=self.perturb)

    def _forward(self, parallel: ParallelContext, module: nn.Module) -> _Pass:
        leaves: dict[str, Tensor] = {}
        given: dict[Any, Any] = {}
        for key, value in self.inputs.items():
            value = pytree.tree_map_only(Tensor, partial(self._leaf, parallel, key), value)
            leaves |= named_tensors(value, f"input {key!r}")
            split = partial(_apply_cut, parallel.split_sequence, self.cuts.get(key))
            pieces = pytree.tree_map_only(Tensor, split, value)
            # A copy, since the module may work in place, which a leaf does not allow.
            given[key] = pytree.tree_map_only(Tensor, Tensor.clone, pieces)
        args = [given.pop(position) for position in sorted(k for k in given if isinstance(k, int))]
        _seed(2, parallel)
        with parallel.as_current():
            output = module(*args, **given)
        return _Pass(module, leaves, self._gather(parallel, output))

    def _leaf(self, parallel: ParallelContext, key: Key, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x.to(parallel.device)
        leaf = x.detach().to(parallel.device, self.dtype, copy=True)
        return leaf.requires_grad_(key not in self.constants)

    def _gather(self, parallel: ParallelContext, output: Any) -> Any:
        count = len(named_tensors(output, ""))
        cuts = (
            self.output_cuts if isinstance(self.output_cuts, list) else [self.output_cuts] * count
        )
        if len(cuts) != count:
            raise ValueError(f"output_dims={cuts} must have an entry for each of {count} tensors.")
        remaining = iter(cuts)
        return pytree.tree_map_only(
            Tensor, lambda x: _apply_cut(parallel.gather_sequence, next(remaining), x), output
        )


def _by_key(inputs: Any) -> dict[Key, Any]:
    if isinstance(inputs, Tensor):
        return {0: inputs}
    arguments = dict(inputs) if isinstance(inputs, Mapping) else dict(enumerate(inputs))
    positions = sorted(key for key in arguments if isinstance(key, int))
    if positions != list(range(len(positions))):
        raise ValueError(f"The inputs' positions are {positions}. Number them from 0, with no gap.")
    return arguments


def _apply_cut(operation: Callable[..., Tensor], cut: Cut, x: Tensor) -> Tensor:
    if cut is None or x.dim() == 0:
        return x
    return operation(x, cut) if isinstance(cut, int) else operation(x, *cut)


def _seed(seed: int, parallel: ParallelContext) -> None:
    torch.default_generator.manual_seed(seed)
    backends.seed_device(seed, parallel.device)


def _noise_like(x: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(x.shape, generator=generator, dtype=torch.float32, device="cpu").to(x)


def _backward(run: _Pass) -> None:
    """Every rank takes the same loss, so the mean of the ranks' losses is that of one device."""
    generator = torch.Generator().manual_seed(3)  # all ones could hide shards out of order
    upstream = {name: _noise_like(x, generator) for name, x in run.outputs.items()}
    if roots := {name: x for name, x in run.outputs.items() if x.requires_grad}:
        torch.autograd.backward(list(roots.values()), [upstream[name] for name in roots])


def _gradient(x: Tensor) -> Tensor:
    return torch.zeros_like(x) if x.grad is None else x.grad


def _compare_input_gradients(
    parallel: ParallelContext, actual: _Pass, expected: _Pass, tolerance: float
) -> list[Difference]:
    stage, differences = parallel.groups.stage, []
    for name, leaf in actual.leaves.items():
        if leaf.requires_grad:
            mean = _gradient(leaf).to(torch.promote_types(leaf.dtype, torch.float32)) / stage.size
            mean = mean.contiguous()
            if stage.size > 1:
                dist.all_reduce(mean, group=stage.process_group)
            loosest = max(tolerance, parity_tolerance([leaf.dtype]))
            wanted = _gradient(expected.leaves[name])
            differences.append(compare(f"the gradient of {name}", mean, wanted, loosest))
    return differences


def _compare_parameter_gradients(
    parallel: ParallelContext, sharded: nn.Module, whole: nn.Module, tolerance: float
) -> list[Difference]:
    parallel.reduce_gradients(sharded)
    shards, actual = named_shards(sharded), dict(sharded.named_parameters())
    expected = {name: _gradient(parameter) for name, parameter in whole.named_parameters()}
    differences = []
    for name, scale in _scales(expected).items():
        wanted, label = expected[name], f"the gradient of {name}"
        if name in shards and shards[name].group.size > 1:
            wanted, label = shards[name].cut(wanted), f"{label}, in this rank's shard"
        differences.append(compare(label, _gradient(actual[name]), wanted, tolerance, scale=scale))
    return differences


def _scales(gradients: Mapping[str, Tensor]) -> dict[str, float]:
    """Return the size that each gradient's error is judged by.

    Some gradients are zero but for rounding: a key's bias, for one, since a softmax ignores it.
    So the parameters of one module share a scale, which is no less than a tenth of the largest.
    """
    by_module: dict[str, float] = {}
    for name, gradient in gradients.items():
        module = name.rpartition(".")[0]
        by_module[module] = max(by_module.get(module, 0.0), typical_size(gradient))
    floor = max(by_module.values(), default=0.0) / 10
    return {name: max(by_module[name.rpartition(".")[0]], floor) for name in gradients}
