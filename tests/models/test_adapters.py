"""Adapters that come from PEFT and diffusers, and go back to them."""

import copy
import json
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

from mindspeed_mm import checkpoint
from mindspeed_mm.checkpoint.file_keys import module_keys
from mindspeed_mm.models import from_config, from_pretrained
from mindspeed_mm.models.common.checkpoint import load_checkpoint
from mindspeed_mm.models.common.linear import ColumnParallelLinear
from mindspeed_mm.models.common.lora import add_lora, load_adapter, merge_lora, save_adapter
from mindspeed_mm.models.registry import architectures
from mindspeed_mm.parallel import Schedule
from mindspeed_mm.testing import run_ranks
from tests.models.oracle import Oracle, randomise
from tests.models.test_diffusers_pipelines import generate, text_to_image, text_to_video
from tests.planning.workloads import CASES
from tests.recorded.test_families import INPUTS

SIZES = {"hidden_size": 24, "num_attention_heads": 3, "intermediate_size": 7, "vocab_size": 11}
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2], [6, 5, 3, 5, 8, 9, 7]])
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
LAYOUT = {"tp": 2, "cp": 2, "schedule": Schedule(overlap=True)}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """One key head, which the TP ranks share, and a tied head."""
    options = {"num_hidden_layers": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(**SIZES, **options)
    return Oracle(transformers.LlamaForCausalLM(config), tmp_path_factory)


@torch.no_grad()
def shaken(model):
    """Give all that trains random values, the same in every layout."""
    generator, state = torch.Generator().manual_seed(5), checkpoint.full_state_dict(model)
    trained = [name for name, x in model.named_parameters() if x.requires_grad]
    noise = {name: 0.2 * torch.randn(state[name].shape, generator=generator) for name in trained}
    model.load_state_dict({name: state[name] + x for name, x in noise.items()}, strict=False)
    return model


def made_by_peft(model, folder, **options):
    adapted = shaken(peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**options)))
    adapted.save_pretrained(folder)
    return adapted.eval()


def loaded_by_peft(model, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder).eval()


def edit_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


PEFT_OPTIONS = {
    "some parts": {
        "target_modules": ["q_proj", "v_proj", "gate_proj", "down_proj"],
        "rank_pattern": {"v_proj": 5, r"layers\.1.*gate_proj": 1},
        "alpha_pattern": {"down_proj": 7},
        "use_rslora": True,
        "lora_dropout": 0.1,
    },
    "modules to save": {"target_modules": "all-linear", "modules_to_save": ["lm_head", "norm"]},
    "tied head": {"target_modules": ["lm_head", "k_proj"]},
}


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize("options", PEFT_OPTIONS.values(), ids=PEFT_OPTIONS)
def test_pefts_adapter_gives_pefts_logits_and_goes_back(llama, tmp_path, options):
    theirs = made_by_peft(llama.model, tmp_path / "theirs", r=2, lora_alpha=6, **options)
    expected = theirs(IDS).logits
    assert not torch.allclose(expected, llama.model(IDS).logits, atol=0.1)

    def on_rank(parallel, source):
        model = from_pretrained(source)
        load_adapter(model, tmp_path / "theirs")
        save_adapter(model, tmp_path / "ours")
        model.save_pretrained(tmp_path / "merged")
        return model(IDS).logits.detach()

    assert_close(run_ranks(on_rank, llama.folder, **LAYOUT), [expected] * 4, **CLOSE)
    assert_close(loaded_by_peft(llama.model, tmp_path / "ours")(IDS).logits, expected, **CLOSE)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(merged(IDS).logits, expected, **CLOSE)
    assert_close(from_pretrained(tmp_path / "merged")(IDS).logits, expected, **CLOSE)


