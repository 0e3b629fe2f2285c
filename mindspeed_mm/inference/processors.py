"""Load the processor or the tokenizer of a model. Internal."""

from __future__ import annotations

import os
from typing import Any


def load_processor(name_or_folder: str, *, images: bool) -> Any:
    """Load a model's processor if it has one, else its tokenizer. `images` insists on the first."""
    from transformers import AutoProcessor, AutoTokenizer

    name = os.path.expanduser(name_or_folder)  # noqa: PTH111 (it may be a name on the hub)
    try:
        return AutoProcessor.from_pretrained(name)
    except (ImportError, OSError, ValueError):  # some processors need torchvision
        if images:
            raise
        return AutoTokenizer.from_pretrained(name)
