"""Read the videos of a request as frames with their times. Internal."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .images import read_image

# Playlists are left out, since they name other files or URLs.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "none"}
_LARGEST_FRAME = 8192 * 4352
_MOST_FRAMES = 768  # that Qwen's processors take from a file
_SLOWEST, _FASTEST = 0.001, 1000
_LEAST_SIDE = 256  # that a frame counts with, since even a tiny one takes time to decode


@dataclass(frozen=True, eq=False)
class Video:
    """A video for a prompt, with the rate at which the model sees it.

    Args:
        source: the path or the bytes of an MP4, MOV, WebM, MKV or AVI file, a list of frames that
            are each like an image, or a uint8 array of [frames, height, width, 3].
        fps: frames per second, from 0.001 to 1000. A file is sampled at this rate, or at its own if
            that is lower. Frames are all kept, and taken to be this far apart.
    """

    source: Any
    fps: float = 2.0

    def __post_init__(self) -> None:
        is_number = isinstance(self.fps, int | float | np.number) and not isinstance(self.fps, bool)
        if not (is_number and _SLOWEST <= self.fps <= _FASTEST):
            raise ValueError(
                f"fps={self.fps!r:.80} must be a number of frames per second, from {_SLOWEST} to "
                f"{_FASTEST}."
            )


@dataclass(frozen=True, eq=False)
class Clip:
    """A video that has been read. Frame `i` is shown at `ticks[i] / fps` seconds."""

    frames: np.ndarray  # uint8 [frames, height, width, 3]
    fps: float
    ticks: list[int]

    def metadata(self) -> dict[str, Any]:
        """Return the `video_metadata` from which a processor tells the time."""
        ticks = list(self.ticks)  # a processor may pad them in place
        return {"fps": self.fps, "frames_indices": ticks, "total_num_frames": ticks[-1] + 1}


class Survey(NamedTuple):
    """What reading a file takes, as far as its headers tell."""

    fps: float
    ticks: dict[int, int]  # of the frames to keep, by their index in the file
    frame_pixels: int
    decoded_pixels: int


def as_video(source: Any) -> Video:
    return source if isinstance(source, Video) else Video(source)


def as_videos(given: Any) -> list[Any]:
    """Return one prompt's videos as a list. A list of decoded images is a single video."""
    if not isinstance(given, list | tuple):
        return [] if given is None else [given]
    is_frames = given and (hasattr(given[0], "getpixel") or getattr(given[0], "ndim", 0) == 3)
    return [given] if is_frames else list(given)


def is_encoded(video: Any) -> bool:
    """Say whether a video is the bytes of its file, or those of its frames' files."""
    source = as_video(video).source
    files = source if isinstance(source, list | tuple) else [source]
    return bool(files) and all(isinstance(file, bytes) and file for file in files)


def read_video(given: Any, index: int = 0) -> Clip:
    """Return the upright RGB frames of a `Video`, or of its source. `index` names it in errors."""
    if isinstance(given, Clip):
        return given
    video = as_video(given)
    source, fps = video.source, float(video.fps)
    with _reading(source, index):
        if isinstance(source, list | tuple) or getattr(source, "ndim", 0) == 4:
            frames = [np.asarray(read_image(frame, i)) for i, frame in enumerate(source)]
            return _clip(frames, fps, range(len(frames)))
        survey = _survey(source, fps, math.inf)
        return _clip(list(_decode(source, survey)), survey.fps, list(survey.ticks.values()))


def survey_file(video: Video, index: int, max_pixels: int) -> Survey:
    """Measure a file without decoding it. It stops once `decoded_pixels` is past `max_pixels`."""
    with _reading(video.source, index):
        return _survey(video.source, float(video.fps), max_pixels)


