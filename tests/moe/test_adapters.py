"""LoRA on experts and routers, with PEFT as the judge."""

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from mindspeed_mm import checkpoint
from mindspeed_mm.checkpoint import full_gradients, full_state_dict
from mindspeed_mm.checkpoint.weights import load_weights
from mindspeed_mm.models import from_pretrained, from_transformers
from mindspeed_mm.models.common.lora import add_lora, load_adapter, merge_lora, save_adapter
from mindspeed_mm.models.common.moe import GroupedExperts
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.random import set_random_seed
from mindspeed_mm.testing import assert_replicas_equal, run_ranks
from tests.backends.targets import HOPPER, Target
from tests.inference.helpers import (
    PROMPTS,
    complete,
    engine_for,
    reference_tokens,
    tiny_model,
    tokens_of,
)
from tests.models import test_qwen3_vl as vl
from tests.models.oracle import OnlyFloat64, Oracle
from tests.models.test_adapters import edit_settings, loaded_by_peft, made_by_peft, shaken
from tests.moe.test_layouts import SETTINGS
from tests.moe.written_out import Net, batch

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Unsupported layer type", "ignore:The following")

EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 6,
    "mlp_only_layers": [1],
    "router_aux_loss_coef": 0.3,
}
EXACT = {"rtol": 1e-9, "atol": 1e-9}
WEIGHTS = "adapter_model.safetensors"
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2], [6, 5, 3, 5, 8, 9, 7]])
FEED_FORWARD = ["gate_proj", "up_proj", "down_proj"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ROUTER = "mlp.gate.weight"


def text_model():
    config = transformers.Qwen3MoeConfig(**vl.TEXT, **EXPERTS, norm_topk_prob=True)
    config._experts_implementation = "eager"  # the only one that takes float64
    return transformers.Qwen3MoeForCausalLM(config)


def vision_model():
    text = vl.TEXT | EXPERTS | {"rope_parameters": vl.MROPE | {"rope_theta": 100.0}}
    sections = {"text_config": text, "vision_config": vl.VISION}
    config = transformers.Qwen3VLMoeConfig(**sections, **vl.TOKEN_IDS)
    config._experts_implementation = "eager"
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return Oracle.in_float64(text_model, tmp_path_factory)


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return Oracle.in_float64(vision_model, tmp_path_factory)


@torch.no_grad()
def logits(model):
    with OnlyFloat64():
        return model(input_ids=IDS).logits


def stored(folder):
    return load_file(folder / WEIGHTS)


def by_peft(oracle, folder, **options):
    return made_by_peft(oracle.model, folder, **{"r": 2, "lora_alpha": 3} | options)


def train_one_step(parallel, source, folder, batches, wrapper):
    """With a rate of 1, the change of each stored factor is its gradient."""
    model = from_pretrained(source)
    if wrapper == "fsdp first":
        parallel.fully_shard(model)
    load_adapter(model, folder / "start")
    if wrapper == "fsdp":
        load_adapter(parallel.fully_shard(shaken(model)), folder / "start")  # in place
        model.gradient_checkpointing_enable()
    wrapped = parallel.ddp(model) if wrapper == "ddp" else model
    loss = wrapped.train()(**batches[parallel.dp_rank]).loss
    loss.backward()
    parallel.reduce_gradients(wrapped)
    torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=1).step()
    assert_replicas_equal(model)
    save_adapter(wrapped, folder / "end")
    model.save_pretrained(folder / "merged")
    return parallel.dp_rank, loss.detach()


ALL = {"target_modules": "all-linear"}
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
WITH_TOWER = {"target_modules": ["qkv", "o_proj"], "target_parameters": [*STACKS, ROUTER]}
ONLY_EXPERTS = {"target_modules": [], "target_parameters": STACKS}
EP4, EP2 = {"tp": 2, "cp": 2, "ep": 4}, {"dp": 2, "cp": 2, "ep": 2}


