"""Decode a video at a size that the model takes."""

import math
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch


@dataclass(frozen=True)
class Limits:
    max_frames: int = 81
    max_pixels: int = 480 * 832
    fps: int | None = None


def decode(file, limits, frame_step, height_step, width_step):
    """Return [3, frames, height, width] in -1 to 1: the start of a clip, as a player shows it.

    It has 1 + n * `frame_step` frames, and its sides are multiples of their steps.
    """
    import av

    try:
        with av.open(str(file)) as container:
            if not container.streams.video:
                raise ValueError(f"{file} has no video. Remove its row.")
            stream = container.streams.video[0]
            frames = islice(_at_most(limits.fps, container.decode(stream)), limits.max_frames)
            pictures = list(_upright(frames, stream.sample_aspect_ratio or 1, limits.max_pixels))
    except av.FFmpegError as error:
        raise ValueError(f"{file} cannot be decoded: {error.strerror}. Replace it.") from error
    if not pictures:
        raise ValueError(f"{file} has no frames. Remove its row.")
    count = len(pictures) - (len(pictures) - 1) % frame_step
    video = torch.from_numpy(np.stack(pictures[:count])).permute(3, 0, 1, 2)
    return _cropped(video, height_step, width_step) / 127.5 - 1


def _at_most(fps, frames):
    """Keep the first frame of each 1 / `fps` seconds."""
    start, last = None, -1
    for frame in frames:
        if fps:
            if frame.time is None:
                raise ValueError("its frames have no times. Convert it, or leave --fps out.")
            start = frame.time if start is None else start
            # Some formats round their times to milliseconds.
            if (interval := math.floor((frame.time - start + 1e-3) * fps)) <= last:
                continue
            last = interval
        yield frame


def _upright(frames, pixel_aspect, max_pixels):
    """Yield [height, width, 3] with square pixels, shrunk to the limit and turned as filmed."""
    size = None
    for frame in frames:
        if size is None:
            width, height = frame.width * pixel_aspect, frame.height
            scale = min(1, math.sqrt(max_pixels / (width * height)))
            size = {"width": max(1, round(width * scale)), "height": max(1, round(height * scale))}
            turns = round(frame.rotation / 90)
        yield np.rot90(frame.to_ndarray(format="rgb24", interpolation="AREA", **size), turns)


def _cropped(video, height_step, width_step):
    height, width = video.shape[2:]
    if height < height_step or width < width_step:
        raise ValueError(
            f"the clip comes to {width}x{height} pixels, and one patch needs "
            f"{width_step}x{height_step}. Use a larger clip, or a higher --max-pixels."
        )
    rows, columns = height % height_step, width % width_step
    return video.narrow(2, rows // 2, height - rows).narrow(3, columns // 2, width - columns)
