"""Low-rank adapters (LoRA), compatible with the files of PEFT or diffusers."""

from ._adding import add_lora
from ._loading import load_adapter
from ._saving import save_adapter
from .merging import merge_lora

__all__ = ["add_lora", "load_adapter", "merge_lora", "save_adapter"]