@pytest.mark.parametrize("when", ["no fsdp", "before fsdp", "under fsdp"])
def test_a_loaded_adapter_trains_as_in_peft(llama, tmp_path, when):
    options = {"target_modules": ["k_proj", "v_proj", "up_proj", "o_proj"]}
    theirs = made_by_peft(llama.model, tmp_path / "start", r=2, lora_alpha=6, **options)

    def step(model, reduce=lambda model: None):
        model(input_ids=IDS, labels=IDS).loss.backward()
        reduce(model)
        torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.3).step()

    def on_rank(parallel, source):
        model = from_pretrained(source)
        if when == "under fsdp":
            parallel.fully_shard(model)
        load_adapter(model, tmp_path / "start")
        if when == "before fsdp":
            load_adapter(parallel.fully_shard(shaken(model)), tmp_path / "start")  # in place
        step(model, parallel.reduce_gradients)
        save_adapter(model, tmp_path / "end")

    run_ranks(on_rank, llama.folder, **LAYOUT)
    step(theirs)
    ours = load_file(tmp_path / "end/adapter_model.safetensors")
    assert_close(ours, peft.get_peft_model_state_dict(theirs), **CLOSE)


def test_our_adapter_on_whole_fused_weights_goes_to_peft_and_resumes(llama, tmp_path):
    def adapted(source, alpha):
        model = from_pretrained(source)
        add_lora(model, 3, alpha=alpha, targets="layers.*", modules_to_save="model.norm")
        return model

    def on_rank(parallel, source):
        model, again = shaken(adapted(source, 5)), adapted(source, 1)
        save_adapter(parallel.ddp(model), tmp_path)
        parameters = list(again.parameters())
        load_adapter(again, tmp_path)
        assert all(a is b for a, b in zip(again.parameters(), parameters, strict=True))
        assert_close(again(IDS).logits, model(IDS).logits)
        return model(IDS).logits.detach()

    expected = run_ranks(on_rank, llama.folder, **LAYOUT)[0]
    assert_close(loaded_by_peft(llama.model, tmp_path)(IDS).logits, expected, **CLOSE)


def original_of(architecture, folder):
    from_config(CASES[architecture][0], architecture=architecture).save_pretrained(folder)
    library = diffusers if "Transformer" in architecture else transformers
    return randomise(getattr(library, architecture).from_pretrained(folder)).eval()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", architectures())
def test_every_linear_layer_of_every_family(architecture, tmp_path):
    original, inputs = original_of(architecture, tmp_path), INPUTS[architecture]
    inputs = {k: x for k, x in inputs.items() if k not in ("labels", "attention_mask")}
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == 100).long()
    original.save_pretrained(tmp_path)
    ours = from_pretrained(tmp_path)
    keys = {name for key in ours.state_dict() for name in module_keys(ours, key)}
    assert keys <= original.state_dict().keys()

    # torch's MultiheadAttention, in SigLIP's head, never calls its out_proj.
    linears = [name for name, m in original.named_modules() if type(m) is torch.nn.Linear]
    theirs = made_by_peft(original, tmp_path / "theirs", r=2, target_modules=linears, lora_alpha=1)
    expected = theirs(**inputs)[0]

    def on_rank(parallel):
        model = from_pretrained(tmp_path)
        load_adapter(model, tmp_path / "theirs")
        save_adapter(model, tmp_path / "ours")
        return model(**inputs)[0].detach()

    assert_close(run_ranks(on_rank, **LAYOUT)[0], expected, **CLOSE)
    if ours.library == "diffusers":
        original.load_lora_adapter(
            tmp_path / "ours", weight_name="pytorch_lora_weights.safetensors"
        )
    else:
        original = loaded_by_peft(original, tmp_path / "ours")
    assert_close(original(**inputs)[0], expected, **CLOSE)


