"""`ParallelAttention` dropped into a model that knows nothing of it: a pretrained ViT."""

import pytest
import skimage.data
import torch
from torch import nn
from transformers import AutoImageProcessor, ViTForImageClassification

from mindspeed_mm.backends import forbid_fallback
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.testing import run_ranks

NAME = "google/vit-base-patch16-224"
PROJECTIONS = {"proj_q": "q_proj", "proj_k": "k_proj", "proj_v": "v_proj", "proj_out": "o_proj"}


class Replacement(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        width, heads = theirs.config.hidden_size, theirs.config.num_attention_heads
        biases = {f"{name}_bias": True for name in PROJECTIONS}
        self.ours = ParallelAttention(width, None, heads, width, **biases)
        for ours, name in PROJECTIONS.items():
            getattr(self.ours, ours).load_state_dict(getattr(theirs, name).state_dict())

    def forward(self, tokens, mask=None, **_):
        assert mask is None
        return self.ours(tokens, input_layout="bsh"), None


def classify(parallel, pixels):
    forbid_fallback()
    model = ViTForImageClassification.from_pretrained(NAME)
    vit = model.vit
    for layer in vit.layers:
        layer.attention = Replacement(layer.attention)
    vit.embeddings.register_forward_hook(lambda _, __, x: parallel.split_sequence(x, dim=1))
    vit.layernorm.register_forward_hook(lambda _, __, x: parallel.gather_sequence(x, dim=1))
    with torch.no_grad():
        return model.to(parallel.device)(pixels.to(parallel.device)).logits.cpu()


@pytest.mark.slow
def test_197_tokens_and_12_heads_on_8_ranks():
    processor = AutoImageProcessor.from_pretrained(NAME)
    pixels = processor(skimage.data.chelsea(), return_tensors="pt").pixel_values
    model = ViTForImageClassification.from_pretrained(NAME)
    with torch.no_grad():
        expected = model(pixels).logits

    logits = torch.cat(run_ranks(classify, pixels, tp=2, cp=4, timeout=600))

    difference = (logits - expected).abs().max().item()
    print(f"The largest difference is {difference:.1e}.")
    assert difference < 1e-3
    assert "cat" in model.config.id2label[logits[0].argmax().item()]
