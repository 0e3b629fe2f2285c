"""The monitor of a job reads what the real ProcessGroupHCCL counts."""

import torch
import torch.distributed as dist

from mindspeed_mm.parallel.mesh.progress import started_collectives
from tests.dry_run import run_dry


def test_hccl_counts_its_collectives_and_tells_its_timeout():
    def job(parallel):
        ((channel, before),) = started_collectives([parallel.tp_pg]).items()
        dist.all_reduce(torch.zeros(1, device=parallel.device), group=parallel.tp_pg)
        after = started_collectives([parallel.tp_pg])[channel]
        return channel.library, channel.timeout, after - before

    assert run_dry(job, tp=2) == [("hccl", 600, 1)] * 2