@pytest.mark.parametrize(
    ("family", "options", "layout", "wrapper"),
    [
        pytest.param("text", ALL, EP4, None, id="text-ep4"),
        pytest.param("vision", WITH_TOWER, EP2, "fsdp", id="vision-fsdp"),
        pytest.param("text", ALL, EP2, "fsdp", id="text-fsdp", marks=slow),
        pytest.param("text", ALL, EP2, "fsdp first", id="text-loaded_under_fsdp", marks=slow),
        pytest.param("text", ONLY_EXPERTS, EP2, "ddp", id="text-experts-ddp", marks=slow),
        pytest.param("text", ATTENTION, EP4, None, id="text-attention-ep4", marks=slow),
        pytest.param("vision", WITH_TOWER, EP4, None, id="vision-ep4", marks=slow),
        pytest.param("vision", ATTENTION, EP2, "fsdp", id="vision-attention-fsdp", marks=slow),
    ],
)
def test_the_loss_the_gradients_and_the_merged_weights_are_pefts(
    request, tmp_path, family, options, layout, wrapper
):
    oracle = request.getfixturevalue(family)
    batches = [{"input_ids": ids, "labels": ids} for ids in (IDS, IDS.flip(1) + 4)]
    if family == "vision":  # the second replica has no image
        batches = [vl.doubled(vl.labelled(each)) for each in (vl.MIXED, vl.TEXT_ALONE)]
    batches = batches[: layout.get("dp", 1)]
    if len(batches) == 1:  # with more, the router's loss is that of all replicas' tokens together
        batches[0] |= {"output_router_logits": True}
    theirs = by_peft(oracle, tmp_path / "start", **options)
    with OnlyFloat64():
        losses = torch.stack([theirs(**each).loss for each in batches])
    losses.mean().backward()
    torch.optim.SGD([x for x in theirs.parameters() if x.requires_grad], lr=1).step()

    arguments = oracle.folder, tmp_path, batches, wrapper
    for replica, loss in run_ranks(train_one_step, *arguments, **layout):
        assert_close(loss, losses[replica], **EXACT)
    start, end = stored(tmp_path / "start"), stored(tmp_path / "end")
    assert not any(torch.allclose(start[key], x) for key, x in end.items())
    assert_close(end, peft.get_peft_model_state_dict(theirs), **EXACT)
    assert_close(logits(loaded_by_peft(oracle.model, tmp_path / "end")), logits(theirs), **EXACT)
    merged = type(oracle.model).from_pretrained(tmp_path / "merged")
    assert_close(merged.state_dict(), theirs.merge_and_unload().state_dict(), **EXACT)


def scales_of(model):
    return {name: m.scaling["default"] for name, m in model.named_modules() if hasattr(m, "r")}


@pytest.mark.parametrize(
    ("family", "modules", "parameters", "options"),
    [
        ("text", "all-linear", [], {}),
        ("text", FEED_FORWARD, [], {"use_rslora": True}),
        ("text", FEED_FORWARD, [], {"rank_pattern": {"gate_up_proj": 5}}),
        ("text", ["down_proj", "gate"], [], {"alpha_pattern": {"down_proj": 7}}),
        ("text", ["mlp.up_proj"], [], {"modules_to_save": ["mlp.gate", "experts"]}),
        ("text", [], STACKS[:1], {}),
        ("vision", "all-linear", [], {}),
        ("vision", ["q_proj"], [*STACKS, ROUTER], {"alpha_pattern": {ROUTER: 5}}),
    ],
    ids=str,
)
def test_targets_mean_what_they_mean_in_peft(
    request, tmp_path, family, modules, parameters, options
):
    oracle = request.getfixturevalue(family)
    targets = {"target_modules": modules, "target_parameters": parameters or None}
    theirs = by_peft(oracle, tmp_path / "theirs", **targets, **copy.deepcopy(options))
    model = oracle.load()
    names = [*modules, *parameters] if parameters else modules
    add_lora(model, 2, alpha=3, targets=names, **options)
    assert_close(logits(model), logits(oracle.model), **EXACT)
    save_adapter(shaken(model), tmp_path / "ours")
    shapes = [{k: x.shape for k, x in stored(tmp_path / n).items()} for n in ("ours", "theirs")]
    assert shapes[0] == shapes[1]
    again = loaded_by_peft(oracle.model, tmp_path / "ours")
    assert scales_of(again) == pytest.approx(scales_of(theirs))
    assert_close(logits(again), logits(model), **EXACT)

    before = list(model.parameters())
    load_adapter(model, tmp_path / "theirs")
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
    assert_close(logits(model), logits(theirs), **EXACT)


def test_names_reach_the_experts_where_peft_passes_over_them(vision):
    def adapted(targets):
        return [name for name in add_lora(vision.load(), targets=targets) if "layers.0.mlp" in name]

    stacks = [f"model.language_model.layers.0.{name}" for name in STACKS]
    patterns = [f"experts.*.{name}" for name in FEED_FORWARD]
    for targets in ("*", "mlp.*", "experts.*", FEED_FORWARD, patterns):
        assert [name[-20:] for name in adapted(targets)] == [name[-20:] for name in stacks]
    assert [name.rpartition(".")[2] for name in adapted("gate")] == ["router"]


