"""Turn a file or an array into an upright, opaque image of 8 bits a channel."""

import io
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from .._prompts.columns import Cell

# Pillow knows more formats, but would start another program to draw PostScript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")
_CHANNELS = (1, 3, 4)


def decode_image(cell: Path | bytes | Cell) -> Image.Image:
    """Return the image in RGB. The message of a ValueError says what is wrong, and is to follow the image's name."""
    if not isinstance(cell, Path | bytes | Image.Image):
        return _opaque(_of_array(cell))
    try:
        # Pillow only warns of an image so large that it may be meant to fill the memory.
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            if isinstance(cell, Image.Image):
                return _as_shown(cell)
            Image.init()
            formats = [name for name in _FORMATS if name in Image.OPEN]
            with Image.open(io.BytesIO(cell) if isinstance(cell, bytes) else cell, formats=formats) as image:
                return _as_shown(image)
    except UnidentifiedImageError:
        raise ValueError("is not an image, or is in a format that is not read: save it as PNG or JPEG") from None
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise ValueError(f"has more than {Image.MAX_IMAGE_PIXELS:,} pixels, which is the limit") from None
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"cannot be read, or is damaged ({error})") from None


def _as_shown(image: Image.Image) -> Image.Image:
    """Return an image as a viewer shows it: turned as its EXIF data says, and in RGB."""
    # A phone's JPEG may have a second frame, which is a preview or a map of depth.
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
        raise ValueError(f"has {image.n_frames} frames: save the one that you mean")  # type: ignore[attr-defined]
    upright = ImageOps.exif_transpose(image)
    # Pillow's own conversion would cut deeper grey off at 255, and leave most images white.
    if upright.mode.startswith("I;16") or (upright.mode == "I" and image.format in ("PNG", "PPM")):
        return _opaque(_of_array(np.asarray(upright).astype(np.uint16)))
    if upright.mode in ("I", "F"):
        raise ValueError("has pixels of 32 bits, of which white is not known: save it with 8 or 16")
    return _opaque(upright)


def _opaque(image: Image.Image) -> Image.Image:
    """Convert to RGB, on a white ground, as `transformers` does."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _of_array(cell: Cell) -> Image.Image:
    try:
        array = np.asarray(cell)
    except ValueError:
        raise ValueError("has rows of different lengths") from None
    if array.dtype.kind not in "buif" or array.ndim not in (2, 3) or not array.size:
        raise ValueError(
            f"must be a path, or an array of (height, width, channels), not {array.dtype} of {array.shape}"
        )
    if array.ndim == 3 and array.shape[-1] not in _CHANNELS:
        if array.shape[0] not in _CHANNELS:
            raise ValueError(f"has the shape {array.shape}, but must have 1, 3 or 4 channels")
        array = np.moveaxis(array, 0, -1)
    pixels = _in_8_bits(array)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _in_8_bits(array: np.ndarray) -> np.ndarray:
    """Rescale pixels from the range of their type to uint8, and refuse those that are outside that range."""
    if array.dtype.kind in "bf":
        white = 1
    elif array.dtype.kind == "u" and array.dtype.itemsize == 2:
        white = 65535
    else:
        white = 255
    low, high = array.min(), array.max()
    if not 0 <= low <= high <= white:
        raise ValueError(
            f"has values from {low:.4g} to {high:.4g}, but {array.dtype} pixels must be from 0 to {white}: give the "
            "image as it was before any normalisation, as uint8"
        )
    if white == 65535 and 0 < high <= 255:
        raise ValueError(f"has 16 bits but no value above {high}, and so would be black: convert it to 8 bits")
    return np.round(array.astype(np.float32) * (255 / white)).astype(np.uint8)
