"""What is to be trained: a model, on samples of some size."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mindspeed_mm.models import Blocks, ModelSpec, PretrainedModel, Sample
from mindspeed_mm.models.building import build_fresh
from mindspeed_mm.models.common.attention import ParallelAttention
from mindspeed_mm.models.registry import architectures, spec_of
from mindspeed_mm.models.resolving import resolve_config
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.settings import check_counts

from ._depth import shallow

_LARGEST_SIZE = 2**28


@dataclass(frozen=True)
class Workload:
    """A model and its micro-batch. Sizes that the model has no use for are refused.

    Attributes:
        config: what `from_config` takes: a dict, a JSON file, a folder or a name on the hub.
        tokens: the length of a text, with the tokens of any image in it.
        image: height and width in pixels.
        video: frames, height and width in pixels.
        prompt_tokens: the length of a diffusion model's prompt; 512 if None.
        vae_stride: the frames and the pixels a side that make one latent; (4, 8) if None.
        batch: the samples that a replica runs at a time.
        dtype: that of the computation. Weights, gradients and AdamW's state are float32.
        architecture: the class to build, if not the one that the config names.
    """

    config: Any
    _: KW_ONLY
    tokens: int | None = None
    image: tuple[int, int] | None = None
    video: tuple[int, int, int] | None = None
    prompt_tokens: int | None = None
    vae_stride: tuple[int, int] | None = None
    batch: int = 1
    dtype: torch.dtype = torch.bfloat16
    architecture: str | None = None

    def __post_init__(self) -> None:
        for name, value in self.sizes.items():
            axes = {"image": 2, "video": 3, "vae_stride": 2}.get(name)
            if axes and not (isinstance(value, tuple | list) and len(value) == axes):
                raise ValueError(f"{name}={value!r} must be {axes} whole numbers.")
            for size in value if axes else [value]:
                check_counts(**{name: size})
                if size > _LARGEST_SIZE:
                    raise ValueError(f"{name}={value} is more than the limit of {_LARGEST_SIZE}.")

    @property
    def sizes(self) -> dict[str, Any]:
        names = ("batch", "tokens", "image", "video", "prompt_tokens", "vae_stride")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @cached_property
    def _resolved(self) -> tuple[type[PretrainedModel], Any]:
        return resolve_config(
            self.config, ParallelContext.single_device(), architecture=self.architecture
        )

    @property
    def model_name(self) -> str:
        return self._resolved[0].__name__

    @property
    def _spec(self) -> ModelSpec:
        spec = spec_of(self._resolved[0])
        if spec is None or spec.example_inputs is None:
            able = [name for name, each in architectures().items() if each.example_inputs]
            raise ValueError(
                f"{self.model_name} cannot be planned without a registered ModelSpec that has "
                f"example_inputs. These can: {', '.join(able)}."
            )
        return spec

    def _build_shallow(
        self, parallel: ParallelContext, device: str
    ) -> tuple[PretrainedModel, list[int]]:
        """Return the model with one block of each kind, and how many each of those stands for."""
        cls, config = self._resolved
        config, repeats = shallow(self._spec, config)
        model = build_fresh(cls, config, self.dtype, device, parallel)
        _leave_out_attention_dropout(model)
        count = sum(len(each) for each in model.modules() if isinstance(each, Blocks))
        if repeats is not None and len(repeats) != count:
            raise ValueError(
                f"The block_kinds of {self.model_name} count {len(repeats)} kinds of blocks, but "
                f"its Blocks then hold {count}. Name one option for each list of Blocks."
            )
        return model, list(repeats or [1] * count)

    def loss(self, model: PretrainedModel) -> Tensor:
        """Run `model` forward on a made-up micro-batch, as the planner does."""
        sample, example_inputs = Sample(model, self.sizes), self._spec.example_inputs
        assert example_inputs is not None
        inputs = example_inputs(sample)
        if unread := sample.unread():
            flags = " and ".join(f"--{size.replace('_', '-')}" for size in unread)
            raise ValueError(f"{self.model_name} has no use for {flags} here. Leave that out.")
        output = model(**inputs)
        if not isinstance(output, Tensor):
            output = next(iter(output.values() if isinstance(output, Mapping) else output))
        return output if output.dim() == 0 else output.float().square().mean()


def _leave_out_attention_dropout(model: PretrainedModel) -> None:
    """The kernel that is traced has none, and the quadratic one says nothing of an accelerator."""
    for layer in model.modules():
        if isinstance(layer, ParallelAttention) and layer.attention_dropout:
            layer.attention_dropout = 0.0
            warnings.warn(
                "The plan is for attention without dropout. With it, a ring gathers all keys and "
                "recomputation repeats attention, so set it to 0 in the config or expect more.",
                stacklevel=1,
            )