def of_single_experts(oracle, folder, leave_out=(), **options):
    """Let PEFT adapt experts of `nn.Linear`, as before transformers 5. Return the merged model."""
    model = copy.deepcopy(oracle.model)
    stacks = {layer.mlp: layer.mlp.experts for layer in model.model.layers[::2]}
    for mlp, stack in stacks.items():
        mlp.experts = nn.ModuleList(nn.ModuleDict() for _ in stack.down_proj)
        for expert, fused, down in zip(mlp.experts, *stack.parameters(), strict=True):
            for name, weight in zip(FEED_FORWARD, (*fused.chunk(2), down), strict=True):
                expert[name] = nn.Linear(*weight.mT.shape, bias=False)
                expert[name].weight.data = weight.detach()  # a view, so a merge reaches the stack
    holder = nn.ModuleDict({"model": model.model})  # without a config, PEFT converts nothing
    config = peft.LoraConfig(
        r=2, lora_alpha=3, target_modules=FEED_FORWARD, exclude_modules=list(leave_out), **options
    )
    adapted = shaken(peft.get_peft_model(holder, config))
    adapted.save_pretrained(folder)
    adapted.merge_and_unload()
    for mlp, stack in stacks.items():
        mlp.experts = stack
    return model


def test_adapters_of_single_experts_are_joined_as_peft_joins_them(text, tmp_path):
    expected = logits(of_single_experts(text, tmp_path / "old"))
    assert not torch.allclose(expected, logits(text.model), atol=0.01)
    model = text.load()
    load_adapter(model, tmp_path / "old")
    assert_close(logits(model), expected, **EXACT)
    save_adapter(model, tmp_path / "new")
    joined = peft.get_peft_model_state_dict(loaded_by_peft(text.model, tmp_path / "old"))
    assert_close(stored(tmp_path / "new"), joined)


def test_single_experts_may_differ_in_rank_and_scale_or_have_no_adapter(text, tmp_path):
    patterns = {"rank_pattern": {"3.up_proj": 5}, "alpha_pattern": {"gate_proj": 7}}
    absent = ["experts.2.down_proj", "experts.6.gate_proj"]
    merged = of_single_experts(text, tmp_path, absent, use_rslora=True, **patterns)
    model = text.load()
    load_adapter(model, tmp_path)
    assert_close(logits(model), logits(merged), **EXACT)


def test_a_merge_is_undone_by_merging_the_negative(text, tmp_path):
    theirs, model = by_peft(text, tmp_path, **ALL), text.load()
    keys = list(model.state_dict())
    for scale, expected in ((1, theirs), (-1, text.model)):
        assert load_adapter(model, tmp_path, scale=scale) == merge_lora(model)
        assert list(model.state_dict()) == keys
        assert_close(logits(model), logits(expected), **EXACT)


def test_the_engine_generates_pefts_tokens(tmp_path):
    base = tiny_model(transformers.Qwen3MoeForCausalLM, **EXPERTS | {"moe_intermediate_size": 8})
    theirs = made_by_peft(base, tmp_path, r=2, target_parameters=[*STACKS, ROUTER])
    load_adapter(model := from_transformers(base), tmp_path)
    expected, plain = (reference_tokens(m, PROMPTS[2:3], max_new_tokens=6) for m in (theirs, base))
    assert tokens_of(complete(engine_for(model), PROMPTS[2], max_new_tokens=6)) == expected != plain


def test_dropout_trains_but_stays_out_of_a_file_that_peft_would_refuse(text, tmp_path):
    model = text.load()
    add_lora(model, targets="experts.*", dropout=0.5)
    assert not torch.allclose(logits(shaken(model).train()), logits(model.eval()))
    with pytest.warns(UserWarning, match="lora_dropout=0, and not 0.5"):
        save_adapter(model, tmp_path)
    assert_close(logits(loaded_by_peft(text.model, tmp_path)), logits(model), **EXACT)


