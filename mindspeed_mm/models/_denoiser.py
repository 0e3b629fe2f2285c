"""What diffusers expects of a transformer."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ._pipeline_guards import guard_pipelines
from ._pretrained import PretrainedModel
from .common.lora.for_diffusers import add_from_config, load_from_pipeline, scaled_adapters

_ATTENTION_NAMES = {
    "proj_q": "to_q",
    "proj_k": "to_k",
    "proj_v": "to_v",
    "proj_out": "to_out.0",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
}

_SAVE = "Store the LoRA with mindspeed_mm.models.common.lora.save_adapter, on all ranks"
_KERNELS = "Leave the call out: the device's fused kernel is used already"
# What diffusers' scripts use of its own models, and what to do instead.
_REMEDIES = {
    "peft_config": _SAVE,
    "save_lora_adapter": _SAVE,
    "set_attention_backend": _KERNELS,
    "enable_npu_flash_attention": _KERNELS,
    "enable_xformers_memory_efficient_attention": _KERNELS,
    "enable_parallelism": "Give initialize_model_parallel a context_parallel_size",
    "register_to_config": "Give from_pretrained the options as overrides=",
}


def attention_names(ours: str, theirs: str) -> dict[str, str]:
    """Return the `file_names` of a `ParallelAttention` that stands in for diffusers' `Attention`.

    Args:
        ours: the layer's name in our block, such as "attn".
        theirs: its name in diffusers' block, such as "attn1".
    """
    return {f"{ours}.{key}": f"{theirs}.{name}" for key, name in _ATTENTION_NAMES.items()}


class DenoiserOutput(NamedTuple):
    """The prediction, replicated on all ranks. It serves for either value of `return_dict`."""

    sample: Tensor


class Denoiser(PretrainedModel):
    """A `PretrainedModel` for a diffusion transformer, which works inside diffusers' pipelines.

    It writes diffusers' folders, and takes a pipeline's LoRA. Inside, its tokens are [s, b, d].
    """

    library: ClassVar[str] = "diffusers"

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        guard_pipelines()

    def __getattr__(self, name: str) -> Any:
        if name in _REMEDIES:
            raise AttributeError(f"{type(self).__name__} has no {name}. {_REMEDIES[name]}.")
        return super().__getattr__(name)

    def add_adapter(self, adapter_config: Any, adapter_name: str = "default") -> None:
        """Call `lora.add_lora` with the settings of PEFT's `LoraConfig`.

        The model holds one LoRA, so `adapter_name` must be "default".
        """
        if adapter_name != "default":
            raise ValueError(
                f"adapter_name={adapter_name!r} cannot be kept, because {type(self).__name__} "
                "holds one LoRA at a time. Leave the name out."
            )
        add_from_config(self, adapter_config.to_dict())

    def cache_context(self, name: str, **step: Any) -> AbstractContextManager[None]:
        """Pipelines tell their step caches which pass this is. This model has no such cache."""
        guard_pipelines()  # they may have been imported after this model was built
        return nullcontext()

    def load_lora_adapter(
        self,
        tensors: Mapping[str, Tensor],
        prefix: str | None = "transformer",
        hotswap: bool = False,
        *,
        network_alphas: Mapping[str, float] | None = None,
        metadata: Mapping[str, Any] | None = None,
        adapter_name: str | None = None,
        low_cpu_mem_usage: bool = True,
        _pipeline: Any = None,
    ) -> None:
        """What a pipeline's `load_lora_weights` calls. For files, use `lora.load_adapter`.

        The model holds one LoRA, so `adapter_name` names only the text encoders' part.
        """
        if hotswap or not isinstance(tensors, Mapping):
            raise ValueError(
                "load_lora_adapter takes a pipeline's tensors, without hotswap. To load a file, or "
                "to refill adapters in place, call mindspeed_mm.models.common.lora.load_adapter."
            )
        guard_pipelines()
        load_from_pipeline(self, tensors, metadata, network_alphas, prefix)

    def split_tokens(self, x: Tensor) -> Tensor:
        """Map a replicated [b, s, ...] to this rank's tokens, [s/(cp tp), b, ...]."""
        return self.parallel.split_sequence(x.transpose(0, 1), 0).contiguous()

    def attention_options(
        self, name: str, options: Mapping[str, Any] | None
    ) -> AbstractContextManager[None]:
        """Return a context manager that applies a pipeline's `attention_kwargs` to a forward pass.

        Args:
            name: the argument's name in `forward`, for the error.
            options: its value. The only option is a LoRA's "scale".
        """
        options = dict(options or {})
        scale = options.pop("scale", 1.0)
        if options:
            raise ValueError(
                f"{name} has {sorted(options)}, which diffusers' attention processors read. "
                f"{type(self).__name__} has none of those: pass only a LoRA's 'scale'."
            )
        return nullcontext() if scale == 1 else scaled_adapters(self, scale)
