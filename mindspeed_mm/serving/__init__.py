"""Serving over the Triton / KServe v2 protocol.

`Server` puts a model behind the protocol. `load_test` measures any server that speaks it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._limits import Limits
from ._report import LoadReport
from ._tensors import TensorSpec
from .load import load_test

if TYPE_CHECKING:
    from .server import Server, serve

__all__ = ["Limits", "LoadReport", "Server", "TensorSpec", "load_test", "serve"]


def __getattr__(name: str) -> Any:
    # The server is imported on first use, so that the load test's processes never load torch.
    if name not in ("Server", "serve"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".server", __name__), name)