@pytest.mark.parametrize(
    ("make", "keyword", "layout"),
    [
        (text_to_video, "attention_kwargs", LAYOUT),
        pytest.param(text_to_image, "joint_attention_kwargs", {"cp": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_pipeline_takes_a_lora_and_a_scale(make, keyword, layout, tmp_path):
    torch.manual_seed(0)
    pipeline, request = make()
    pipeline.save_pretrained(tmp_path)
    plain, kind = generate(pipeline, request), type(pipeline)
    absent = dict.fromkeys(name for name, part in pipeline.components.items() if part is None)
    targets = ["to_q", "to_out.0", "net.0.proj", "proj_out"]
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=targets, rank_pattern={"to_q": 3})
    pipeline.transformer.add_adapter(config)
    kind.save_lora_weights(
        tmp_path / "theirs",
        transformer_lora_layers=peft.get_peft_model_state_dict(shaken(pipeline.transformer)),
        transformer_lora_adapter_metadata=config.to_dict(),
    )
    halved = request | {keyword: {"scale": 0.5}}
    expected = generate(pipeline, halved)
    assert not torch.allclose(expected, plain, atol=1e-3)

    def on_rank(parallel):
        ours = kind.from_pretrained(tmp_path, transformer=None, **absent)
        ours.transformer = from_pretrained(tmp_path)
        ours.load_lora_weights(tmp_path / "theirs")
        videos = [generate(ours, halved)]
        with pytest.raises(NotImplementedError, match="merge_lora"):
            ours.fuse_lora()
        with pytest.raises(ValueError, match="holds one at a time"):
            ours.load_lora_weights(tmp_path / "theirs")
        ours.unload_lora_weights()
        videos.append(generate(ours, request))
        load_adapter(ours.transformer, tmp_path / "theirs", scale=0.5)
        save_adapter(ours.transformer, tmp_path / "ours")
        with pytest.raises(NotImplementedError, match="disable_lora does not reach"):
            ours.disable_lora()
        return [*videos, generate(ours, request)]

    assert_close(run_ranks(on_rank, **layout)[0], [expected, plain, expected], **CLOSE)
    stock = kind.from_pretrained(tmp_path, **absent)
    stock.load_lora_weights(tmp_path / "ours")
    assert_close(generate(stock, request), expected, **CLOSE)


def test_a_calls_scale_is_refused_where_backward_could_miss_it():
    model, inputs = from_config(CASES["WanTransformer3DModel"][0]), INPUTS["WanTransformer3DModel"]
    assert_close(model(**inputs, attention_kwargs={"scale": 2})[0], model(**inputs)[0])
    add_lora(model, targets="to_q")
    with pytest.raises(ValueError, match=r"scale=2.*no_grad"):
        model(**inputs, attention_kwargs={"scale": 2})


def test_the_originals_names_choose_parts_with_settings_of_their_own(llama, tmp_path):
    options = {"rank_pattern": {"v_proj": 4}, "alpha_pattern": {"1.mlp.gate_proj": 3}}
    options |= {"use_rslora": True, "modules_to_save": ["input_layernorm"]}
    targets, model = ["q_proj", "v_proj", "gate_proj", "o_proj"], llama.load()
    add_lora(model, 2, alpha=6, targets=targets, **options)
    save_adapter(shaken(model), tmp_path / "ours")
    made_by_peft(llama.model, tmp_path, r=2, lora_alpha=6, target_modules=targets, **options)
    ours, theirs = (
        folder / "adapter_model.safetensors" for folder in (tmp_path / "ours", tmp_path)
    )
    assert load_file(ours).keys() == load_file(theirs).keys()
    ours.replace(theirs)  # our factors, under PEFT's own settings
    expected = loaded_by_peft(llama.model, tmp_path)(IDS).logits
    assert_close(model(IDS).logits, expected, **CLOSE)
    merge_lora(model)
    assert_close(model(IDS).logits, expected, **CLOSE)


def test_all_linear_is_what_peft_takes_it_for(llama, tmp_path):
    add_lora(model := llama.load(), targets="all-linear")
    save_adapter(model, tmp_path)
    theirs = made_by_peft(llama.model, tmp_path / "theirs", target_modules="all-linear")
    ours = load_file(tmp_path / "adapter_model.safetensors")
    assert ours.keys() == peft.get_peft_model_state_dict(theirs).keys()
    with pytest.raises(FileNotFoundError, match="load_adapter"):
        from_pretrained(tmp_path)


def test_dropout_acts_in_training_and_leaves_the_ranks_in_step(llama):
    def on_rank(parallel, source):
        model = from_pretrained(source)
        add_lora(model, targets=["q_proj", "v_proj", "down_proj", "lm_head"], dropout=0.5)
        exact = shaken(model)(IDS).logits
        assert torch.equal(model(IDS).logits, exact)
        gradients = []
        for switch in (model.gradient_checkpointing_enable, model.gradient_checkpointing_disable):
            switch()
            torch.manual_seed(1)
            model.train().zero_grad()
            (logits := model(IDS).logits).square().mean().backward()
            parallel.reduce_gradients(model)
            gradients.append(checkpoint.full_gradients(model))
        assert_close(*gradients)
        assert not torch.allclose(logits, exact, atol=0.01)
        model.set_tile_tokens(4)
        with pytest.raises(ValueError, match="adapter with dropout"):
            model(IDS)
        return logits.detach()

    first, *others = run_ranks(on_rank, llama.folder, tp=4, cp=1)  # the last rank has no head
    assert_close(others, [first] * 3)


@pytest.mark.parametrize("way", ["checkpoint", "state dict", "export", "assign", "file"])
def test_the_scale_is_stored_with_the_weights(llama, tmp_path, way):
    saved, model = llama.load(), llama.load()
    add_lora(saved, 3, alpha=16, targets=["proj_out", "k_proj"])
    add_lora(model, 3, targets=["proj_out", "k_proj"])
    shaken(saved)
    if way == "checkpoint":
        checkpoint.save(tmp_path, saved)
        checkpoint.load(tmp_path, model)
    elif way == "state dict":
        torch.save(saved.state_dict(), tmp_path / "a.pt")
        model.load_state_dict(torch.load(tmp_path / "a.pt"))
    else:
        checkpoint.export(file := tmp_path / "a.safetensors", saved, dtype=torch.float32)
        if way == "file":
            model.load_state_dict(load_file(file), strict=False)
        else:
            load_checkpoint(model, file, strict=True, assign=way == "assign")
    assert torch.equal(model(IDS).logits, saved(IDS).logits)


def test_adapters_stored_by_version_0_1_keep_the_models_scale():
    layer, folder = ColumnParallelLinear(3, 2), Path(__file__).with_name("adapter_of_0.1.0")
    add_lora(layer, 2, alpha=6)
    expected = checkpoint.load(folder, layer, random_states=False)["output"]
    assert_close(layer(torch.eye(3)), expected)
    layer.load_state_dict(dict(layer.named_parameters()))
    assert_close(layer(torch.eye(3)), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"bias": "all"}, "bias='all'"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"a_later_option": {"size": 2}}, "a_later_option"),
        ({"r": 4}, "the rank 4, but its factors have the rank 2"),
        ({"lora_alpha": "8"}, "'8' as a rank or an alpha"),
    ],
)
def test_what_peft_has_and_we_lack_is_refused_by_name(llama, tmp_path, changes, message):
    made_by_peft(llama.model, tmp_path, r=2, target_modules=["q_proj"])
    edit_settings(tmp_path, **changes)
    model = llama.load()
    with pytest.raises(ValueError, match=message):
        load_adapter(model, tmp_path)
    assert model.state_dict().keys() == llama.load().state_dict().keys()


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
def test_an_adapter_that_does_not_fit_raises_on_every_rank(llama, tmp_path):
    made_by_peft(llama.model, tmp_path / "embedding", target_modules=["embed_tokens", "q_proj"])
    made_by_peft(llama.model, tmp_path / "good", target_modules=["up_proj"])

    def on_rank(parallel, source):
        model = from_pretrained(source)
        wider = from_config(source, overrides={"intermediate_size": 8})
        with pytest.raises(ValueError, match=r"Unexpected: .*lora_embedding_A"):
            load_adapter(model, tmp_path / "embedding")
        with pytest.raises(ValueError, match=r"up_proj\.lora_B\.weight is \[7, 8\].*\[8, 8\]"):
            load_adapter(wider, tmp_path / "good")
        with pytest.raises(FileNotFoundError, match="absent does not exist"):
            load_adapter(model, tmp_path / ("good", "absent")[parallel.tp_rank])
        with pytest.raises(ValueError, match="has no adapter"):
            save_adapter(model, tmp_path)
        add_lora(model, targets="up_proj", freeze=False)
        with pytest.raises(ValueError, match=r"mlp\.net\.0\.proj\.weight.*train as well"):
            save_adapter(model, tmp_path)

    run_ranks(on_rank, llama.folder, tp=2)


