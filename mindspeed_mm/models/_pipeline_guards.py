"""Keep a pipeline of diffusers from passing over one of our transformers without a word.

Its methods act only on a `ModelMixin`, and ask any other model nothing. So they are wrapped, if
diffusers has been imported. A pipeline without one of our models sees no difference.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from ._pretrained import PretrainedModel
from .common.lora.adapters import adapters_of
from .common.lora.for_diffusers import unload

Guard = Callable[[str, PretrainedModel], None]  # given a part of the pipeline, and its name

_SCALE = "Pass a scale in the call's attention_kwargs or joint_attention_kwargs"
_REMEDIES = {
    "fuse_lora": "Call merge_lora on that transformer",
    "delete_adapters": "Call unload_lora_weights()",
    "set_adapters": _SCALE,
    "disable_lora": _SCALE,
}


def guard_pipelines() -> None:
    _wrap("pipelines.pipeline_utils", "DiffusionPipeline", "save_pretrained", _refuse_saving)
    loader = "loaders.lora_base", "LoraBaseMixin"
    _wrap(*loader, "unload_lora_weights", lambda _, model: unload(model))
    for method in _REMEDIES:
        _wrap(*loader, method, functools.partial(_refuse_for_lora, method))


def _wrap(module: str, class_name: str, method: str, guard: Guard) -> None:
    owner = getattr(sys.modules.get(f"diffusers.{module}"), class_name, None)
    original = getattr(owner, method, None)
    if original is None or hasattr(original, "guards_mindspeed_mm"):
        return

    @functools.wraps(original)
    def guarded(pipeline: Any, *args: Any, **options: Any) -> Any:
        for name, part in vars(pipeline).items():
            if isinstance(model := getattr(part, "_orig_mod", part), PretrainedModel):
                guard(name, model)
        return original(pipeline, *args, **options)

    vars(guarded)["guards_mindspeed_mm"] = True
    setattr(owner, method, guarded)


def _refuse_saving(name: str, _: PretrainedModel) -> None:
    raise NotImplementedError(
        f"diffusers would leave out pipeline.{name}, which is of mindspeed_mm. Copy the folder of "
        f"the original pipeline, and call pipeline.{name}.save_pretrained(copy / {name!r}) on all "
        "ranks."
    )


def _refuse_for_lora(method: str, name: str, model: PretrainedModel) -> None:
    if any(map(adapters_of, model.modules())):
        raise NotImplementedError(
            f"{method} does not reach pipeline.{name}, which is of mindspeed_mm. "
            f"{_REMEDIES[method]}."
        )
