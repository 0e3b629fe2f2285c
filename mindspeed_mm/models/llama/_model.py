"""One causal language model, under four configs."""

from __future__ import annotations

from .causal_lm import CausalLM
from .config import LlamaConfig, Qwen2Config, Qwen3Config
from .moe_config import Qwen3MoeConfig


class LlamaForCausalLM(CausalLM):
    """Llama 1 to 3, SmolLM and others of that shape."""

    config: LlamaConfig


class Qwen2ForCausalLM(CausalLM):
    """Qwen2 and Qwen2.5: biased queries, keys and values, and optional sliding windows."""

    config: Qwen2Config


class Qwen3ForCausalLM(CausalLM):
    """Qwen3: normalised queries and keys, and a head size of its own."""

    config: Qwen3Config


class Qwen3MoeForCausalLM(CausalLM):
    """Qwen3 with mixtures of experts, in all layers or in some."""

    config: Qwen3MoeConfig
