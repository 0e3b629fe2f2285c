"""Configs, weights and repositories as they are found."""

import dataclasses
import inspect
import json
import shutil
from unittest import mock

import diffusers
import pytest
import safetensors
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from mindspeed_mm import checkpoint
from mindspeed_mm.checkpoint import files as _files
from mindspeed_mm.models import from_config, from_pretrained
from mindspeed_mm.models.common.checkpoint import load_checkpoint
from mindspeed_mm.models.registry import architectures
from tests.models.oracle import Oracle, randomise
from tests.models.test_loading import IDS, PIXELS, SIZES, VIT, edit_config, fake_hub
from tests.planning.workloads import CASES
from tests.recorded.test_families import INPUTS

WAN, FLUX = "WanTransformer3DModel", "FluxTransformer2DModel"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    config = transformers.LlamaConfig(**SIZES, vocab_size=11)
    return Oracle(transformers.LlamaForCausalLM(config), tmp_path_factory)


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama.folder, tmp_path / "model")


@pytest.fixture
def hub(folder, tmp_path):
    """Serve `folder` as someone/model. Yield the mock, and the folder of what was downloaded."""
    (cache := tmp_path / "cache").mkdir()
    with mock.patch("huggingface_hub.snapshot_download", wraps=fake_hub(folder, cache)) as download:
        yield download, cache / "commit"


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, and the limit is 100000"),
        ({"head_dim": 10**9}, "head_dim is 1000000000, and the limit"),
        ({"vocab_size": 10**12}, "vocab_size is 1000000000000, and the limit"),
        ({"hidden_size": 3 * 2**18, "vocab_size": 2**24}, "larger than this host's memory"),
        ({"rms_norm_eps": -1e-6}, "rms_norm_eps is -1e-06"),
        ({"rope_parameters": {"rope_theta": "1e4"}}, "rope_theta is '1e4', but must be a number"),
        ({"rope_parameters": {"rope_type": "linear", "factor": "2"}}, "factor is '2', but must be"),
        ({"task_specific_params": nested(600)}, "nested more than 32 deep"),
        ({"sliding_window": 4}, "sliding_window=4 is not implemented"),
        ({"is_causal": False}, "is_causal=False is not implemented"),
    ],
)
def test_a_config_past_a_limit_is_refused_by_name(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)


def test_a_token_written_as_a_float_is_that_token(folder):
    edit_config(folder, eos_token_id=2.0)
    (folder / "generation_config.json").write_text('{"eos_token_id": [2.0, 3]}')
    model = from_pretrained(folder)
    assert repr((model.config.eos_token_id, model.generation_config)) == (
        "(2, {'eos_token_id': [2, 3]})"
    )


def test_keys_that_the_original_passes_over_get_one_warning(llama, folder):
    edit_config(folder, internal_version="v3", use_alibi=True)
    with pytest.warns(UserWarning, match="has internal_version, use_alibi, which") as caught:
        model = from_pretrained(folder)
        model.save_pretrained(folder)
    assert [each.filename for each in caught] == [__file__]
    assert_close(model(IDS).logits, llama.model(IDS).logits)
    assert json.loads((folder / "config.json").read_text())["internal_version"] == "v3"
    with pytest.raises(ValueError, match="attention_dropuot of overrides"):
        from_pretrained(llama.folder, overrides={"attention_dropuot": 0.1})


def options_of(original):
    """Return every option that a config of transformers declares, with its value."""
    names = [each.name for each in dataclasses.fields(original)]
    values = {name: getattr(original, name, None) for name in names}
    return {
        name: options_of(x) if isinstance(x, transformers.PreTrainedConfig) else x
        for name, x in values.items()
    }


