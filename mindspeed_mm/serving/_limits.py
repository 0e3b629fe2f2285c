"""How much a server takes on."""

from dataclasses import dataclass, field, fields
from typing import Any

from ._errors import RequestError, Status

_LARGEST_MESSAGE = 2**31 - 1  # of protobuf


def _limit(default: int, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits of a server. Each is a positive integer.

    A request that exceeds one is refused with an error that names the limit.

    Args:
        max_body_bytes: the size of a request, also once it is decompressed.
        max_json_bytes: the size of the JSON in an HTTP request.
        max_json_depth: how deeply that JSON may be nested.
        max_elements: the number of elements of one input tensor.
        max_images: the number of images in one request to a generator.
        max_image_pixels: the pixels of those images together, with the frames that the model gets.
        max_queue_size: the number of requests that are accepted and not yet answered.
        max_queue_bytes: the memory of their inputs, and of the replies that streams have not read.
        max_upload_seconds: the time in which a request must arrive.
        max_drain_seconds: the time that accepted requests get after SIGTERM. Under torchrun, the
            default shrinks to half of the time that torchrun waits before it kills the ranks.
        max_unread_seconds: how long a stream's unread replies may keep other requests waiting.
        max_silence_seconds: how long a rank may be silent before the server is no longer ready.
        max_videos: the number of videos in one request to a generator.
        max_video_frames: the frames of those videos that the model gets, together.
        max_video_pixels: the pixels of all frames in their files, which must be decoded. Each side
            of a frame counts as at least 256.
    """

    max_body_bytes: int = _limit(64 << 20, "size of a request, also once it is decompressed")
    max_json_bytes: int = _limit(32 << 20, "size of the JSON in an HTTP request")
    max_json_depth: int = _limit(16, "nesting of that JSON")
    max_elements: int = _limit(1 << 24, "elements of one input tensor")
    max_images: int = _limit(16, "images in one request to a generator")
    max_image_pixels: int = _limit(50_000_000, "pixels of those images, and of videos' frames")
    max_queue_size: int = _limit(512, "requests that are accepted and not yet answered")
    max_queue_bytes: int = _limit(2 << 30, "memory of their inputs, and of streams' unread replies")
    max_upload_seconds: int = _limit(60, "time in which a request must arrive")
    max_drain_seconds: int = _limit(45, "time for the accepted requests after SIGTERM")
    max_unread_seconds: int = _limit(5, "time for which unread replies may keep others waiting")
    max_silence_seconds: int = _limit(10, "time without word from a rank, before readiness ends")
    max_videos: int = _limit(4, "videos in one request to a generator")
    max_video_frames: int = _limit(128, "frames of those videos that the model gets")
    max_video_pixels: int = _limit(1_000_000_000, "pixels of all frames in their files")

    def __post_init__(self) -> None:
        for limit in fields(self):
            value = getattr(self, limit.name)
            if type(value) is not int or value < 1:
                raise ValueError(f"{limit.name}={value!r} must be a whole number of 1 or more.")
        if self.max_body_bytes > _LARGEST_MESSAGE:
            raise ValueError(
                f"max_body_bytes={self.max_body_bytes} is more than a gRPC message can hold. "
                f"Choose at most {_LARGEST_MESSAGE}."
            )


def too_large(what: str, limit: str, limits: Limits) -> RequestError:
    message = f"{what} is larger than {limit}={getattr(limits, limit)}. Send less at a time."
    return RequestError(message, Status.TOO_LARGE)
