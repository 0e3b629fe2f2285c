"""What the comparison of the ranks' parameters costs on a device."""

from mindspeed_mm.models.common.ffn import FeedForward
from tests.dry_run import counting, run_dry


def test_a_due_comparison_waits_once_and_the_others_never():
    def reduce(parallel):
        model, waits = FeedForward(8).to(parallel.device), []
        for _ in range(5):
            with counting() as counts:
                parallel.reduce_gradients(model)
            waits.append(len(counts.device_waits))
        return waits

    assert run_dry(reduce, tp=2) == [[1, 0, 0, 1, 0]] * 2
