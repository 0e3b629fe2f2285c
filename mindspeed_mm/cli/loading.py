"""How the commands that run a pretrained model load it. Internal."""

from argparse import ArgumentParser, Namespace
from typing import Any

import torch

from mindspeed_mm.inference import InferenceConfig, InferenceEngine
from mindspeed_mm.inference.processors import load_processor
from mindspeed_mm.models import PretrainedModel, from_config, from_pretrained
from mindspeed_mm.models.common.moe import GroupedExperts
from mindspeed_mm.parallel import ParallelContext

from .layout import expert_parallel_size

_LOOKUP = ("lookup", "prompt_lookup")


def add_dtype_argument(parser: ArgumentParser) -> None:
    meaning = "default: the file's; fp32 on a CPU"
    parser.add_argument("--dtype", choices=("fp32", "bf16", "fp16"), help=meaning)


def check_experts_fit(args: Namespace, flags: str) -> None:
    """Refuse an EP beyond the one replica, whose size is the product of `flags`."""
    ep, ranks = expert_parallel_size(args), args.tp * args.cp
    if ranks % ep:
        raise ValueError(
            f"--ep {ep} must divide {flags}, which is {ranks}. EP adds no ranks, and replicas "
            f"cannot share experts while each has requests of its own. Pass --tp {ep}, or lower "
            "--ep."
        )


def load_model(
    name: str, dtype_name: str | None, parallel: ParallelContext, **options: Any
) -> PretrainedModel:
    if parallel.ep_size > 1:
        _require_experts(from_config(name, device="meta", **options), parallel.ep_size)
    dtype: Any = InferenceConfig(dtype=dtype_name).dtype
    if dtype is None and parallel.device.type == "cpu":
        dtype = torch.float32  # most CPUs emulate half precision
    return from_pretrained(name, dtype, **options)


def _require_experts(model: PretrainedModel, ep: int) -> None:
    if not any(isinstance(module, GroupedExperts) for module in model.modules()):
        raise ValueError(f"{type(model).__name__} has no experts to shard. Leave out --ep {ep}.")


def build_engine(
    model: PretrainedModel, name: str, config: InferenceConfig, draft: Any, images: bool = False
) -> tuple[InferenceEngine, bool]:
    """Return the engine, and whether the model has a chat template.

    `draft` is as on the command line. `images` insists on a processor that reads them.
    """
    if draft is not None:
        draft = "prompt_lookup" if draft in _LOOKUP else from_pretrained(draft, model.dtype)
    processor = load_processor(name, images=images)
    engine = InferenceEngine(model, processor, config, draft=draft)
    return engine, bool(getattr(processor, "chat_template", None))
