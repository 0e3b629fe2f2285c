"""All groups of one layout. Internal."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, replace
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from mindspeed_mm.parallel.settings import Settings

from .agreement import gather_results, require_same
from .group import AXES, Group
from .group_factory import GroupFactory
from .liveness import Monitor

ALONE = Group()


@dataclass(frozen=True)
class Groups:
    """This rank's group along each axis. The default is one process on its own."""

    tp: Group = ALONE
    cp: Group = ALONE
    dp: Group = ALONE
    pp: Group = ALONE
    ulysses: Group = ALONE  # consecutive CP ranks
    ring: Group = ALONE  # every ulysses.size-th CP rank
    dp_cp: Group = ALONE  # the ranks that hold the same shards
    stage: Group = ALONE  # DP x CP x TP
    ep: Group = ALONE  # consecutive ranks of the stage, which shard the experts
    expert_dp: Group = ALONE  # under EP, the ranks that hold the same experts
    # Gloo groups for messages between hosts, which never wait for the device.
    replica_host: Group = ALONE  # CP x TP
    stage_host: Group = ALONE

    @property
    def experts_span_replicas(self) -> bool:
        """Whether tokens leave their replica, so that all replicas must call the model alike."""
        return self.replica_host.size % self.ep.size > 0

    @property
    def layers_host(self) -> Group:
        """The hosts of the ranks that the layers' collectives tie together."""
        return self.stage_host if self.experts_span_replicas else self.replica_host


def connect(
    settings: Settings, grid: Tensor | None, backend: str | None, timeout: timedelta
) -> tuple[Groups, Tensor, GroupFactory, Monitor | None]:
    """Make the groups of a [pp, dp, cp, tp] grid of ranks. Without one, TP runs fastest."""
    factory, monitor = GroupFactory(backend, timeout), None
    try:
        ranks = torch.arange(dist.get_world_size(), device="cpu")
        world = factory.along(ranks.view(1, -1, 1, 1), "dp", host=True)
        _agree(settings, world)
        if grid is None:
            cp, tp = settings.context_parallel_size, settings.tensor_model_parallel_size
            grid = ranks.view(settings.pipeline_model_parallel_size, -1, cp, tp)
        groups = _groups(factory, grid, grid.shape[2] // settings.ulysses_size)
        groups = _with_experts(groups, factory, grid, settings.expert_model_parallel_size)
        if world.size > 1 and world.backend != "fake":
            # A store may outlive the job's attempts, and the user's seed must not choose the name.
            name = gather_results(world, lambda: secrets.token_hex(8))[0]
            monitor = Monitor.start(name, timeout.total_seconds())
            gather_results(world, lambda: None)  # all have connected and reported, so any may leave
        return groups, grid, factory, monitor
    except BaseException:
        if monitor is not None:
            monitor.leave("could not make its context")
        factory.close()
        raise


def _agree(settings: Settings, world: Group) -> None:
    def facts() -> dict[str, str]:
        settings.check(world.size)
        return {name: str(value) for name, value in vars(settings).items()}

    if world.backend == "fake":
        facts()
    else:
        require_same(
            world, gather_results(world, facts), "Start every rank with the same settings."
        )


def _groups(factory: GroupFactory, grid: Tensor, ring: int) -> Groups:
    def along(axes: str, host: bool = False, lane: str = "") -> Group:
        return factory.along(grid, axes, ring=ring, host=host, lane=lane)

    # A communicator takes device memory once it is used. Only gradients are sent over DP x CP, so
    # unless it can share that of CP or of the stage, it shares the one that DDP and FSDP use.
    _, dp, _, tp = grid.shape
    gradient_lane = "background" if dp > 1 and tp > 1 else ""

    return Groups(
        tp=along("tp"),
        cp=along("ring ulysses"),
        dp=along("dp"),
        pp=along("pp"),
        ulysses=along("ulysses"),
        ring=along("ring"),
        dp_cp=along("dp ring ulysses", lane=gradient_lane),
        stage=along("dp ring ulysses tp"),
        replica_host=along("ring ulysses tp", host=True),
        stage_host=along("dp ring ulysses tp", host=True),
    )


def _with_experts(groups: Groups, factory: GroupFactory, grid: Tensor, ep: int) -> Groups:
    if ep == 1:
        return groups
    return replace(
        groups,
        ep=factory.for_experts(grid, ep, "ep"),
        # Only gradients and FSDP's weights go there, which may be in flight beside the tokens.
        expert_dp=factory.for_experts(grid, ep, "expert_dp", lane="background"),
    )


def grid_of(mesh: DeviceMesh) -> Tensor:
    """Return the ranks of a caller's mesh as a [pp, dp, cp, tp] grid."""
    names = tuple(mesh.mesh_dim_names or ())
    if not names or not set(names) <= set(AXES):
        raise ValueError(f"The mesh's axes are named {names}. Name each after one of {AXES}.")
    if mesh.size() != dist.get_world_size():
        raise ValueError(
            f"The mesh has {mesh.size()} of the world's {dist.get_world_size()} ranks. "
            "Pass the whole mesh, not a slice of it."
        )
    absent = tuple(axis for axis in AXES if axis not in names)
    grid = mesh.mesh.reshape(*mesh.shape, *[1] * len(absent))
    grid = grid.permute([(names + absent).index(axis) for axis in AXES])
    if any((grid.diff(dim=dim) < 0).any() for dim in range(grid.dim())):
        raise ValueError(f"Ranks must rise along each axis of the mesh, got {mesh.mesh.tolist()}.")
    return grid
