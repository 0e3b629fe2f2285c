"""`verify` with a case that kills a rank and one that hangs. Its ranks import this file too."""

import os
import signal
import sys
import time

import torch.distributed as dist

from mindspeed_mm.cli import main, verify
from mindspeed_mm.cli._acceptance.check import Check


def on_second_rank(mishap):
    def run(job, dtype):
        group = job.context().groups.stage_host
        if group.rank == 1:
            mishap()
        dist.barrier(group.process_group)
        return {}

    return run


dies = Check("dies", "", on_second_rank(lambda: os.kill(os.getpid(), signal.SIGKILL)))
hangs = Check("hangs", "", on_second_rank(lambda: time.sleep(600)))
verify.CHECKS = (verify.CHECKS[0], dies, hangs, *verify.CHECKS[1:])

if __name__ == "__main__":
    sys.exit(main(["verify", *sys.argv[1:]]))
