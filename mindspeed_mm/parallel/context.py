"""`ParallelContext`, which is one rank's view of a parallel layout. Internal."""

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
    """One rank's view of a parallel layout: its process groups, its device and the settings.

    Get one from `initialize_model_parallel`, `from_mesh` or `single_device`, and do not call the
    constructor. A layer binds a context when it is built. A replica is the TP x CP ranks that work
    on the same samples. Members whose description starts with "Internal." serve our own layers, and
    a model does not need them.

    Args:
        settings: Internal. The arguments of `initialize_model_parallel`.
        device: This rank's device.

    Attributes:
        device: This rank's device. Move the model and its inputs there.
        mesh: A `DeviceMesh` with the axes "pp", "dp", "cp" and "tp". It is None without a process
            group.
        timeout: How long this rank waits for the others.
    """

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
        """Return a context for one device, without any process group. It does not become current.

        Args:
            device: The device of the context.
            **settings: Arguments of `initialize_model_parallel`, such as `params_dtype`.
        """
        context = cls(Settings(**settings), torch.device(device))
        context.settings.check(world_size=1)
        return context

    @classmethod
    def from_mesh(
        cls, mesh: DeviceMesh, *, timeout: float | timedelta = DEFAULT_TIMEOUT, **settings: Any
    ) -> ParallelContext:
        """Return the context of a `DeviceMesh` of your own. It does not become current.

        All ranks must call it.

        Args:
            mesh: A mesh over all ranks of the job, whose axes are named "pp", "dp", "cp" or "tp". A
                missing axis has size 1. The ranks must rise along each axis.
            timeout: How long a rank waits for the others. A number means seconds.
            **settings: Arguments of `initialize_model_parallel`, other than the sizes of the
                mesh's axes, the device and the back end.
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
        for group in (self.groups.tp, self.groups.ulysses, self.groups.ring, self.groups.ep):
            form_communicator(group, self.groups.stage_host, self.device)

    def destroy(self) -> None:
        """Free this context's process groups, threads and sockets. Call it on all ranks.

        It first waits for a save in the background. Layers that are bound to those groups raise
        afterwards. The default process group is destroyed only if this context started it.
        """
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
        sizes += f", ep={self.ep_size}" if self.ep_size > 1 else ""
        return (
            f"ParallelContext({sizes}, sequence_parallel={self.sequence_parallel}, "
            f"{self.settings.context_parallel_algo}, {self.device})"
        )

    @property
    def tp_pg(self) -> dist.ProcessGroup | None:
        """This rank's tensor-parallel process group, or None without a process group."""
        return self.groups.tp.process_group

    @property
    def cp_pg(self) -> dist.ProcessGroup | None:
        """This rank's context-parallel process group, or None without a process group."""
        return self.groups.cp.process_group

    @property
    def dp_pg(self) -> dist.ProcessGroup | None:
        """This rank's data-parallel process group, or None without a process group."""
        return self.groups.dp.process_group

    @property
    def pp_pg(self) -> dist.ProcessGroup | None:
        """This rank's pipeline-parallel process group, or None without a process group."""
        return self.groups.pp.process_group

    @property
    def ep_pg(self) -> dist.ProcessGroup | None:
        """This rank's expert-parallel process group, or None without expert parallelism."""
        return self.groups.ep.process_group

    @property
    def tp_size(self) -> int:
        """The number of ranks in the tensor-parallel group."""
        return self.groups.tp.size

    @property
    def cp_size(self) -> int:
        """The number of ranks in the context-parallel group."""
        return self.groups.cp.size

    @property
    def dp_size(self) -> int:
        """The number of ranks in the data-parallel group."""
        return self.groups.dp.size

    @property
    def pp_size(self) -> int:
        """The number of ranks in the pipeline-parallel group."""
        return self.groups.pp.size

    @property
    def ep_size(self) -> int:
        """The number of ranks in the expert-parallel group."""
        return self.groups.ep.size

    @property
    def tp_rank(self) -> int:
        """This rank's index in its tensor-parallel group."""
        return self.groups.tp.rank

    @property
    def cp_rank(self) -> int:
        """This rank's index in its context-parallel group."""
        return self.groups.cp.rank

    @property
    def dp_rank(self) -> int:
        """This rank's index in its data-parallel group."""
        return self.groups.dp.rank

    @property
    def pp_rank(self) -> int:
        """This rank's index in its pipeline-parallel group."""
        return self.groups.pp.rank

    @property
    def ep_rank(self) -> int:
        """This rank's index in its expert-parallel group."""
        return self.groups.ep.rank

    @property
    def sequence_parallel(self) -> bool:
        """Whether the tokens between layers are also sharded over the TP ranks."""
        return self.settings.sequence_parallel

    @property
    def params_dtype(self) -> torch.dtype:
        """The dtype of new layers' parameters."""
        return self.settings.params_dtype

    # Tokens

    def partition(self, length: int, over: Over = "all") -> Partition:
        """Return how `split_sequence` shards a sequence. It needs no communication.

        Pass the result to layers as `partition=`, so that they need not gather the lengths.

        Args:
            length: The number of tokens in the full sequence.
            over: The ranks to shard over, as in `split_sequence`.
        """
        return self.token_axes(over).balanced(length).partition

    def partition_of(self, x: Tensor, dim: int, over: Over = "all") -> Partition:
        """Return the partition of a sequence that you have sharded yourself.

        All ranks of the replica must call it, since it gathers their lengths.

        Args:
            x: This rank's contiguous slice of the sequence.
            dim: The sequence dim of `x`.
            over: The ranks that the sequence is sharded over, as in `split_sequence`.
        """
        return self.gather_layout(x, dim, self.token_axes(over)).partition

    def split_sequence(
        self, x: Tensor, dim: int, over: Over = "all", *, partition: Partition | None = None
    ) -> Tensor:
        """Return this rank's contiguous slice of a full sequence, as a view of `x`.

        The sequence is sharded over the CP ranks first. Under sequence parallelism, each slice is
        sharded again over the TP ranks, so `[s, b, d]` becomes `[s/(cp tp), b, d]`. Any length
        works. It needs no communication.

        Args:
            x: The full sequence, which must be the same on every rank of the replica.
            dim: The sequence dim of `x`.
            over: "all" shards as described. "cp" shards over the CP ranks only, as rotary tables
                need. "tp" shards over the TP ranks only, if sequence parallelism is on.
            partition: The size of each rank's slice. The default is `partition(length, over)`.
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
                f"{x.shape[dim]}. Pass the full sequence and its own partition."
            )
        return layout.span.of(x, dim)

    def gather_sequence(
        self, x: Tensor, dim: int, over: Over = "all", *, partition: Partition | None = None
    ) -> Tensor:
        """Undo `split_sequence`: all-gather `[s/(cp tp), b, d]` into the full `[s, b, d]`.

        All ranks of the replica must call it. Its backward is a reduce-scatter.

        Args:
            x: This rank's slice of the sequence.
            dim: The sequence dim of `x`.
            over: The ranks that the sequence is sharded over, as in `split_sequence`.
            partition: How it is sharded. Without it, the ranks first gather their lengths.
        """
        if partition is None:
            return self.gather_layout(x, dim, self.token_axes(over)).gather(x, dim)
        layout = self.token_axes(over).layout_of(partition, self.tp_size)
        layout.check(x.shape[dim], "sequence")
        return layout.gather(x, dim)

    def replicated_input(self, x: Tensor) -> Tensor:
        """Return a tensor with the values of `x`, through which `x` gets one device's gradient.

        Without it, the gradient of an input is only this rank's term, which a gradient penalty
        cannot use. The parameters' gradients are the same with and without it. All ranks of the
        replica must call it.

        Args:
            x: An input that is the same on all ranks of the replica.
        """
        self.check_usable()
        for group in (self.groups.tp, self.groups.cp):
            x = all_reduce(x / group.size, group) if group.size > 1 else x
        return x

    def token_axes(self, over: Over = "all", sequence_parallel: bool | None = None) -> TokenAxes:
        """Internal. Return the groups that tokens are sharded over.

        Args:
            over: As in `split_sequence`.
            sequence_parallel: A layer's own setting. The default is that of the context.
        """
        if over not in ("all", "cp", "tp"):
            raise ValueError(f"over={over!r} must be 'all', 'cp' or 'tp'.")
        self.check_usable()
        sharded_by_tp = self.sequence_parallel if sequence_parallel is None else sequence_parallel
        return TokenAxes(
            cp=self.groups.cp if over != "tp" else ALONE,
            tp=self.groups.tp if over != "cp" and sharded_by_tp else ALONE,
        )

    def gather_layout(self, x: Tensor, dim: int, axes: TokenAxes) -> TokenLayout:
        """Internal. Gather the lengths of the replica's ranks, and return where the tokens are.

        Args:
            x: This rank's slice of a sequence.
            dim: The sequence dim of `x`.
            axes: The groups that the sequence is sharded over, from `token_axes`.
        """
        if axes.size == 1:
            return axes.balanced(x.shape[dim])

        def report() -> tuple[Any, Mapping[str, Any]]:
            length, form = x.shape[dim], describe_tokens(x, dim)
            # TP ranks that hold the same tokens may hold different features of them.
            return (length, form), form if axes.tp.size == self.tp_size else {"dtype": str(x.dtype)}

        reports = self.gather_reports(report)
        self.require_same_along_cp([shape for _, shape in reports])
        if axes.cp.size == 1:  # each TP group shards its own chunk, whose length may differ
            reports = reports[self.cp_rank * self.tp_size :][: self.tp_size]
        return axes.layout_of_lengths([length for length, _ in reports], self.tp_size, "sequence")

    def gather_reports(self, report: Callable[[], tuple[Any, Mapping[str, Any]]]) -> Sequence[Any]:
        """Internal. Check a call on all ranks of the replica, and return each rank's own values.

        Args:
            report: Returns this rank's own values, and the facts that must be the same on all
                ranks. If it raises on one rank, this raises on all.
        """
        group = self.groups.replica_host
        if not torch.compiler.is_compiling():
            self.history.gathers += 1
        reports = gather_results(group, report)
        require_same(group, [facts for _, facts in reports], _SAME_CALL)
        return [own for own, _ in reports]

    observe = gather_layout
    """Internal. The name of `gather_layout` in version 0.1."""

    survey = gather_reports
    """Internal. The name of `gather_reports` in version 0.1."""

    def require_same_along_cp(self, facts: Sequence[Mapping[str, Any]]) -> None:
        """Internal. Raise if two ranks of one CP group differ in a fact.

        Args:
            facts: What each rank of the replica has reported, from `gather_reports`.
        """
        for t in range(self.tp_size):
            group = Group(self.groups.replica_host.ranks[t :: self.tp_size])
            require_same(group, facts[t :: self.tp_size], _SAME_CALL)

    def check_usable(self) -> None:
        """Internal. Raise if a layer that is bound to this context must not run now."""
        if self._destroyed:
            raise RuntimeError(f"{self} was destroyed. Build the model again in a live context.")

    # Full parameters. The shards know their ranks, so these need nothing of the context.

    @staticmethod
    def gathered_parameters(module: nn.Module) -> AbstractContextManager[None]:
        """The same as `mindspeed_mm.parallel.gathered_parameters`."""
        return gathered_parameters(module)

    full_parameter = staticmethod(full_parameter)
    """The same as `mindspeed_mm.parallel.full_parameter`."""

    # Training

    def reduce_gradients(self, model: nn.Module) -> None:
        """Average the gradients in place, so that they are those of the mean of all ranks' losses.

        Call it on all ranks after the last backward pass and before the optimizer step. It is
        needed under `ddp` and `fully_shard` too. A second call changes nothing. A parameter that no
        rank has used keeps `grad=None`.

        Args:
            model: A module that holds all trained parameters. For several models, pass an
                `nn.ModuleList` of them.
        """
        self.check_usable()
        reduction.reduce_gradients(model, self.groups, self.device)

    @contextmanager
    def reducing_gradients(self, model: nn.Module) -> Iterator[None]:
        """Overlap `reduce_gradients(model)` with the backward pass inside a `with` block.

        All ranks must enter the block. When it ends, the gradients are reduced. Until then, it
        holds a second copy of them. To accumulate gradients, put only the last backward pass
        inside.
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
        """Clip the gradients in place by the norm that they would have on one device.

        All ranks must call it with the same arguments. Each gets the norm before clipping, as a
        scalar tensor. Gradients that were not reduced yet are reduced first.

        Args:
            model: The model, not its parameters, since only modules know which are shards.
            max_norm: The largest norm that the gradients may have afterwards.
            norm_type: The order of the norm, which may be `math.inf`.
            error_if_nonfinite: Whether a norm that is not finite raises. This waits for the device.
        """
        self.check_usable()
        return clipping.clip_grad_norm_(
            model, max_norm, norm_type, error_if_nonfinite, self.groups, self.device
        )

    def token_mean(self, losses: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the weighted mean of a loss over the tokens of all ranks and replicas.

        All ranks must call it. Each gets the same scalar, in at least float32 and with a gradient.
        A rank may hold no token that counts. If no rank holds one, the result is 0.

        Args:
            losses: The loss of each of this rank's tokens, such as `[s/(cp tp), b]`.
            weights: The weight of each token, such as a mask that is True where it counts. It has
                the dims of `losses`, of which any may have size 1. The default is 1 for all.
        """
        self.check_usable()
        return token_mean(losses, weights, self.groups.stage)

    def ddp(self, model: nn.Module, **options: Any) -> nn.Module:
        """Return `model` wrapped in torch's DDP over the DP x CP ranks, which hold the same shards.

        All ranks must call it. You still call `reduce_gradients` after backward. Without a process
        group, the result is a plain wrapper that has `module` and `no_sync`. Experts that are
        sharded over ranks are left to `reduce_gradients`.

        Args:
            model: The model, on this rank's device.
            **options: Arguments of `DistributedDataParallel`, other than the process group and the
                mesh. By default, unused parameters are found and buffers are not broadcast.
        """
        self.watch(model)
        return ddp(model, self._background_groups, self.device, options)

    def fully_shard(self, model: M, blocks: Iterable[nn.Module] | None = None, **options: Any) -> M:
        """Shard the parameters over the DP x CP ranks with FSDP2, in place, and return `model`.

        All ranks must call it, before they build the optimizer. You still call `reduce_gradients`
        after backward. Without a process group, the model stays as it is. Under expert
        parallelism, experts are sharded over the ranks that hold the same ones.

        Args:
            model: The model, which may be on the meta device. See `materialize`.
            blocks: The submodules that are all-gathered one at a time. Every rank must call them in
                the same order. The default is the entries of the outermost `ModuleList`s.
            **options: Arguments of torch's `fully_shard`, such as `mp_policy`, other than the mesh.
        """
        self.watch(model)
        with replacing_parameters(model, "fully_shard"):
            fully_shard(model, blocks, self._background_groups, self.device, options)
        return model

    def materialize(self, model: M) -> M:
        """Give a model on the meta device its weights on this rank's device, and return it.

        Call it on all ranks, after any `fully_shard` and before building the optimizer. It calls
        each module's `reset_parameters`. With the same seed, the weights are those of an ordinary
        build. A model from `from_pretrained(device="meta")` reads this rank's shards from its files
        instead.
        """
        self.check_usable()
        with replacing_parameters(model, "materialize"):
            materialize(model, self.device)
        return model

    def watch(self, module: nn.Module) -> None:
        """Internal. Make an optimizer step raise if the gradients of `module` are not reduced."""
        if self._guard is not None:
            self._guard.watch(module)

    @cached_property
    def _background_groups(self) -> Groups:
        """The groups for gradients that are in flight during the layers' own collectives."""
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
    """Return the current context, which new layers bind unless they are given `parallel=`.

    Before `initialize_model_parallel`, that is a context for one CPU without a process group.
    """
    current = open_contexts.current()
    return NO_CONTEXT if current is None else current


def context_of(model: nn.Module) -> ParallelContext:
    """Return the largest context that the model's layers are bound to, else the current one."""
    require_module(model)
    names = ("parallel", "_parallel_context")  # on our layers, and on a parallelized model
    bound = [getattr(module, name, None) for module in model.modules() for name in names]
    contexts = [context for context in bound if isinstance(context, ParallelContext)]
    context = max(contexts or [get_parallel_context()], key=lambda c: c.groups.stage.size)
    context.check_usable()
    return context


@contextmanager
def gathered_parameters(module: nn.Module) -> Iterator[None]:
    """Give `module` its full parameters inside a `with` block. All ranks must enter it.

    Read or write their values there, as `nn.init`, `state_dict` and `load_state_dict` do. On
    leaving, each rank copies its slice into the parameter that it had before, so optimizers stay
    valid. What only some ranks wrote reaches the others. If the block raises on one rank, it raises
    on all, and no sharded parameter changes.

    Each rank holds all of `module` meanwhile, so pass a large model block by block. The full
    parameters take no gradient, and a module that owns one cannot be called.
    """
    context = context_of(module)
    with gathering_parameters(module, context.groups, context.device):
        yield