def test_a_misspelt_name_gets_the_nearest_ones(llama):
    for options, message in [
        ({"targets": ["q_prj"]}, "the target 'q_prj'. The nearest names are 'q_proj', "),
        ({"targets": "q_proj", "rank_pattern": {"v_proj": 2}}, "pattern 'v_proj'.*'q_proj'"),
        ({"modules_to_save": "lm_haed"}, "'lm_haed' of modules_to_save.*'lm_head'"),
        ({"modules_to_save": "v_proj"}, "v_proj.weight are one weight here"),
    ]:
        with pytest.raises(ValueError, match=message):
            add_lora(llama.load(), **options)


def test_no_other_adapter_stays_and_none_is_applied_twice(llama, tmp_path):
    made_by_peft(llama.model, tmp_path / "fewer", target_modules=["o_proj"])
    model = llama.load()
    add_lora(model, targets=["o_proj", "down_proj"])
    with pytest.raises(ValueError, match=r"net\.2' has an adapter already"):
        load_adapter(model, tmp_path / "fewer")
    shaken(model).save_pretrained(tmp_path / "merged")
    with pytest.raises(ValueError, match="a folder of its own"):
        save_adapter(model, tmp_path / "merged")
    save_adapter(model, tmp_path / "adapter")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_close(theirs(IDS).logits, model(IDS).logits, **CLOSE)
    merge_lora(model)
    with pytest.raises(ValueError, match="a folder of its own"):
        model.save_pretrained(tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
def test_a_head_that_peft_has_untied_loads_straight_into_shards(llama, tmp_path):
    theirs = made_by_peft(
        llama.model, tmp_path, target_modules=["q_proj"], modules_to_save=["lm_head"]
    )

    def on_rank(parallel, source):
        with pytest.raises(ValueError, match="modules_to_save='lm_head'"):
            load_adapter(parallel.fully_shard(from_pretrained(source)), tmp_path)
        model = from_pretrained(source, device="meta")
        add_lora(model, targets="q_proj", modules_to_save="lm_head")
        base = parallel.materialize(parallel.fully_shard(model))(IDS).logits.detach()
        load_adapter(model, tmp_path)
        return base, model(IDS).logits.detach()

    expected = llama.model(IDS).logits, theirs(IDS).logits
    assert_close(run_ranks(on_rank, llama.folder, dp=2)[0], expected, **CLOSE)


def test_a_model_of_the_users_with_a_batch_norm(tmp_path):
    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))

    model, x = build(), torch.randn(5, 3)
    add_lora(model, targets="0", modules_to_save="1")
    shaken(model)(x)
    save_adapter(model, tmp_path)
    load_adapter(again := build(), tmp_path)
    assert_close([again.eval()(x), loaded_by_peft(build(), tmp_path)(x)], [model.eval()(x)] * 2)
    with pytest.raises(ValueError, match="No linear layer matches"):
        add_lora(torch.nn.TransformerEncoderLayer(4, 2), targets="out_proj")


def test_an_adapter_beside_the_base_weights_is_loaded_or_named(llama, tmp_path, recwarn):
    theirs = made_by_peft(llama.model, tmp_path, target_modules=["v_proj"])
    llama.model.save_pretrained(tmp_path)
    recwarn.clear()
    assert_close(from_pretrained(tmp_path, adapter=True)(IDS).logits, theirs(IDS).logits, **CLOSE)
    assert_close(from_pretrained(tmp_path, adapter=False)(IDS).logits, llama.model(IDS).logits)
    assert not recwarn
    with pytest.warns(UserWarning, match="also holds a PEFT adapter"):
        from_pretrained(tmp_path)
