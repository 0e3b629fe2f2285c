"""Low-rank adapters (LoRA), which come from and go to the files of PEFT and diffusers."""

from ._editing import add_lora, merge_lora
from ._loading import load_adapter
from .saving import save_adapter

__all__ = ["add_lora", "load_adapter", "merge_lora", "save_adapter"]
