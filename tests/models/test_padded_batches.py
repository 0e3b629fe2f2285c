"""Padded causal batches in layers and models: the fast kernels, and no wait inside a block."""

from itertools import accumulate

import pytest
import torch
import transformers as hf
from torch.utils.checkpoint import checkpoint

from mindspeed_mm.backends import AttentionMask, host
from mindspeed_mm.backends.tracing import constant
from mindspeed_mm.models import from_config
from mindspeed_mm.models.common.attention import FlashAttention
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.testing import run_ranks
from tests.backends.cases import assert_no_mask_tensor, expected_of
from tests.backends.targets import Target
from tests.dry_run import counting, mark, run_dry
from tests.models import oracle
from tests.models.oracle import Oracle
from tests.stand_ins import stand_in

RING = {"cp": 2, "context_parallel_algo": "megatron_cp_algo"}
QWEN = {
    "model_type": "qwen2",
    "vocab_size": 37,
    "hidden_size": 32,
    "intermediate_size": 23,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "use_sliding_window": True,
    "sliding_window": 4,
    "max_window_layers": 1,
}


def paddings(length):
    """Return [3, length] masks that are True on padding: at the ends, and also in the middle."""
    at = torch.arange(length)
    ends = torch.stack([at < 0, at < length // 3, at >= length // 2])
    return ends, ends | (at % 5 == 3)


layouts = pytest.mark.parametrize("layout", [{"tp": 2}, {"cp": 2}, RING], ids=["tp", "cp", "ring"])


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    config = hf.Qwen2Config(**{key: x for key, x in QWEN.items() if key != "model_type"})
    return Oracle(hf.Qwen2ForCausalLM(config), tmp_path_factory)


@layouts
def test_padded_rows_match_transformers_too(qwen, layout, monkeypatch):
    compare = oracle._compare

    def on_the_npu(parallel, *arguments):
        with stand_in("npu") as calls:
            compare(parallel, *arguments)
        assert calls
        assert_no_mask_tensor(calls)

    monkeypatch.setattr(oracle, "_compare", on_the_npu)
    ids = torch.randint(37, (3, 13), generator=torch.Generator().manual_seed(0))
    for hidden in paddings(13):
        qwen.assert_matches(layout, input_ids=ids, attention_mask=(~hidden).long())


@pytest.mark.parametrize("layout", [{"cp": 2}, RING | {"cp": 3}], ids=["cp", "ring"])
@pytest.mark.parametrize("window", [None, 7])
def test_a_users_mask_stays_on_flash(layout, window):
    def attend(parallel):
        layer = FlashAttention(causal=True, sliding_window=window, context_parallel=True)
        *inputs, upstream = torch.randn(4, 19, 3, 2, 8).half()
        for hidden in paddings(19):
            *mine, gradient = (parallel.split_sequence(x, 0) for x in (*inputs, upstream))
            with stand_in("cuda") as calls:
                out = layer(*(x.requires_grad_() for x in mine), hidden).view_as(gradient)
                actual = out, *torch.autograd.grad(out, mine, gradient)
            assert_no_mask_tensor(calls)
            mask = AttentionMask(hidden[:, None, None], window and window - 1, 0)
            for ours, theirs in zip(actual, expected_of(inputs, mask, upstream), strict=True):
                Target("cuda", torch.float16).assert_close(ours, parallel.split_sequence(theirs, 0))

    run_ranks(attend, **layout)


def test_the_npus_kernels_do_not_grow_with_the_length():
    def count(parallel):
        layer, kernels = FlashAttention(causal=True), []
        for length in (2048, 16_384) * 2:  # the first round builds constants
            x = torch.empty(length, 3, 2, 128, dtype=torch.bfloat16, device=parallel.device)
            inputs = [x.clone().requires_grad_() for _ in "qkv"]
            kernels.append([])
            for hidden in paddings(length):
                hidden = hidden.to(parallel.device)
                with counting() as counts:
                    torch.autograd.grad(layer(*inputs, hidden), inputs, x.flatten(2))
                assert counts.fallbacks == []
                kernels[-1].append(len(counts.kernels))
        return kernels[2:]

    [(short, long)] = run_dry(count)
    assert short == long and max(long) <= 60


def test_many_packed_windows_take_few_kernels_on_the_npu():
    def count(parallel):
        bounds = (0, *accumulate(64 - index % 3 for index in range(2500)))
        x = torch.empty(bounds[-1], 1, 2, 80, dtype=torch.bfloat16, device=parallel.device)
        inputs = [x.clone().requires_grad_() for _ in "qkv"]
        with counting() as counts:
            torch.autograd.grad(FlashAttention()(*inputs, cu_seqlens=bounds), inputs, x.flatten(2))
        return len(counts.kernels)

    assert run_dry(count)[0] <= 60


@pytest.mark.parametrize("layout", [{}, RING], ids=["alone", "ring"])
def test_no_block_of_a_model_waits_for_the_device(layout):
    def step(parallel):
        model = from_config(QWEN, dtype=torch.bfloat16)
        model.gradient_checkpointing_enable()
        for layer in model.model.layers:
            layer.register_forward_pre_hook(lambda *_: mark("enter"))
            layer.attn.register_forward_hook(lambda *_: mark("leave"))
        ids = torch.zeros(3, 24, dtype=torch.long).to(parallel.device)
        real = (~paddings(24)[0]).long().to(parallel.device)
        with counting() as training:
            model(ids, real).logits.sum().backward()
        with counting() as inference, torch.inference_mode():
            model(ids, real)
        return training.calls, inference.calls

    for training, inference in run_dry(step, **layout):
        for calls, passes in ((training, 4), (inference, 2)):
            events = [c.name if c.kind == "mark" else c.kind for c in calls]
            events = [event for event in events if event in ("enter", "leave", "device wait")]
            assert events[events.index("enter") :] == ["enter", "leave"] * passes
            # Heads are widened only where the host does not know the padding.
            assert "aclnnConstantPadNd" not in [call.name for call in calls]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("argument", ["mask", "cu_seqlens"])
def test_a_users_stack_reads_a_tensor_once_in_each_pass(argument, reentrant):
    def call(layer, x, given):
        return layer(x, **{argument: given[:]})

    def count(parallel):
        layers = [TransformerLayer(16, 2, 8, causal=True).to(parallel.device) for _ in range(3)]
        given = paddings(12)[0] if argument == "mask" else torch.tensor([0, 5, 12])
        given, waits = given.to(parallel.device), []
        x = torch.zeros(12, 3, 16, device=parallel.device, requires_grad=True)
        for _step in range(2):
            with counting() as counts:
                y = x
                for layer in layers:
                    y = checkpoint(call, layer, y, given, use_reentrant=reentrant)
                y.sum().backward()
            waits.append(len(counts.device_waits))
        return waits

    assert run_dry(count) == [[1, 1]]


def test_a_buffer_that_is_refilled_behind_autograds_back_is_read_again():
    def check(parallel):
        layer = TransformerLayer(16, 2, 8, causal=True).to(parallel.device)
        x, borders = torch.zeros(12, 1, 16), torch.tensor([0, 5, 12]).to(parallel.device)
        layer(x.to(parallel.device), cu_seqlens=borders)
        borders.data.copy_(torch.tensor([0, 5, 11]))  # as a broadcast does
        with pytest.raises(ValueError, match=r"cu_seqlens=\[0, 5, 11\]"):
            layer(x.to(parallel.device), cu_seqlens=borders)

    run_dry(check)


def test_the_hosts_copy_follows_its_tensor():
    def check(parallel):
        before = len(host._copies)
        tensor = torch.tensor([[1, 2], [3, 4]]).to(parallel.device)
        assert host.host_values(tensor).tolist() == [[1, 2], [3, 4]]
        assert host.host_values(tensor.T).tolist() == [[1, 3], [2, 4]]
        tensor[1].copy_(torch.tensor([5, 6]))
        assert host.host_values(tensor).tolist() == [[1, 2], [5, 6]]
        del tensor
        assert len(host._copies) == before
        with torch.inference_mode():  # changes are not counted here
            assert host.host_values(torch.tensor([1]).to(parallel.device)) is None

    run_dry(check)


def test_a_constant_such_as_flashs_offsets_reaches_the_device_without_a_wait():
    def count(parallel):
        like = torch.empty(1, device=parallel.device)
        with counting() as counts:
            offsets = constant(lambda n, device: torch.tensor([0, n], device=device), like, 5)
        return counts.device_waits, offsets.device.type, offsets.tolist()

    assert run_dry(count) == [([], "npu", [0, 5])]
