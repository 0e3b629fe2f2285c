import os

from hypothesis import HealthCheck, settings

# The layers' tests compare in float64 on CPU tensors, whatever else the machine has. Accelerators
# are tested by tests/backends, which names them, and by `mindspeed-mm verify`.
os.environ.setdefault("MINDSPEED_MM_DEVICE", "cpu")

# The same examples on every run, however busy the machine is.
settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")
