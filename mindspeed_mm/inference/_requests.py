"""The requests that go into the engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._settings import Settings

RequestId = int | str


@dataclass(frozen=True, eq=False)
class Images:
    """The images and videos of one prompt, as its processor made them."""

    inputs: dict[str, Any]
    token_indices: tuple[int, ...]  # the indices of the prompt's image and video tokens
    digest: bytes


@dataclass(frozen=True, eq=False)
class PreparedRequest:
    """A checked request for `InferenceEngine.submit`. It can be pickled for other ranks.

    Make one with `InferenceEngine.prepare`, not with this constructor.

    Attributes:
        token_ids: the tokens of the prompt, including the placeholders of its images and videos.
    """

    token_ids: tuple[int, ...]
    _settings: Settings = field(repr=False)
    _images: Images | None = field(default=None, repr=False)

    @property
    def image_bytes(self) -> int:
        """The memory that its processed images and videos take, in bytes."""
        return sum(x.nbytes for x in self._images.inputs.values()) if self._images else 0


class RefusedRequests(ValueError):
    """Raised when `add_request` refuses some of its prompts. The others are queued.

    Args:
        message: the text of the error.
        reasons: why each prompt was refused, by its index in the call. It is kept as an attribute.
        accepted: the ids of the requests that are queued. It is kept as an attribute.
    """

    def __init__(
        self,
        message: str,
        reasons: Mapping[int, str] | None = None,
        accepted: Sequence[RequestId] = (),
    ) -> None:
        super().__init__(message)
        self.reasons = dict(reasons or {})  # by the prompt's index in the call
        self.accepted = list(accepted)
