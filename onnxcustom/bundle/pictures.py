"""What the configuration that came with a model says of its pictures."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxcustom.graph.resampling import FILTERS

_STEPS = ("resize", "center_crop", "rescale", "normalize", "flip_channel_order")
_SMOOTH_FILTERS = (1, 3)  # Pillow's numbers for Lanczos and bicubic
_CONVNEXT_STRETCHES_FROM = 384


@dataclass(frozen=True)
class Preprocessor:
    """The steps of transformers' image processors and of timm's, as far as they are told."""

    size: tuple[int, int] | None = None
    canvas: tuple[int, int] | None = None
    """What a picture is resized to, if `size` is then cut from its middle."""
    keep_aspect: bool = False
    filter: str = "bilinear"
    mean: Any = None
    """On the scale from 0 to 1, as `std` is."""
    std: Any = None
    is_bgr: bool = False
    unknown_scaling: str = ""
    """Why `mean` and `std` cannot be told, though the pixels have to be scaled."""


@dataclass(frozen=True)
class Resizing:
    """How the pictures of one input are brought to the model's size.

    One that has this size is left as it is. Any other is resized to the canvas, of which the middle
    is kept. The model's own nodes do that, and so does the reading of files, which must agree.
    """

    input: str
    size: tuple[int, int]
    """The height and the width."""
    canvas: tuple[int, int]
    keep_aspect: bool
    """Whether a picture grows past the canvas on one side, in place of being stretched to it."""
    filter: str


def read_resizing(stored: dict[str, Any] | None) -> Resizing | None:
    if stored is None:
        return None
    found = Resizing(**stored)
    (height, width), (tall, wide) = map(int, found.size), map(int, found.canvas)
    if found.filter not in FILTERS or not (0 < height <= tall and 0 < width <= wide):
        raise ValueError(stored)
    return replace(found, size=(height, width), canvas=(tall, wide))


def read_processor(config: dict[str, Any] | None) -> Preprocessor | None:
    """Read the settings of one of transformers' image processors."""
    return (
        None if config is None else Preprocessor(**_read_geometry(config), **_read_scaling(config))
    )


def switch_off(config: dict[str, Any], steps: None) -> dict[str, Any]:
    """Turn off every step of an image processor, for a model that has taken them over."""
    return config | {f"do_{step}": False for step in _STEPS}


def _read_geometry(config: dict[str, Any]) -> dict[str, Any]:
    kind = str(config.get("image_processor_type") or config.get("feature_extractor_type"))
    given = config.get("size") if config.get("do_resize", True) else None
    crop = config.get("crop_size") if config.get("do_center_crop", True) else None
    size, canvas = _read_size(crop) or _read_size(given), _read_size(given)
    if isinstance(given, dict):
        keep_aspect = "shortest_edge" in given
    else:  # older files have a bare number, whose meaning depends on the processor
        keep_aspect = (
            isinstance(given, int) and bool(crop) and not kind.startswith(("DeiT", "Beit"))
        )
    if (share := config.get("crop_pct")) and size and canvas:
        stretches = kind.startswith("ConvNext") and min(size) >= _CONVNEXT_STRETCHES_FROM
        keep_aspect = not stretches
        canvas = canvas if stretches else (int(canvas[0] / share), int(canvas[1] / share))
    smooth = config.get("resample") in _SMOOTH_FILTERS
    geometry = {"size": size, "canvas": canvas, "keep_aspect": keep_aspect}
    return geometry | {"filter": "bicubic" if smooth else "bilinear"}


def _read_size(size: Any) -> tuple[int, int] | None:
    if isinstance(size, dict):
        size = (size["height"], size["width"]) if "height" in size else size.get("shortest_edge")
    if size is None:
        return None
    height, width = map(int, np.broadcast_to(size, 2))
    if min(height, width) < 1:
        raise ValueError(f"a size is {size}")
    return height, width


def _read_scaling(config: dict[str, Any]) -> dict[str, Any]:
    found = {"is_bgr": bool(config.get("do_flip_channel_order"))}
    mean, std = config.get("image_mean"), config.get("image_std")
    if odd := [key for key in ("rescale_offset", "include_top") if config.get(key)]:
        return found | {"unknown_scaling": f"it has {odd[0]}"}
    if not config.get("do_normalize", mean is not None):
        mean, std = 0, 1
    elif mean is None or std is None:
        return found | {"unknown_scaling": "it has do_normalize, but not image_mean and image_std"}
    top = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    return found | {"mean": np.divide(mean, top), "std": np.divide(std, top)}


def read_timm(config: dict[str, Any] | None) -> Preprocessor | None:
    """Read timm's ``pretrained_cfg``."""
    if config is None:
        return None
    size, share = _read_size(config["input_size"][1:]), config.get("crop_pct") or 1
    assert size is not None
    return Preprocessor(
        size,
        canvas=(int(size[0] / share), int(size[1] / share)),
        keep_aspect=config.get("crop_mode", "center") == "center",
        filter="bicubic" if config.get("interpolation") == "bicubic" else "bilinear",
        mean=config.get("mean"),
        std=config.get("std"),
    )
