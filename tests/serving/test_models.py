"""Each of our tensor models is served without a word about its inputs."""

import numpy as np
import pytest
import torch
from torch import randint, randn
from tritonclient.utils import InferenceServerException

from mindspeed_mm.models import from_config
from mindspeed_mm.models.llama import TextGenerator
from mindspeed_mm.models.registry import architectures
from mindspeed_mm.testing import run_ranks
from tests.serving.helpers import ask, infer, local_server

ENCODER = {
    "hidden_size": 8,
    "num_attention_heads": 2,
    "intermediate_size": 9,
    "num_hidden_layers": 1,
}
VISION = ENCODER | {"image_size": 8, "patch_size": 4}
TEXT = ENCODER | {"vocab_size": 31, "max_position_embeddings": 9}
BLOCKS = {"num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4, "num_layers": 1}
WAN = BLOCKS | {"text_dim": 12, "freq_dim": 16, "ffn_dim": 9}
FRAMES = {"image_dim": 10, "added_kv_proj_dim": 16, "pos_embed_seq_len": 6}
FLUX = BLOCKS | {"num_single_layers": 1, "joint_attention_dim": 12, "pooled_projection_dim": 6}


def cases():
    torch.manual_seed(0)
    pixels, ids = {"pixel_values": randn(2, 3, 8, 8)}, {"input_ids": randint(31, (3, 7))}
    mask = {"attention_mask": (torch.arange(7) < torch.tensor([[7], [4], [1]])).long()}
    video = {"hidden_states": randn(2, 4, 3, 2, 6), "timestep": torch.tensor([17.0, 930])}
    flux = {
        "hidden_states": randn(2, 5, 4),
        "encoder_hidden_states": randn(2, 3, 12),
        "pooled_projections": randn(2, 6),
        "timestep": torch.rand(2),
        "img_ids": randn(5, 3),
        "txt_ids": randn(3, 3),
    }
    frames = {
        "encoder_hidden_states": randn(2, 512, 12),
        "encoder_hidden_states_image": randn(2, 2, 3, 10),
    }
    return [
        ("ViTModel", VISION, pixels),
        ("SiglipVisionModel", VISION, pixels),
        ("SiglipTextModel", TEXT, ids | mask),
        ("SiglipModel", {"vision_config": VISION, "text_config": TEXT}, ids | pixels),
        ("WanTransformer3DModel", WAN, video | {"encoder_hidden_states": randn(2, 7, 12)}),
        ("WanTransformer3DModel", WAN | FRAMES, video | frames),
        ("FluxTransformer2DModel", FLUX | {"axes_dims_rope": (2, 4, 2)}, flux),
    ]


@pytest.mark.parametrize(("architecture", "config", "inputs"), cases())
def test_a_16_bit_model_speaks_float32(architecture, config, inputs):
    model = from_config(config, torch.bfloat16, architecture=architecture)
    with local_server(model) as server:
        result = infer(
            server, "grpc", {f"input_{i}": x.numpy() for i, x in enumerate(inputs.values())}
        )
    local = {
        name: x.bfloat16() if "hidden" in name or "pooled" in name else x
        for name, x in inputs.items()
    }
    if "encoder_hidden_states_image" in local:
        local["encoder_hidden_states_image"] = local["encoder_hidden_states_image"].flatten(0, 1)
    with torch.no_grad():
        expected = [output.float().numpy() for output in model(**local)]
    for index, array in enumerate(expected):
        np.testing.assert_array_equal(result.as_numpy(f"output_{index}"), array, strict=True)


def test_no_architecture_is_left_out():
    for spec in architectures().values():
        assert (spec.signature is None) == issubclass(spec.model_class, TextGenerator), spec.name


def test_names_are_the_users():
    model = from_config(VISION, architecture="ViTForImageClassification")
    with local_server(model, inputs=["pixels"], outputs=["logits"]) as server:
        _, metadata = ask(server, "/v2/models/m")
    assert metadata["inputs"] == [{"name": "pixels", "datatype": "FP32", "shape": [-1, 3, 8, 8]}]
    assert metadata["outputs"] == [{"name": "logits", "datatype": "FP32", "shape": [-1, 2]}]


def test_siglip_never_scores_one_clients_texts_against_anothers_images():
    model = from_config({"vision_config": VISION, "text_config": TEXT}, architecture="SiglipModel")
    with pytest.raises(ValueError, match="must be 0"):
        local_server(model, max_batch_size=4)


def test_an_id_outside_the_vocabulary_leaves_sharded_ranks_in_step():
    run_ranks(_send_a_bad_id, tp=2, cp=2)


def _send_a_bad_id(parallel):
    with local_server(from_config(TEXT, architecture="SiglipTextModel")) as server:
        if parallel.tp_rank == parallel.cp_rank == 0:
            for bad in (31, -1):
                with pytest.raises(InferenceServerException, match="400"):
                    infer(server, "http", np.int64([[1, 2, 3, bad]]))
            assert infer(server, "http", np.int64([[1, 2]])).as_numpy("output_0").shape == (1, 2, 8)
