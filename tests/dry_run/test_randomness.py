"""What dropout, noise and fresh weights ask of an NPU and of its host."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_mm.models import from_config
from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.models.common.linear import ColumnParallelLinear
from mindspeed_mm.random import rand_per_sample, randint_per_sample, randn_like
from tests.dry_run import counting, run_dry


def test_dropout_and_noise_take_few_kernels_and_neither_shift_nor_wait():
    def program(parallel):
        x = torch.empty(4096, 2, 1024, dtype=torch.bfloat16, device=parallel.device)
        draws = [
            (6, lambda: Dropout(0.1)(x)),
            (10, lambda: randn_like(x)),
            (8, lambda: rand_per_sample(4)),
            (7, lambda: randint_per_sample(1000, 4)),
            (35, lambda: Dropout(0.1)(x.flatten())),  # too many tokens to hash on the host
        ]
        for most, draw in draws:
            with counting() as counts:
                draw()
            assert 0 < len(counts.kernels) <= most
            assert not any("Shift" in kernel for kernel in counts.kernels)
            assert counts.device_waits == counts.fallbacks == []

    run_dry(program)


def test_a_large_matrix_is_copied_in_bounded_pieces():
    def program(parallel):
        with torch.device("meta"):
            layer = ColumnParallelLinear(2048, 9000, bias=False)
        with counting() as counts:
            parallel.materialize(layer)
        return [call.bytes for call in counts.calls if call.kind == "blocking copy"]

    assert run_dry(program) == [[2**26, 4 * 2048 * 9000 - 2**26]]


class HostPeak(TorchDispatchMode):
    """The most bytes that host tensors held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_cpu:
            self.live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def test_the_host_never_holds_a_whole_fresh_model():
    def program(parallel):
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
        config = sizes | {"num_hidden_layers": 16, "num_key_value_heads": 2, "vocab_size": 300}
        with HostPeak() as host:
            model = from_config(config | {"model_type": "qwen2"}, torch.bfloat16)
        assert model.device == parallel.device
        return host.peak / sum(4 * p.numel() for p in model.decoder.layers[0].parameters())

    [layers] = run_dry(program)
    assert 0 < layers < 1.5
