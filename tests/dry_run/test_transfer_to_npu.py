"""Many Ascend users import a module of torch_npu that sends torch's CUDA calls to the NPU."""

import pytest
import torch

from mindspeed_mm import backends
from mindspeed_mm.models.common.transformer import TransformerLayer
from tests.dry_run import counting, run_dry


def under_transfer(parallel):
    import torch_npu.contrib.transfer_to_npu  # noqa: F401

    assert [backends.device_count(kind) for kind in ("npu", "cuda")] == [8, 0]
    assert backends.select_device("cuda") == parallel.device
    assert backends.describe_device("cuda:0") == "Ascend910B2, 64 GiB"
    assert backends.kernel_for("cuda", torch.bfloat16, 128) == "npu_fusion_attention"

    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    layer = TransformerLayer(64, 4, 96, causal=True).cuda()
    x = torch.empty(8, 1, 64, device="cuda")
    with torch.autocast("cuda", torch.bfloat16), counting() as counts:
        assert backends.autocast_inputs(x)[0].dtype == torch.bfloat16
        torch.compile(layer, backend=keep)(x)
    assert len(graphs) == 1
    assert any("FlashAttention" in name for name in counts.kernels)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="compiling needs torch 2.13")
def test_cuda_means_the_npu_and_a_layer_is_one_graph():
    run_dry(under_transfer, fresh=True)
