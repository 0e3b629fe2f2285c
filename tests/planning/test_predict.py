import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from mindspeed_mm.models import Blocks, from_config
from mindspeed_mm.models.registry import architectures
from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.planning import Cluster, Layout, Workload, predict
from mindspeed_mm.planning._trace import trace
from tests.planning.workloads import DECODER, WAN, workload_of

LLAMA_7B = {"model_type": "llama"}
WIDTH, INNER, LAYERS, VOCABULARY = 4096, 11008, 32, 32000
IN_PRODUCTS = LAYERS * (4 * WIDTH**2 + 3 * WIDTH * INNER) + VOCABULARY * WIDTH
PARAMETERS = IN_PRODUCTS + VOCABULARY * WIDTH + (2 * LAYERS + 1) * WIDTH


def predicted(workload, layout, **hardware):
    devices = layout.tp * layout.cp * layout.dp
    return predict(workload, Cluster(devices=devices, memory=80, **hardware), layout)


@pytest.mark.parametrize("architecture", architectures())
def test_every_architecture_is_traced_with_all_its_parameters(architecture):
    workload = workload_of(architecture)
    traced = trace(workload, Cluster(devices=1, memory=1), Layout())
    model = from_config(workload.config, architecture=architecture, device="meta")
    assert traced.parameters.total == sum(p.numel() for p in model.parameters())
    assert traced.attention_seconds > 0


@pytest.mark.parametrize(
    ("architecture", "layout"),
    [
        ("WanTransformer3DModel", Layout(recompute="keep-attention")),
        ("FluxTransformer2DModel", Layout(cp=2)),
        ("Qwen2ForCausalLM", Layout(cp=2, ring=2, recompute="full")),
        ("Qwen2_5_VLForConditionalGeneration", Layout(tp=2)),
        pytest.param("Qwen3VLForConditionalGeneration", Layout(cp=2), marks=pytest.mark.slow),
        pytest.param("Qwen3_5ForConditionalGeneration", Layout(cp=2), marks=pytest.mark.slow),
    ],
)
def test_one_block_of_a_kind_stands_for_all(architecture, layout, monkeypatch):
    workload = workload_of(architecture)
    extrapolated = predicted(workload, layout)
    model = from_config(workload.config, architecture=architecture, device="meta")
    ones = [1 for stack in model.modules() if isinstance(stack, Blocks) for _ in stack]
    monkeypatch.setattr("mindspeed_mm.planning._workload.shallow", lambda _, config: (config, ones))
    whole = predicted(workload, layout)
    assert extrapolated.sent_bytes == whole.sent_bytes
    assert extrapolated.activation_bytes == pytest.approx(whole.activation_bytes, rel=0.03)
    assert extrapolated.step_seconds == pytest.approx(whole.step_seconds, rel=0.03)


def test_arithmetic_is_six_flops_a_weight_and_token_and_causal_attention():
    tokens, tflops = 8192, 1.0
    step = predicted(Workload(LLAMA_7B, tokens=tokens), Layout(), tflops=tflops)
    flops = 6 * IN_PRODUCTS * tokens + LAYERS * 7 * tokens**2 * WIDTH
    assert step.step_seconds == pytest.approx(flops / tflops / 1e12, rel=0.01)
    assert step.state_bytes == 18 * PARAMETERS
    assert not step.fits


@pytest.mark.parametrize("accelerator", [True, False])
def test_bytes_are_those_of_the_closed_forms(accelerator):
    tokens, tp, cp = 128, 2, 4
    workload, layout = Workload(LLAMA_7B, tokens=tokens), Layout(tp=tp, cp=cp)
    sent = predicted(workload, layout, accelerator=accelerator).sent_bytes
    piece = 2 * tokens * WIDTH / (tp * cp)
    assert sent["ulysses"] == pytest.approx(LAYERS * 8 * piece * (cp - 1) / cp, rel=1e-3)
    assert sent["tp"] == pytest.approx((LAYERS * 8 + 4) * piece * (tp - 1), rel=1e-3)
    assert sent["weights"] == pytest.approx(2 * 4 * PARAMETERS / tp * (cp - 1) / cp, rel=1e-3)


def test_a_link_counts_only_for_groups_that_cross_it():
    workload, layout = Workload(LLAMA_7B, tokens=4096), Layout(cp=4)

    def waiting(**hardware):
        cluster = Cluster(devices=4, memory=80, **hardware)
        return trace(workload, cluster, layout).waiting_seconds

    assert waiting(network_link=0.1) == waiting()
    assert waiting(network_link=0.1, devices_per_node=2) > 100 * waiting()


def test_attention_dropout_is_left_out_with_a_warning():
    plain = workload_of("LlamaForCausalLM")
    with pytest.warns(UserWarning, match="without dropout"):
        dropping = predicted(replace(plain, config=DECODER | {"attention_dropout": 0.1}), Layout())
    assert dropping == predicted(plain, Layout())


def test_planning_leaves_the_process_as_it_was():
    hook, state = sys.excepthook, torch.get_rng_state()
    with ParallelContext.single_device().as_current() as mine, torch.no_grad():
        predicted(workload_of("ViTModel"), Layout(tp=2))
        with pytest.raises(ValueError, match="needs a size"):
            predicted(Workload(WAN), Layout(tp=2))
        assert get_parallel_context() is mine
    assert not dist.is_initialized()
    assert sys.excepthook is hook
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("architecture", "sizes", "message"),
    [
        ("WanTransformer3DModel", {"tokens": 5}, "no use for --tokens"),
        ("WanTransformer3DModel", {"video": (1, 8, 64)}, "holds no patch"),
        ("WanTransformer3DModel", {"video": (8, 64)}, "must be 3 whole numbers"),
        ("LlamaForCausalLM", {"tokens": 0}, "tokens=0"),
        ("LlamaForCausalLM", {"tokens": 10**12}, "more than the limit"),
        ("LlamaForCausalLM", {"config": DECODER | {"num_hidden_layers": 10**9}}, "limit is 100000"),
        ("Idefics3ForConditionalGeneration", {"tokens": 9}, "pixels make 48 tokens"),
    ],
)
def test_sizes_that_make_no_sense_are_refused(architecture, sizes, message):
    with pytest.raises(ValueError, match=message):
        predicted(replace(workload_of(architecture), **sizes), Layout())


def test_a_layout_must_cover_the_cluster():
    with pytest.raises(ValueError, match="is 2, but the cluster has 4"):
        predict(workload_of("ViTModel"), Cluster(devices=4, memory=1), Layout(cp=2))
