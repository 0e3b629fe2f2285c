"""Generation on the layers that train: a batching engine, and `decoder` for array requests."""

from ._config import InferenceConfig
from ._engine import InferenceEngine
from .images import read_image
from .requests import Completion, PreparedRequest, RefusedRequests, Update

__all__ = [
    "Completion",
    "InferenceConfig",
    "InferenceEngine",
    "PreparedRequest",
    "RefusedRequests",
    "Update",
    "read_image",
]
