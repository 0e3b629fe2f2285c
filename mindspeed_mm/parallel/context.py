"""`ParallelContext`: one rank's place in a layout, and the calls that a model makes on it.

Internal.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from mindspeed_mm import backends

from . import open_contexts
from ._full_parameter import full_parameter
from ._gathered import gathering_parameters
from .consistency.history import History
from .exchanges.collectives import all_reduce
from .exchanges.tokens import TokenAxes, TokenLayout, describe_tokens
from .gradients import clipping, reduction
from .gradients.ddp import ddp
from .gradients.fsdp import fully_shard
from .gradients.guard import Guard
from .gradients.overlapped import sending_early
from .gradients.token_mean import token_mean
from .mesh.agreement import gather_results, require_same, true_on_all
from .mesh.communicators import form_communicator
from .mesh.group import AXES, Group
from .mesh.group_factory import GroupFactory
from .mesh.liveness import Monitor
from .mesh.slurm import adopt_slurm_task
from .mesh.topology import ALONE, Groups, connect, grid_of
from .parameters.fsdp_internals import forget_meshes
from .parameters.materialize import materialize
from .parameters.shard import require_module
from .parameters.weights import replacing_parameters
from .partition import Partition
from .settings import DEFAULT_TIMEOUT, Settings, as_timeout

Over = Literal["all", "cp", "tp"]

_SAME_CALL = "The ranks of one replica must make the same call on parts of the same batch."
M = TypeVar("M", bound=nn.Module)


class ParallelContext:
    """One rank's groups, device and settings. Get one from `initialize_model_parallel`."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings = settings
        self.device = device
        self.groups = Groups()
        self.mesh: DeviceMesh | None = None
        self.timeout = DEFAULT_TIMEOUT
        self.on_destroy = ExitStack()  # what must end while the groups are still alive
        self.history = History()
        self._factory: GroupFactory | None = None
        self._guard: Guard | None = None
        self._monitor: Monitor | None = None
        self._owns_world = False
        self._destroyed = False

    @classmethod
    def single_device(cls, device: str | torch.device = "cpu", **settings: Any) -> ParallelContext:
        """Return a context without any process group. It does not become current.

        `settings` are those of `initialize_model_parallel`, such as `params_dtype`.
        """
        context = cls(Settings(**settings), torch.device(device))
        context.settings.check(world_size=1)
        return context

    @classmethod
    def from_mesh(
        cls, mesh: DeviceMesh, *, timeout: float | timedelta = DEFAULT_TIMEOUT, **settings: Any
    ) -> ParallelContext:
        """Return the context of a mesh whose axes are named "pp", "dp", "cp" or "tp".

        `settings` are those of `initialize_model_parallel`. The result does not become current.
        """
        grid = grid_of(mesh)
        pp, _, cp, tp = grid.shape
        adopt_slurm_task()
        context = cls(Settings(tp, cp, pp, **settings), backends.select_device(mesh.device_type))
        context._connect(grid, None, as_timeout(timeout))
        return context

    def _connect(self, grid: Tensor | None, backend: str | None, timeout: timedelta) -> None:
        self.timeout = timeout
        self.groups, grid, self._factory, self._monitor = connect(
            self.settings, grid, backend, timeout
        )
        groups = [getattr(self.groups, axis).process_group for axis in AXES]
        self.mesh = DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=AXES)
        if self.groups.stage.size > 1:
            self._guard = Guard(self.groups, self.settings.require_reduced_gradients)
        open_contexts.add(self)
        for group in (self.groups.tp, self.groups.ulysses, self.groups.ring):
            form_communicator(group, self.groups.stage_host, self.device)

    def destroy(self) -> None:
        """Free this context's groups, threads and sockets. A borrowed process group lives on."""
        try:
            self.on_destroy.close()
        finally:
            self._close()

    def _close(self) -> None:
        open_contexts.remove(self)
        if self._guard is not None:
            self._guard.close()
        if self._factory is not None:
            self._destroyed = True
            if self._monitor is not None:
                closing = None if self._owns_world else self._factory.process_groups
                self._monitor.leave("has destroyed its context", closing)
                del closing  # or it would keep the groups' threads alive
            failing = sys.exc_info()[1] or getattr(sys, "last_value", None)
            self._factory.close(abruptly=isinstance(failing, Exception))
            forget_meshes()
        if self._owns_world and dist.is_initialized():
            self._owns_world = False
            dist.destroy_process_group()

    @contextmanager
    def as_current(self) -> Iterator[ParallelContext]:
        """Make this the context that new layers bind, for the length of a `with` block."""
        previous = open_contexts.current()
        open_contexts.make_current(self)
        try:
            yield self
        finally:
            is_gone = previous is None or previous._destroyed
            open_contexts.make_current(None if is_gone else previous)

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelContext:
        return self

    def __repr__(self) -> str:
        sizes = ", ".join(f"{axis}={getattr(self.groups, axis).size}" for axis in reversed(AXES))
        return (
            f"ParallelContext({sizes}, sequence_parallel={self.sequence_parallel}, "
            f"{self.settings.context_parallel_algo}, {self.device})"
        )

    tp_pg = property(lambda self: self.groups.tp.process_group)
    cp_pg = property(lambda self: self.groups.cp.process_group)
    dp_pg = property(lambda self: self.groups.dp.process_group)
    pp_pg = property(lambda self: self.groups.pp.process_group)
    tp_size = property(lambda self: self.groups.tp.size)
    cp_size = property(lambda self: self.groups.cp.size)
    dp_size = property(lambda self: self.groups.dp.size)
    pp_size = property(lambda self: self.groups.pp.size)
    tp_rank = property(lambda self: self.groups.tp.rank)
    cp_rank = property(lambda self: self.groups.cp.rank)
    dp_rank = property(lambda self: self.groups.dp.rank)
    pp_rank = property(lambda self: self.groups.pp.rank)
    sequence_parallel = property(lambda self: self.settings.sequence_parallel)
    params_dtype = property(lambda self: self.settings.params_dtype)

    # Tokens

    def partition(self, length: int, over: Over = "all") -> Partition:
        """Return how `split_sequence` cuts `length` tokens. It needs no communication."""
        return self.token_axes(over).balanced(length).partition

    def partition_of(self, x: Tensor, dim: int, over: Over = "all") -> Partition:
        """Return the partition of a sequence that the caller has cut. A collective."""
        return self.gather_layout(x, dim, self.token_axes(over)).partition

    def split_sequence(
        self, x: Tensor, dim: int, over: Over = "all", *, partition: Partition | None = None
    ) -> Tensor:
        """Return this rank's run of a sequence that every rank of the replica holds whole.

        The cut is by CP and then, under sequence parallelism, by TP. `over` picks one of the two.
        """
        axes = self.token_axes(over)
        # Over fewer ranks than the replica's, TP ranks may differ in their features.
        if axes.size == self.groups.replica_host.size > 1 and not torch.compiler.is_compiling():
            self.history.note_split(x, self.settings.always_compare_inputs)
        if partition is None:
            return axes.balanced(x.shape[dim]).span.of(x, dim)
        layout = axes.layout_of(partition, self.tp_size)
        if layout.length != x.shape[dim]:
            raise ValueError(
                f"{partition} covers {layout.length} tokens, but dim {dim} of the tensor has "
                f"{x.shape[dim]}. Pass the whole sequence and its own partition."
            )
        return layout.span.of(x, dim)

    def gather_sequence(
        self, x: Tensor, dim: int, over: Over = "all", *, partition: Partition | None = None
    ) -> Tensor:
        """Undo `split_sequence`. Without a `partition`, the ranks first tell their lengths."""
        if partition is None:
            return self.gather_layout(x, dim, self.token_axes(over)).gather(x, dim)
        layout = self.token_axes(over).layout_of(partition, self.tp_size)
        layout.check(x.shape[dim], "sequence")
        return layout.gather(x, dim)

    def replicated_input(self, x: Tensor) -> Tensor:
        """Return `x`, which all ranks of the replica hold, so that it gets one device's gradient.

        Otherwise that gradient is one rank's term, which is no use to a gradient penalty. A
        collective. The parameters' gradients are the same with and without it.
        """
        self.check_usable()
        for group in (self.groups.tp, self.groups.cp):
            x = all_reduce(x / group.size, group) if group.size > 1 else x
        return x

    def token_axes(self, over: Over = "all", sequence_parallel: bool | None = None) -> TokenAxes:
        """Return the groups that tokens are cut over."""
        if over not in ("all", "cp", "tp"):
            raise ValueError(f"over={over!r} must be 'all', 'cp' or 'tp'.")
        self.check_usable()
        sharded_by_tp = self.sequence_parallel if sequence_parallel is None else sequence_parallel
        return TokenAxes(
            cp=self.groups.cp if over != "tp" else ALONE,
            tp=self.groups.tp if over != "cp" and sharded_by_tp else ALONE,
        )

    def gather_layout(self, x: Tensor, dim: int, axes: TokenAxes) -> TokenLayout:
        """Ask the other ranks how the sequence of which `x` is a piece is cut over `axes`."""
        if axes.size == 1:
            return axes.balanced(x.shape[dim])

        def report() -> tuple[Any, Mapping[str, Any]]:
            length, form = x.shape[dim], describe_tokens(x, dim)
            # TP ranks that hold the same tokens may hold different features of them.
            return (length, form), form if axes.tp.size == self.tp_size else {"dtype": str(x.dtype)}

        reports = self.gather_reports(report)
        self.require_same_along_cp([shape for _, shape in reports])
        if axes.cp.size == 1:  # each TP group cuts its own chunk, and chunks may differ in length
            reports = reports[self.cp_rank * self.tp_size :][: self.tp_size]
        return axes.layout_of_lengths([length for length, _ in reports], self.tp_size, "sequence")

    def gather_reports(self, report: Callable[[], tuple[Any, Mapping[str, Any]]]) -> Sequence[Any]:
        """Check a call on all ranks of this replica at once, and return each rank's own values.

        `report` returns this rank's own values and the facts that all must share, or raises.
        """
        group = self.groups.replica_host
        if not torch.compiler.is_compiling():
            self.history.gathers += 1
        reports = gather_results(group, report)
        require_same(group, [facts for _, facts in reports], _SAME_CALL)
        return [own for own, _ in reports]

    observe, survey = gather_layout, gather_reports  # their names in version 0.1

    def require_same_along_cp(self, facts: Sequence[Mapping[str, Any]]) -> None:
        """Raise if two ranks of one CP group differ in the `facts` that a survey has brought."""
        for t in range(self.tp_size):
            group = Group(self.groups.replica_host.ranks[t :: self.tp_size])
            require_same(group, facts[t :: self.tp_size], _SAME_CALL)

    def check_usable(self) -> None:
        """Raise if a layer that is bound to this context must not run now."""
        if self._destroyed:
            raise RuntimeError(f"{self} was destroyed. Build the model again in a live context.")

    # Whole parameters. The shards know their ranks, so these need nothing of the context.

    @staticmethod
    def gathered_parameters(module: nn.Module) -> AbstractContextManager[None]:
        """Call `mindspeed_mm.parallel.gathered_parameters`."""
        return gathered_parameters(module)

    full_parameter = staticmethod(full_parameter)

    # Training

    def reduce_gradients(self, model: nn.Module) -> None:
        """Turn each rank's term of a gradient into the gradient of the mean of all ranks' losses.

        Call it on all ranks after the last backward pass, also under `ddp` and `fully_shard`.
        A second call changes nothing. A parameter that no rank has used keeps `grad=None`.
        """
        self.check_usable()
        reduction.reduce_gradients(model, self.groups, self.device)

    @contextmanager
    def reducing_gradients(self, model: nn.Module) -> Iterator[None]:
        """Do `reduce_gradients` during the backward pass in this block, instead of after it.

        Until the block ends, this holds a second copy of the gradients.
        """
        self.check_usable()
        if self.groups.stage.size == 1:
            yield
        else:
            with sending_early(model, self._background_groups, self.device):
                yield
        self.reduce_gradients(model)

    def clip_grad_norm_(
        self,
        model: nn.Module,
        max_norm: float,
        norm_type: float = 2.0,
        *,
        error_if_nonfinite: bool = False,
    ) -> Tensor:
        """Clip by the norm of the whole model's gradient, and return that norm on every rank.

        Gradients that were not reduced yet are reduced first.
        """
        self.check_usable()
        return clipping.clip_grad_norm_(
            model, max_norm, norm_type, error_if_nonfinite, self.groups, self.device
        )

    def token_mean(self, losses: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the weighted mean over the tokens of all ranks and replicas, on every rank.

        A rank may hold no token that counts. If no rank does, the result is 0.
        """
        self.check_usable()
        return token_mean(losses, weights, self.groups.stage)

    def ddp(self, model: nn.Module, **options: Any) -> nn.Module:
        """Wrap `model` in torch's DDP over DP x CP. `options` are DDP's own."""
        self.watch(model)
        return ddp(model, self._background_groups, self.device, options)

    def fully_shard(self, model: M, blocks: Iterable[nn.Module] | None = None, **options: Any) -> M:
        """Spread `model`'s parameters over DP x CP with FSDP2, in place. `options` are FSDP2's.

        Args:
            blocks: the submodules that are gathered one at a time, which every rank must call in
                the same order. By default, the entries of the outermost `ModuleList`s.
        """
        self.watch(model)
        with replacing_parameters(model, "fully_shard"):
            fully_shard(model, blocks, self._background_groups, self.device, options)
        return model

    def materialize(self, model: M) -> M:
        """Move a model from the meta device to this rank's, and call each `reset_parameters`.

        With the same seed, it gets the weights of a build on this device, also under FSDP. A
        model of `from_pretrained(device="meta")` gets this rank's slices of its files instead.
        """
        self.check_usable()
        with replacing_parameters(model, "materialize"):
            materialize(model, self.device)
        return model

    def watch(self, module: nn.Module) -> None:
        """Let no optimizer step on unreduced gradients of `module`. Our layers ask for it."""
        if self._guard is not None:
            self._guard.watch(module)

    @cached_property
    def _background_groups(self) -> Groups:
        """The groups for gradients that travel during backward, beside the layers' own traffic."""
        self.check_usable()
        if self._factory is None or self.mesh is None:
            return self.groups
        # A rank that has left breaks this wait at once, but not the one for a new group.
        true_on_all(self.groups.stage_host, True)
        along = partial(self._factory.along, self.mesh.mesh, lane="background")
        return replace(
            self.groups, dp_cp=along("dp ring ulysses"), stage=along("dp ring ulysses tp")
        )


class _NoContext(ParallelContext):
    """What a layer binds when no context is current."""

    def check_usable(self) -> None:
        if (current := open_contexts.current()) is not None and current.groups.stage.size > 1:
            raise RuntimeError(
                f"This layer was built before initialize_model_parallel, so it knows nothing of "
                f"{current}. Build it afterwards, or pass "
                "parallel=ParallelContext.single_device() to keep it on one device."
            )


NO_CONTEXT = _NoContext(Settings(), torch.device("cpu"))


def get_parallel_context() -> ParallelContext:
    """Return the current context; without one, a single device that has no process group."""
    current = open_contexts.current()
    return NO_CONTEXT if current is None else current


def context_of(model: nn.Module) -> ParallelContext:
    """Return the largest context that the model's layers are bound to, else the current one."""
    require_module(model)
    bound = [getattr(module, "parallel", None) for module in model.modules()]
    contexts = [context for context in bound if isinstance(context, ParallelContext)]
    context = max(contexts or [get_parallel_context()], key=lambda c: c.groups.stage.size)
    context.check_usable()
    return context


@contextmanager
def gathered_parameters(module: nn.Module) -> Iterator[None]:
    """Make the parameters of `module` whole inside a `with` block. All ranks must enter it.

    Read or write their values there, as `nn.init`, `state_dict` and `load_state_dict` do. On
    leaving, each rank keeps its slice in the parameter that it had before. What only some ranks
    wrote reaches the others. If the block raises on one rank, it raises on all, and no sharded
    parameter changes.

    Each rank holds all of `module` meanwhile, so pass a large model block by block. The whole
    parameters take no gradient, and a module that owns one cannot be called.
    """
    context = context_of(module)
    with gathering_parameters(module, context.groups, context.device):
        yield
