"""Time each family against its transformers or diffusers class, forward plus backward.

    python benchmarks/models.py [FAMILY ...] [--rounds 5] [--device cpu] [--dtype float32]

Both run on one device with the same weights and inputs, in turns. Each has the widths of a
published model and a few of its layers. The target is a ratio of at most 1.05.
"""

import argparse
import statistics
import sys
import time

import diffusers
import torch
import transformers
from torch import randint, randn

from mindspeed_mm import backends
from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import positive_int
from mindspeed_mm.models import from_transformers
from mindspeed_mm.parallel import ParallelContext

TARGET = 1.05
VOCABULARY = 8192  # a real one would outweigh these few layers


def decoder(width, inner, heads, key_value_heads, layers):
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_value_heads,
        "num_hidden_layers": layers,
        "vocab_size": VOCABULARY,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def text(batch, length, image_tokens=0):
    """Return inputs in which every token has a label, as we would skip the logits of the rest."""
    ids = randint(8, VOCABULARY, (batch, length))
    labels = ids.clone()
    ids[:, 1 : 1 + image_tokens] = 3
    return {"input_ids": ids, "labels": labels}


def vit():
    config = transformers.ViTConfig(num_hidden_layers=4, num_labels=1000)
    inputs = {"pixel_values": randn(4, 3, 224, 224), "labels": randint(1000, (4,))}
    return transformers.ViTForImageClassification(config), inputs


def siglip():
    depth = {"num_hidden_layers": 3}
    config = transformers.SiglipConfig(vision_config=depth, text_config=depth)
    inputs = {"pixel_values": randn(4, 3, 224, 224), "input_ids": randint(32000, (4, 64))}
    return transformers.SiglipModel(config), inputs | {"return_loss": True}


def llama():
    config = transformers.LlamaConfig(**decoder(576, 1536, 9, 3, layers=6))
    return transformers.LlamaForCausalLM(config), text(2, 512)


def qwen2():
    config = transformers.Qwen2Config(**decoder(896, 4864, 14, 2, layers=2))
    return transformers.Qwen2ForCausalLM(config), text(2, 384)


def qwen3():
    config = transformers.Qwen3Config(**decoder(1024, 3072, 16, 8, layers=2))
    return transformers.Qwen3ForCausalLM(config), text(2, 384)


def smolvlm():
    tower = {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16}
    config = transformers.Idefics3Config(
        vision_config=tower | {"num_hidden_layers": 2},
        text_config=decoder(576, 1536, 9, 3, layers=5) | {"model_type": "llama"},
        scale_factor=4,
        image_token_id=3,
        pad_token_id=0,
    )
    inputs = text(1, 384, image_tokens=64) | {"pixel_values": randn(1, 1, 3, 512, 512)}
    return transformers.Idefics3ForConditionalGeneration(config), inputs


def qwen2_5_vl():
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    tower = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048}
    config = transformers.Qwen2_5_VLConfig(
        vision_config=tower | {"depth": 2, "fullatt_block_indexes": [1]},
        text_config=decoder(2048, 11008, 16, 2, layers=1) | {"rope_parameters": rope},
        image_token_id=3,
    )
    inputs = text(1, 160, image_tokens=100)
    return transformers.Qwen2_5_VLForConditionalGeneration(config), inputs | {
        "pixel_values": randn(400, 1176),
        "image_grid_thw": torch.tensor([[1, 20, 20]]),
        "mm_token_type_ids": (inputs["input_ids"] == 3).long(),
    }


def wan():
    model = diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=1)
    return model, {
        "hidden_states": randn(1, 16, 3, 24, 32),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": randn(1, 128, 4096),
    }


def flux():
    # A third of the heads: a single block at the full width has 340 million parameters.
    model = diffusers.FluxTransformer2DModel(
        num_attention_heads=8, num_layers=1, num_single_layers=2
    )
    rows, columns = torch.arange(576) // 24, torch.arange(576) % 24
    return model, {
        "hidden_states": randn(1, 576, 64),
        "encoder_hidden_states": randn(1, 128, 4096),
        "pooled_projections": randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.stack([0 * rows, rows, columns], 1).float(),
        "txt_ids": torch.zeros(128, 3),
    }


FAMILIES = {
    build.__name__: build
    for build in (vit, siglip, llama, qwen2, qwen3, smolvlm, qwen2_5_vl, wan, flux)
}


def step(model, inputs):
    """Return the seconds that one forward and backward pass take, and the loss."""
    model.zero_grad()
    start = time.perf_counter()
    loss = model(**inputs)[0].float().square().mean()
    loss.backward()
    backends.synchronize(loss.device)
    return time.perf_counter() - start, loss.item()


def measure(build, device, dtype, rounds):
    """Return the seconds of our step and of the oracle's, for each round."""
    torch.manual_seed(0)
    oracle, inputs = build()
    oracle.to(device, dtype).train()
    if isinstance(oracle, transformers.PreTrainedModel):
        oracle.config.use_cache = oracle.config.get_text_config().use_cache = False
    ours = from_transformers(oracle, parallel=ParallelContext.single_device(device))
    for name, x in inputs.items():
        if isinstance(x, torch.Tensor):
            inputs[name] = x.to(device, dtype if x.is_floating_point() else None)

    losses = [step(model, inputs)[1] for model in (ours, oracle)]  # also the warm-up
    torch.testing.assert_close(*losses, rtol=1e-4 if dtype == torch.float32 else 5e-2, atol=0)
    times = {ours: [], oracle: []}
    for number in range(rounds):
        for model in (ours, oracle) if number % 2 else (oracle, ours):
            times[model].append(step(model, inputs)[0])
    return times[ours], times[oracle]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", help=f"default: all of {', '.join(FAMILIES)}")
    parser.add_argument("--rounds", type=positive_int, default=5)
    parser.add_argument("--device", choices=("npu", "cuda", "cpu"))
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--threads", type=positive_int, default=1)
    args = parser.parse_args()
    if unknown := set(args.families) - FAMILIES.keys():
        parser.error(f"{sorted(unknown)} are not among {list(FAMILIES)}")
    torch.set_num_threads(args.threads)
    for library in (transformers, diffusers):
        library.logging.set_verbosity_error()
    device, worst = backends.select_device(args.device), 0.0

    print(f"{device}, {args.dtype}, {args.threads} thread(s), medians of {args.rounds} rounds")
    print("family      ours (s)  oracle (s)  ratio  range")
    for name in args.families or FAMILIES:
        ours, oracle = measure(FAMILIES[name], device, getattr(torch, args.dtype), args.rounds)
        ratios = [mine / theirs for mine, theirs in zip(ours, oracle, strict=True)]
        mine, theirs, ratio = map(statistics.median, (ours, oracle, ratios))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:10}  {mine:8.3f}  {theirs:10.3f}  {ratio:5.2f}  {spread}", flush=True)
        worst = max(worst, ratio)
    return int(worst > TARGET)


if __name__ == "__main__":
    with one_line_errors("models"):
        sys.exit(main())