@pytest.mark.parametrize("architecture", architectures())
def test_no_option_of_the_original_is_passed_over(architecture):
    def check(config_class, names):
        for name in set(names) - {each.name for each in dataclasses.fields(config_class)}:
            try:
                assert not config_class._is_unknown(name, "set"), name
            except ValueError as error:
                assert name in str(error)

    ours = architectures()[architecture].model_class.config_class()
    if architectures()[architecture].model_class.library == "diffusers":
        check(
            ours, list(inspect.signature(getattr(diffusers, architecture).__init__).parameters)[1:]
        )
        return
    theirs = options_of(getattr(transformers, architecture).config_class())
    check(ours, theirs)
    for name, hint in inspect.get_annotations(ours, eval_str=True).items():
        if dataclasses.is_dataclass(hint):
            check(hint, theirs[name])


@pytest.mark.parametrize(
    ("architecture", "authors"),
    [
        (WAN, {"dim": 1536, "ffn_dim": 8960, "num_heads": 12, "model_type": "t2v"}),
        (WAN, {"_class_name": "WanModel", "dim": 1536, "num_heads": 12}),
        (FLUX, {"hidden_size": 3072, "num_heads": 24, "depth": 19}),
    ],
)
def test_the_authors_own_config_gets_the_way_to_convert_it(architecture, authors):
    with pytest.raises(ValueError, match=f"diffusers.{architecture}.from_single_file"):
        from_config(authors, architecture=architecture, device="meta")
    both = authors | CASES[architecture][0] | {"_class_name": architecture}
    with pytest.warns(UserWarning, match="num_heads"):
        assert from_config(both, device="meta").config.num_attention_heads == 4


@pytest.mark.parametrize(
    ("architecture", "key"),
    [
        (WAN, "head.modulation"),
        (WAN, "model.diffusion_model.head.modulation"),
        (FLUX, "img_in.weight"),
    ],
)
def test_the_authors_own_weights_get_the_way_to_convert_them(architecture, key, tmp_path):
    from_config(CASES[architecture][0], architecture=architecture).save_pretrained(tmp_path)
    save_file({key: torch.ones(3)}, tmp_path / "diffusion_pytorch_model.safetensors")
    with pytest.raises(ValueError, match=f"{key}.*diffusers.{architecture}.from_single_file"):
        from_pretrained(tmp_path)


def test_the_second_transformer_of_a_pipeline_is_named(tmp_path, recwarn):
    for name in ("transformer", "transformer_2"):
        from_config(CASES[WAN][0]).save_pretrained(tmp_path / name)
    for entry in ([None, None], ["diffusers", WAN]):
        (tmp_path / "model_index.json").write_text(json.dumps({"transformer_2": entry}))
        from_pretrained(tmp_path, subfolder=entry[0] and "transformer")
    assert not recwarn
    with pytest.warns(UserWarning, match="subfolder='transformer_2'"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("cached", [False, True])
def test_of_one_file_and_an_index_the_choice_is_that_of_transformers(llama, folder, hub, cached):
    other = transformers.LlamaForCausalLM(llama.model.config)
    other.save_pretrained(folder.with_name("other"), max_shard_size=2000)
    shutil.copytree(folder.with_name("other"), folder, dirs_exist_ok=True)
    if cached:
        shutil.copytree(folder.with_name("other"), hub[1])
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits
    assert_close(from_pretrained("someone/model")(IDS).logits, expected)
    assert cached or not list(hub[1].glob("*-of-*"))


def test_another_architecture_is_refused_before_its_weights_are_downloaded(folder, hub):
    edit_config(folder, architectures=["GPT2LMHeadModel"])
    with pytest.raises(ValueError, match="'GPT2LMHeadModel' is not implemented"):
        from_pretrained("someone/model")
    assert [path.name for path in hub[1].iterdir()] == ["config.json"]


def test_a_download_that_is_cut_says_to_try_again(hub):
    hub[0].side_effect = type("RemoteProtocolError", (Exception,), {})("peer closed connection")
    with pytest.raises(OSError, match=r"peer closed connection.*try again"):
        from_pretrained("someone/model")


@pytest.mark.parametrize("size", [None, "2KB"])
def test_variants_shards_and_the_hubs_options_are_those_of_transformers(llama, folder, hub, size):
    other = randomise(llama.load()).half().float()
    other.save_pretrained(folder, dtype=torch.float16, variant="fp16", max_shard_size=size)
    assert bool(list(folder.glob("model.fp16-00002-of-*"))) == bool(size)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder, variant="fp16", dtype="float32"
    )
    options = {"token": "t", "cache_dir": "c", "local_files_only": True}
    ours = from_pretrained("someone/model", torch.float32, variant="fp16", **options)
    for model in (theirs, ours):
        assert_close(model(IDS).logits, other(IDS).logits)
    assert all(call.kwargs.items() >= options.items() for call in hub[0].call_args_list)
    assert not (hub[1] / "model.safetensors").exists()
    assert_close(from_pretrained(folder)(IDS).logits, llama.model(IDS).logits)


def test_shards_replace_one_file_and_diffusers_reads_them(tmp_path):
    model = from_config(CASES[WAN][0])
    model.save_pretrained(tmp_path)
    randomise(model).save_pretrained(tmp_path, max_shard_size=200_000)
    assert not (tmp_path / "diffusion_pytorch_model.safetensors").exists()
    theirs = diffusers.WanTransformer3DModel.from_pretrained(tmp_path)
    assert_close(theirs(**INPUTS[WAN])[0], model(**INPUTS[WAN])[0], rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="max_shard_size='big'"):
        model.save_pretrained(tmp_path, max_shard_size="big")


def test_the_saved_config_follows_a_new_classifier_or_there_is_a_warning(llama, tmp_path):
    vit = from_config(VIT | {"id2label": {0: "cat"}}, architecture="ViTForImageClassification")
    vit.classifier = nn.Linear(12, 5)
    vit.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    assert_close(theirs(PIXELS).logits, vit(PIXELS).logits)
    model = llama.load()
    model.lm_head = nn.Linear(12, 5, bias=False)
    with pytest.warns(UserWarning, match=r"lm_head\.weight is \[5, 12\] and not \[11, 12\]"):
        model.save_pretrained(tmp_path / "other")


def test_further_chat_templates_are_exported(folder, hub, tmp_path):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
    from_pretrained("someone/model").save_pretrained(tmp_path / "out")
    assert (tmp_path / "out/additional_chat_templates/tools.jinja").read_text() == "{{ tools }}"


def test_complex_and_unsigned_buffers_are_exported(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("turns", torch.randn(3, dtype=torch.complex64))
    model.register_buffer("counts", torch.tensor([1, 65535], dtype=torch.uint16))
    checkpoint.export(tmp_path / "a.safetensors", model)
    stored = load_file(tmp_path / "a.safetensors")
    assert all(torch.equal(stored[key], x) for key, x in model.state_dict().items())


@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv", "scale_weight"])
def test_scaled_fp8_weights_are_refused(tmp_path, name):
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    before, weight = model[0].weight.clone(), torch.full((2, 2), 448).to(torch.float8_e4m3fn)
    save_file({"0.weight": weight, f"0.{name}": torch.tensor(8e-5)}, tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=rf"quantised: 0\.weight .* without 0\.{name}"):
        load_checkpoint(model, tmp_path / "a.safetensors")
    assert torch.equal(model[0].weight, before)


def test_a_header_is_not_parsed_for_each_tensor(llama):
    with mock.patch.object(_files, "safe_open", wraps=safetensors.safe_open) as opened:
        from_pretrained(llama.folder)
    assert opened.call_count == 1


def test_flux_takes_ids_with_a_batch_axis():
    model, inputs = randomise(from_config(CASES[FLUX][0], architecture=FLUX)), INPUTS[FLUX]
    batched = {name: inputs[name].expand(2, -1, -1) for name in ("img_ids", "txt_ids")}
    assert torch.equal(model(**inputs | batched)[0], model(**inputs)[0])