def test_what_cannot_be_done_is_refused_and_changes_nothing(text, tmp_path):
    model = text.load()
    keys = list(model.state_dict())
    with pytest.raises(ValueError, match=r"only up_proj of .*gate_up_proj.*'mlp\.up_proj'"):
        add_lora(model, targets=["q_proj", "up_proj"])
    with pytest.raises(ValueError, match=r"'experts\.3\.down_proj'.*'experts\.\*\.down_proj'"):
        add_lora(model, targets="experts.3.down_proj")

    by_peft(text, tmp_path, **ONLY_EXPERTS)
    tensors = stored(tmp_path)
    key = "base_model.model.model.layers.2.mlp.experts.base_layer.lora_B.weight"
    save_file(tensors | {key: tensors[key][:, 1:].clone()}, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=r"lora_B.weight is \[12, 13\] but .* \[12, 14\]"):
        load_adapter(model, tmp_path)
    save_file({name: x for name, x in tensors.items() if name != key}, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=r"Missing: .*2\.mlp\.experts\.base_layer\.lora_B"):
        load_adapter(model, tmp_path)
    edit_settings(tmp_path, r=3)
    with pytest.raises(
        ValueError, match="gate_up_proj the rank 3, but its factors have the rank 2"
    ):
        load_adapter(model, tmp_path)
    assert list(model.state_dict()) == keys

    add_lora(model, targets="experts.down_proj")
    add_lora(model, targets="gate_up_proj")
    with pytest.raises(ValueError, match="down_proj' has an adapter already"):
        add_lora(model, targets="experts.down_proj")
    save_adapter(
        model, tmp_path
    )  # the stacks nest in their own order, and not in that of the calls
    assert stored(tmp_path)[key].shape == (12, 56)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"] == []


def adapted_net(parallel, wrapper=None, alpha=5, dropout=0.0, **options):
    set_random_seed(0)
    with torch.device("meta" if wrapper == "meta" else "cpu"):
        net = Net(parallel=parallel, **options)
    add_lora(net, 3, alpha=alpha, targets=["*", "router"], dropout=dropout)
    if wrapper in ("meta", "fsdp"):
        parallel.fully_shard(net)
    return parallel.materialize(net) if wrapper == "meta" else net


def test_one_seed_gives_one_devices_factors_and_gradients_where_ranks_have_no_experts():
    def program(parallel):
        options = {"num_experts": 3, "top_k": 1, "recomputes": True}
        alone = adapted_net(ParallelContext.single_device(**SETTINGS), **options)
        net = adapted_net(parallel, "meta", **options)
        assert_close(full_state_dict(net), alone.state_dict(), rtol=0, atol=0)
        load_weights(net, shaken(alone).state_dict())
        for each in (alone, net):
            each(*batch(0, length=2)).backward()
        parallel.reduce_gradients(net)
        assert_close(full_gradients(net), full_gradients(alone), **EXACT)

        net = shaken(adapted_net(parallel, dropout=0.5, **options))
        net(*batch(0, length=2)).backward()
        parallel.reduce_gradients(net)
        assert_replicas_equal(net)

    run_ranks(program, tp=2, cp=2, ep=4, timeout=60, **SETTINGS)


def train(parallel, wrapper, steps, load=None, save=None):
    net = adapted_net(parallel, wrapper, alpha=5 if load is None else 1)
    optimizer = torch.optim.AdamW([x for x in net.parameters() if x.requires_grad], lr=0.05)
    if load is not None:
        checkpoint.load(load, net, optimizer)
    for step in steps:
        net(*batch(parallel.dp_rank, step)).backward()
        parallel.clip_grad_norm_(net, 0.5)
        optimizer.step()
        optimizer.zero_grad()
    if save is not None:
        checkpoint.save(save, net, optimizer)
    if wrapper is None:
        merge_lora(net)
    return full_state_dict(net)


@slow
def test_a_run_saved_at_ep_4_resumes_at_ep_2_with_its_scale_and_merges(tmp_path):
    layout = {"dp": 2, "cp": 2, **SETTINGS}
    unbroken = run_ranks(train, None, range(4), dp=2, **SETTINGS)[0]
    run_ranks(train, "fsdp", range(2), None, tmp_path, ep=4, **layout)
    resumed = run_ranks(train, None, range(2, 4), tmp_path, ep=2, **layout)[0]
    assert_close(resumed, unbroken, **EXACT)


@pytest.mark.filterwarnings("error::mindspeed_mm.backends.FallbackWarning")
@pytest.mark.parametrize("target", [Target("npu", torch.bfloat16, real=False), HOPPER], ids=str)
@pytest.mark.parametrize(("rank", "dtype"), [(1, torch.float32), (8, None)])
def test_any_rank_and_dtype_takes_the_same_fused_calls_for_any_number_of_experts(
    target, rank, dtype
):
    calls = []
    for count in (2, 9):
        experts = GroupedExperts(16, 24, count, parallel=ParallelContext.single_device()).bfloat16()
        add_lora(experts, rank, dtype=dtype)
        rows, counts = target.randn(3 * count - 3, 16), torch.tensor([0] + [3] * (count - 1))
        with target.active():
            out = shaken(experts)(rows, counts)
            out.backward(torch.randn_like(out))
        calls.append(sum("grouped" in call.op for call in target.calls))
        merge_lora(experts)
        target.assert_close(out, experts(rows, counts))
    assert calls == [14, 14]  # 6 forward, 4 for the factors, and 4 on the way back to the first
