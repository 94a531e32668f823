"""Resize, crop and normalise images as a checkpoint's `preprocessor_config.json` says, or refuse its settings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from .._checkpoints.config import Setting

if TYPE_CHECKING:
    from PIL import Image

_BILINEAR, _BICUBIC = 2, 3
_COMMON = {"do_resize": True, "size": 224, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
# These are the defaults of the processor classes in `transformers`. A Bit processor reads a bare `size` as the length
# of the shorter side, and a ViT processor as that of both.
_DEFAULTS = {
    "ViT": {"resample": _BILINEAR, "image_mean": 0.5, "image_std": 0.5, "do_center_crop": False, "crop_size": None},
    "Bit": {
        "resample": _BICUBIC,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "do_center_crop": True,
        "crop_size": 224,
    },
}
_CLASS_OF_FAMILY = {"vit": "ViT", "dinov2": "Bit"}
# These only name the class, or say how arrays are passed in and out. Every image is converted to RGB in any case.
_HARMLESS = re.compile(r"^_|_(type|class)$|data_format$|^(device|return_tensors|disable_grouping|do_convert_rgb)$")
# A long thin image would grow beyond this if its shorter side were stretched.
_MOST_PIXELS = 2**26


@dataclass(frozen=True)
class ImagePreparation:
    """The steps that turn an image into a model's input. `resize` and `crop` are `None` if they are switched off."""

    resize: tuple[int, int] | int | None
    """The height and width, or the length of the shorter side."""
    resample: int
    crop: tuple[int, int] | None
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, given: Mapping[str, Setting], family: str) -> "ImagePreparation":
        declared = given.get("image_processor_type") or given.get("feature_extractor_type")
        kind = re.sub(
            "(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(declared or _CLASS_OF_FAMILY.get(family))
        )
        if kind not in _DEFAULTS:
            raise ValueError(f"the image processor {declared} is not implemented; those of ViT and Bit are")
        defaults = {**_COMMON, **_DEFAULTS[kind], "default_to_square": kind == "ViT"}  # type: ignore[dict-item]
        for name, value in given.items():
            if value and name not in defaults and not _HARMLESS.search(name):
                raise _not_implemented(name, value)
        settings: dict[str, Setting] = defaults | {name: value for name, value in given.items() if value is not None}
        for name in ("do_resize", "do_center_crop", "do_rescale", "do_normalize", "default_to_square"):
            if not isinstance(settings[name], bool):
                raise _not_implemented(name, settings[name])
        if settings["resample"] not in range(6):  # Pillow numbers its filters from 0 to 5.
            raise _not_implemented("resample", settings["resample"])

        resize = _size(settings, "size", settings["default_to_square"]) if settings["do_resize"] else None
        crop = _size(settings, "crop_size", is_square=True) if settings["do_center_crop"] else None
        if isinstance(crop, int) or not (crop or isinstance(resize, tuple)):
            raise ValueError(
                "this image processor leaves images of different sizes, which is not implemented: give size a height "
                "and a width in a copy of preprocessor_config.json"
            )
        normalises = settings["do_normalize"]
        return cls(
            resize=resize,
            resample=settings["resample"],
            crop=crop,
            scale=_numbers(settings, "rescale_factor", 1)[0] if settings["do_rescale"] else 1.0,
            mean=_numbers(settings, "image_mean", 3) if normalises else (0.0,) * 3,
            std=_numbers(settings, "image_std", 3) if normalises else (1.0,) * 3,
        )

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of every prepared image."""
        size = self.crop or self.resize
        assert isinstance(size, tuple)
        return size

    def pixels(self, image: "Image.Image") -> np.ndarray:
        """Resize and crop an RGB image. The result is `(height, width, 3)`, and keeps its 8 bits to save memory."""
        if self.resize is not None:
            height, width = self._resized(image.height, image.width)
            if height * width > _MOST_PIXELS:
                raise ValueError(f"is {image.width} by {image.height} pixels, which is too narrow to be resized")
            image = image.resize((width, height), self.resample)
        if self.crop is not None:
            # Where the crop is the larger, Pillow fills it with black, as `transformers` does.
            top, left = (image.height - self.crop[0]) // 2, (image.width - self.crop[1]) // 2
            image = image.crop((left, top, left + self.crop[1], top + self.crop[0]))
        return np.asarray(image)

    def normalised(self, pixels: jax.Array) -> jax.Array:
        """Turn `(..., height, width, 3)` pixels into `(..., 3, height, width)` floats."""
        mean, std = (jnp.broadcast_to(np.float32(each), pixels.shape) for each in (self.mean, self.std))  # type: ignore[arg-type]
        return jnp.moveaxis((pixels.astype(jnp.float32) * self.scale - mean) / std, -1, -3)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.resize, int):
            return self.resize or (height, width)
        longer = int(self.resize * max(height, width) / min(height, width))
        return (longer, self.resize) if width <= height else (self.resize, longer)


def _size(settings: Mapping[str, Setting], name: str, is_square: bool) -> tuple[int, int] | int:
    """Read a height and a width, or else the length of the shorter side."""
    value = settings[name]
    if isinstance(value, dict):
        named = {key: size for key, size in value.items() if size is not None}
    elif isinstance(value, list) and len(value) == 2:
        named = dict(zip(("height", "width"), value))
    else:
        named = dict.fromkeys(("height", "width") if is_square else ("shortest_edge",), value)
    if all(isinstance(size, int) and size > 0 for size in named.values()):
        if set(named) == {"height", "width"}:
            return named["height"], named["width"]
        if set(named) == {"shortest_edge"}:
            return named["shortest_edge"]
    raise _not_implemented(name, value)


def _numbers(settings: Mapping[str, Setting], name: str, count: int) -> tuple[float, ...]:
    """Read a list of `count` numbers, or one number that stands for them all."""
    value = settings[name]
    numbers = value if isinstance(value, list) else [value] * count
    if len(numbers) != count or not all(isinstance(number, int | float) for number in numbers):
        raise _not_implemented(name, value)
    return tuple(map(float, numbers))


def _not_implemented(name: str, value: Setting) -> ValueError:
    return ValueError(f"the setting {name}={value!r} of the image processor is not implemented")
