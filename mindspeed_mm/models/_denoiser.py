"""What diffusers' pipelines and training scripts expect of a transformer."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ._base import PretrainedModel

_ATTENTION_NAMES = {
    "proj_q": "to_q",
    "proj_k": "to_k",
    "proj_v": "to_v",
    "proj_out": "to_out.0",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
}


def attention_names(ours: str, theirs: str) -> dict[str, str]:
    """Return the `file_names` of a ParallelAttention that diffusers calls `theirs`."""
    return {f"{ours}.{key}": f"{theirs}.{name}" for key, name in _ATTENTION_NAMES.items()}


class DenoiserOutput(NamedTuple):
    """The prediction, whole on every rank. It serves for either value of `return_dict`."""

    sample: Tensor


class Denoiser(PretrainedModel):
    """A diffusion transformer. Inside, its tokens are [s, b, d]."""

    library: ClassVar[str] = "diffusers"

    def cache_context(self, name: str, **step: Any) -> AbstractContextManager[None]:
        """Pipelines tell their step caches which pass this is. This model has no such cache."""
        return nullcontext()

    def _own_tokens(self, x: Tensor) -> Tensor:
        """Map a whole [b, s, ...] to this rank's [s, b, ...]."""
        return self.parallel.split_sequence(x.transpose(0, 1), 0).contiguous()

    def _refuse_processor_options(self, name: str, options: Mapping[str, Any] | None) -> None:
        if options:
            raise ValueError(
                f"{name} has {sorted(options)}, which diffusers' attention processors and adapters "
                f"read. {type(self).__name__} has none of those: pass None."
            )
