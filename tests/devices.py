"""What tests with the `device` mark need in order to run on the CPU, a GPU or an NPU."""

import pytest
import torch

from mindspeed_mm.backends import detect_device_type


def finest_dtype(device):
    """An NPU has no float64, and on a GPU it would pass the fused kernels by."""
    return torch.float64 if str(device) == "cpu" else torch.float32


# These follow MINDSPEED_MM_DEVICE as it was when pytest started.
FINEST = finest_dtype(detect_device_type())
EXACT = {"dtype": FINEST, "perturb": 0.1}  # for assert_matches_one_device
slow_on_a_cpu = pytest.mark.slow if detect_device_type() == "cpu" else lambda test: test
