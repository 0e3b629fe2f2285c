"""Read the images of a request as a viewer would show them. Internal."""

from __future__ import annotations

import io
import os
from typing import Any

import numpy as np

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")  # none runs another program
_BRIGHTEST_MEAN = 2.0  # of floats that run from 0 to 1, with room for highlights


def read_image(source: Any, index: int = 0) -> Any:
    """Return an upright RGB copy of an image, as a PIL image.

    The EXIF orientation is applied, and transparent parts become white.

    Args:
        source: a PIL image, a uint8 array, or the path or the bytes of a JPEG, PNG, WebP, GIF, BMP,
            TIFF or PPM file.
        index: the image's number in its request, for the error message.

    Raises:
        ValueError: if the image cannot be read.
    """
    from PIL import Image, ImageOps

    is_path = isinstance(source, str | os.PathLike)
    try:
        if isinstance(source, np.ndarray) and source.dtype == np.uint8:
            source = Image.fromarray(source)
        if isinstance(source, Image.Image):
            return _as_rgb(ImageOps.exif_transpose(source))
        if not (is_path or isinstance(source, bytes | bytearray)):
            raise TypeError(f"it is a {type(source).__name__}")
        with Image.open(source if is_path else io.BytesIO(source), formats=_FORMATS) as image:
            return _as_rgb(ImageOps.exif_transpose(image))
    except Exception as error:  # each of PIL's decoders has errors of its own
        name = repr(os.fspath(source)) if is_path else index
        raise ValueError(
            f"The image {name} cannot be read: {error}. Pass a PIL image, a uint8 array, or the "
            "path or the bytes of a JPEG, PNG, WebP, GIF, BMP or TIFF file."
        ) from error


def count_pixels(data: bytes, index: int = 0) -> int:
    """Read the size of an encoded image from its header, without decoding it."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            return image.width * image.height
    except Exception as error:
        known = not isinstance(error, Image.UnidentifiedImageError)
        raise ValueError(
            f"The image {index} cannot be read{f': {error}' * known}. Pass the bytes of a JPEG, "
            "PNG, WebP, GIF, BMP or TIFF file."
        ) from error


def _as_rgb(image: Any) -> Any:
    from PIL import Image

    if 0 in image.size:
        raise ValueError("it has no pixels")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_8_bits(image)
    elif image.mode == "La":  # PIL converts it to nothing else
        image = image.convert("LA")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _in_8_bits(image: Any) -> Any:
    """Scale a grey image of floats or wide integers, whose values PIL would only clip."""
    from PIL import Image

    values = np.asarray(image)
    if image.mode == "F":
        levels = np.nan_to_num(values).clip(0, 255)
        # PIL's own `convert("F")` leaves them from 0 to 255.
        if levels.mean() <= _BRIGHTEST_MEAN:
            levels = levels.clip(0, 1) * 255
        levels = levels.round()
    else:
        levels = values.clip(0, 2**16 - 1) >> 8
    grey = Image.fromarray(levels.astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey
