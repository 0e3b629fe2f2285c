"""A parallelized model infers like its untouched copy, with what people use around it."""

import copy

import pytest
import torch
from torch import nn

from mindspeed_mm import parallelize, stock
from mindspeed_mm.models.common import attention, conv, resnet_block, updownsample
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.testing import assert_matches_untouched, preload, run_ranks
from tests.stock.pairs import (
    LIBRARIES,
    LLAMA,
    WAN,
    assert_runs_sharded,
    assert_same,
    assert_same_pass,
    batch,
    built,
    no_warning,
    pair,
    recorded_warnings,
)

preload(*LIBRARIES, "diffusers.pipelines.wan.pipeline_wan", "diffusers.hooks")

slow = pytest.mark.slow


def video(transformer, vae, steps=2):
    from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline

    pipeline = WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=vae.eval(),
        scheduler=FlowMatchEulerDiscreteScheduler(),
        transformer=transformer.eval(),
    )
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(4)
    prompt, negative = torch.randn(2, 1, 7, 16, generator=generator)
    return pipeline(
        prompt_embeds=prompt,
        negative_prompt_embeds=negative,
        height=32,
        width=64,
        num_frames=5,
        num_inference_steps=steps,
        generator=generator,
        output_type="pt",
    ).frames


@pytest.mark.parametrize("tiling", [False, pytest.param(True, marks=slow)])
def test_a_pipeline(tiling):
    def check(_):
        transformers, vaes = pair(WAN), pair("AutoencoderKLWan")
        for vae in vaes if tiling else ():
            vae.enable_tiling(24, 40, 16, 32)
        with recorded_warnings() as caught:
            actual, expected = map(video, transformers, vaes)
        assert not [each for each in caught if each.category is stock.ReplicationWarning]
        assert_same([actual], [expected])

    run_ranks(check, cp=3)


def enable_cache(model, kind):
    import diffusers

    model.enable_cache(
        {
            "first block": lambda: diffusers.FirstBlockCacheConfig(threshold=0.2),
            "taylor": lambda: diffusers.TaylorSeerCacheConfig(
                cache_interval=3,
                disable_cache_before_step=2,
                taylor_factors_dtype=torch.float32,
                cache_identifiers=[r"blocks\.\d\.attn1"],
            ),
            "broadcast": lambda: diffusers.PyramidAttentionBroadcastConfig(
                spatial_attention_block_skip_range=2, current_timestep_callback=lambda: 500
            ),
        }[kind]()
    )
    return model


@torch.no_grad()
def denoised(model):
    """Small steps can come from a cache, and the large one cannot."""
    inputs, outputs = batch(WAN), []
    for size in (0.01, 0.01, 3, 0.01, 0.01):
        with model.cache_context("cond"):
            outputs.append(model(**inputs).sample)
        inputs["hidden_states"] += size * torch.randn_like(outputs[-1])
    return outputs


@pytest.mark.parametrize("cache_first", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize(
    "kind", ["first block", *(pytest.param(each, marks=slow) for each in ("taylor", "broadcast"))]
)
def test_step_caches(kind, cache_first):
    def check(_):
        if cache_first:
            model = parallelize(enable_cache(built(WAN), kind))
        else:
            model = enable_cache(parallelize(built(WAN)), kind)
        cached, exact = denoised(enable_cache(built(WAN), kind)), denoised(built(WAN))
        assert not all(map(torch.equal, cached, exact))
        with no_warning():
            assert_same(denoised(model), cached)
        model.disable_cache()
        assert_same(denoised(model), exact)
        assert stock.report(model, **batch(WAN)) == stock.report(pair(WAN)[0], **batch(WAN))

    run_ranks(check, cp=3)


@slow
def test_removing_an_older_offloading_hook_leaves_the_model_parallelized():
    """A pipeline that offloads its models does this after each call."""

    def check(parallel):
        from accelerate import cpu_offload_with_hook

        model, hook = cpu_offload_with_hook(built(WAN), "cpu")
        assert_same_pass(parallel, parallelize(model), built(WAN), batch(WAN))
        hook.remove()
        assert stock.report(model, **batch(WAN)) == stock.report(pair(WAN)[0], **batch(WAN))

    run_ranks(check, cp=3)


@slow
@pytest.mark.parametrize("name", [LLAMA, WAN])
def test_save_pretrained_writes_the_files_of_an_untouched_model(name, tmp_path):
    def check(parallel):
        model, untouched = pair(name)
        assert_runs_sharded(model, batch(name))
        ours, theirs = (tmp_path / f"{kind}{parallel.cp_rank}" for kind in ("ours", "theirs"))
        model.save_pretrained(ours)
        untouched.save_pretrained(theirs)
        if parallel.cp_rank == 0:
            files = [{x.name: x.read_bytes() for x in each.iterdir()} for each in (ours, theirs)]
            assert files[0] == files[1]
        torch.distributed.barrier()
        loaded = parallelize(type(model).from_pretrained(tmp_path / "ours0"))
        assert_same_pass(parallel, loaded, untouched, batch(name))

    run_ranks(check, cp=3)


def generated(model, inputs, **options):
    result = model.eval().generate(
        inputs["input_ids"],
        attention_mask=inputs["attention_mask"],
        max_new_tokens=4,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return [result.sequences.float(), *result.logits]


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"do_sample": True}, marks=slow),
        pytest.param({"num_beams": 2}, marks=slow),
        pytest.param({"cache_implementation": "static"}, marks=slow),
    ],
    ids=str,
)
def test_generation_runs_replicated_and_says_so_once(options):
    def check(_):
        model, untouched = pair(LLAMA)
        with recorded_warnings() as caught:
            for _ in range(2):
                assert_same(*(generated(m, batch(LLAMA), **options) for m in (model, untouched)))
        (warning,) = (each for each in caught if each.category is stock.ReplicationWarning)
        assert "KV cache" in str(warning.message) and "run replicated" in str(warning.message)
        assert_runs_sharded(model, batch(LLAMA))

    run_ranks(check, cp=3)


@slow
@pytest.mark.parametrize("reuse", [lambda cache: cache, copy.deepcopy], ids=["itself", "a copy"])
@pytest.mark.parametrize("name", [LLAMA, "MistralForCausalLM", "Qwen3_5ForCausalLM"])
def test_generation_continues_from_the_cache_of_a_sharded_call(name, reuse):
    @torch.no_grad()
    def continued(model):
        inputs = batch(name)
        prompt = {key: inputs[key][:, :-3] for key in ("input_ids", "attention_mask")}
        cache = model.eval()(**prompt, use_cache=True).past_key_values
        with recorded_warnings():
            return generated(model, inputs, past_key_values=reuse(cache))

    run_ranks(lambda _: assert_same(*map(continued, pair(name))), cp=3)


def our_vae():
    encoder = nn.Sequential(
        conv.Conv2d(3, 32, padding=1),
        resnet_block.ResnetBlock2D(in_channels=32, out_channels=32, dropout=0.0),
        updownsample.Spatial2xTime2x3DDownsample(32, 32),
        resnet_block.ResnetBlock3D(32, 32),
        attention.CausalConv3dAttnBlock(32, 32),
        conv.CausalConv3d(32, 4, 3, padding=1),
    )
    decoder = nn.Sequential(
        conv.CausalConv3d(4, 32, 3, padding=1),
        attention.Conv2dAttnBlock(32, 32),
        updownsample.Spatial2xTime2x3DUpsample(32, 3),
    )
    return nn.Sequential(encoder, decoder)


@slow
def test_our_vae_blocks_gather_nothing():
    inputs = torch.randn(2, 3, 5, 6, 14)
    summary = assert_matches_untouched(our_vae, inputs, dtype=torch.float64, cp=3)
    assert not summary.gathers_in_blocks and not summary.replicated_modules, summary


@slow
@pytest.mark.parametrize("name", [LLAMA, WAN, "AutoencoderKL", "Qwen3_5ForCausalLM"])
def test_a_context_of_one_device(name):
    def check(_):
        parallel = ParallelContext.single_device()
        model = parallelize(built(name), parallel=parallel)
        with recorded_warnings() as caught:
            assert_same_pass(parallel, model, built(name), batch(name))
        assert not [each for each in caught if each.category is stock.ReplicationWarning]
        assert stock.report(model, **batch(name)).sent_bytes == 0

    run_ranks(check)