@contextmanager
def _reading(source: Any, index: int) -> Iterator[None]:
    name = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else index
    try:
        yield
    except ImportError as error:
        raise ValueError(
            f"The video {name} is a file, and reading one needs PyAV: {error}. Run "
            "`pip install av`, or pass its frames."
        ) from error
    except Exception as error:  # FFmpeg's errors have many classes
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise ValueError(
            f"The video {name} cannot be read: {reason}. A video is an MP4, MOV, WebM, MKV or AVI "
            "file, or a list of frames of one size."
        ) from error


@contextmanager
def _video_stream(source: Any) -> Iterator[Any]:
    if not isinstance(source, str | os.PathLike | bytes | bytearray):
        raise TypeError(f"it is a {type(source).__name__}")
    import av

    options = _CONTAINERS | {"max_pixels": str(_LARGEST_FRAME)}
    # FFmpeg gets an open file, because it would take a name for a URL.
    is_path = isinstance(source, str | os.PathLike)
    with (
        Path(source).open("rb") if is_path else io.BytesIO(source) as file,  # type: ignore[arg-type]
        av.open(file, "r", options=options, metadata_errors="ignore") as container,
    ):
        if not container.streams.video:
            raise ValueError("it has no pictures")
        yield container.streams.video[0]


def _survey(source: Any, fps: float, max_pixels: float) -> Survey:
    times, work = [], 0
    with _video_stream(source) as stream:
        pixels = stream.width * stream.height
        if not 0 < pixels <= _LARGEST_FRAME:
            raise ValueError(f"its frames must have from 1 to {_LARGEST_FRAME} pixels")
        fps = min(fps, float(stream.average_rate or fps))
        each = max(stream.width, _LEAST_SIDE) * max(stream.height, _LEAST_SIDE)
        for packet in filter(lambda packet: packet.size, stream.container.demux(stream)):
            if (work := work + each) > max_pixels:
                return Survey(fps, {}, pixels, work)
            if not packet.is_discard:
                times.append((packet.dts if packet.pts is None else packet.pts) * stream.time_base)
    first_of: dict[int, int] = {}
    times.sort()  # packets come in the order of decoding
    for index, time in enumerate(times):
        # A time may have been rounded down to a millisecond.
        first_of.setdefault(int((time - times[0] + 0.0009) * fps), index)
    if len(first_of) > _MOST_FRAMES:
        raise ValueError(
            f"fps={fps:g} takes {len(first_of)} of its frames, and the most is {_MOST_FRAMES}. "
            "Lower fps, or shorten it"
        )
    return Survey(fps, {index: tick for tick, index in first_of.items()}, pixels, work)


def _decode(source: Any, survey: Survey) -> Iterator[np.ndarray]:
    with _video_stream(source) as stream:
        width, height = stream.width, stream.height
        # No frame may outgrow the header, but for the margins of a codec's buffers.
        stream.codec_context.options = {"max_pixels": str((width + 256) * (height + 320))}
        aspect = stream.sample_aspect_ratio or 1
        # Pixels become square by shrinking one side, so that the survey's size is a bound.
        size = {
            "width": max(1, round(width * min(aspect, 1))),
            "height": max(1, round(height / max(aspect, 1))),
        }
        frames = islice(stream.container.decode(stream), max(survey.ticks, default=-1) + 1)
        for index, frame in enumerate(frames):
            if index in survey.ticks:
                yield np.rot90(frame.to_ndarray(format="rgb24", **size), round(frame.rotation / 90))


def _clip(frames: list[np.ndarray], fps: float, ticks: Sequence[int]) -> Clip:
    if not frames:
        raise ValueError("it has no frames")
    if len(sizes := {f"{frame.shape[1]}x{frame.shape[0]}" for frame in frames}) > 1:
        raise ValueError(f"its frames have the sizes {', '.join(sorted(sizes)[:4])}")
    if len(frames) == 1:  # Qwen3-VL's processor refuses fewer frames than one patch has
        return Clip(np.stack(frames * 2), fps, [0, 0])
    return Clip(np.stack(frames), fps, list(ticks[: len(frames)]))
