"""The digits example, whose last rank is killed once, in the middle of step 11."""

import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

from examples import train_digits

flow_loss, steps = train_digits.flow_loss, []


def crashing_loss(*arguments):
    steps.append(flow_loss(*arguments))
    crashed = Path(os.environ["CRASH_MARKER"])
    if len(steps) == 11 and dist.get_rank() == dist.get_world_size() - 1 and not crashed.exists():
        crashed.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return steps[-1]


if __name__ == "__main__":
    train_digits.flow_loss = crashing_loss
    train_digits.main(sys.argv[1:])
