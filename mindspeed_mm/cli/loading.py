"""How the commands that run a pretrained model load it. Internal."""

from argparse import ArgumentParser
from typing import Any

import torch

from mindspeed_mm.inference import InferenceConfig, InferenceEngine
from mindspeed_mm.inference.processors import load_processor
from mindspeed_mm.models import PretrainedModel, from_pretrained
from mindspeed_mm.parallel import ParallelContext

_LOOKUP = ("lookup", "prompt_lookup")


def add_dtype_argument(parser: ArgumentParser) -> None:
    meaning = "default: the file's; fp32 on a CPU"
    parser.add_argument("--dtype", choices=("fp32", "bf16", "fp16"), help=meaning)


def load_model(
    name: str, dtype_name: str | None, parallel: ParallelContext, **options: Any
) -> PretrainedModel:
    dtype: Any = InferenceConfig(dtype=dtype_name).dtype
    if dtype is None and parallel.device.type == "cpu":
        dtype = torch.float32  # most CPUs emulate half precision
    return from_pretrained(name, dtype, **options)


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
