"""Generation on numpy arrays, with the interface of TensorRT-LLM's BLS decoder."""

from ._base import Decoder
from ._on_engine import EngineDecoder
from ._types import (
    DraftRequest,
    GenerationResponse,
    MultimodalEncResponse,
    PreprocResponse,
    Request,
    RequestValidationError,
    Response,
)

__all__ = [
    "Decoder",
    "DraftRequest",
    "EngineDecoder",
    "GenerationResponse",
    "MultimodalEncResponse",
    "PreprocResponse",
    "Request",
    "RequestValidationError",
    "Response",
]
