"""The spec of the Llama family."""

from mindspeed_mm.models import FamilySpec, ModelSpec

from ._model import LlamaForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM, Qwen3MoeForCausalLM
from .planning import example_text, shallow_decoder

_CLASSES = {
    "llama": LlamaForCausalLM,
    "qwen2": Qwen2ForCausalLM,
    "qwen3": Qwen3ForCausalLM,
    "qwen3_moe": Qwen3MoeForCausalLM,
}

FAMILY = FamilySpec(
    "llama",
    [
        ModelSpec(cls, model_type=kind, example_inputs=example_text, block_kinds=shallow_decoder)
        for kind, cls in _CLASSES.items()
    ],
)
