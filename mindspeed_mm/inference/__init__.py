"""Text generation with continuous batching, on the same layers that train."""

from ._config import InferenceConfig
from ._engine import InferenceEngine
from ._requests import PreparedRequest, RefusedRequests
from ._results import Completion, Update
from .images import read_image
from .videos import Video

__all__ = [
    "Completion",
    "InferenceConfig",
    "InferenceEngine",
    "PreparedRequest",
    "RefusedRequests",
    "Update",
    "Video",
    "read_image",
]
