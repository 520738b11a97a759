"""The settings of transformers' image processors. What differs between classes is in one table."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxcustom.bundle.pictures import Pair, Preprocessor, Resizing, make_resizing, read_pair

Settings = dict[str, Any]
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_CONVNEXT_STRETCHES_FROM = 384
_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
_COMMON: Settings = {
    "do_resize": True, "size": 224, "default_to_square": True, "resample": 2,
    "do_center_crop": False, "crop_size": None, "do_pad": False, "pad_size": None,
    "do_rescale": True, "rescale_factor": 1 / 255,
    "do_normalize": True, "image_mean": 0.5, "image_std": 0.5,
}  # fmt: skip
_HARMLESS = {
    *_CLASS_KEYS, "processor_class", "_processor_class", "_valid_processor_keys", "data_format",
    "input_data_format", "device", "disable_grouping", "return_tensors", "do_convert_rgb",
    "image_seq_length", "format", "do_convert_annotations", "do_reduce_labels", "reduce_labels",
    "ignore_index", "num_labels", "mask_size", "mask_pad_size", "apply_ocr", "ocr_lang",
    "do_flip_channels",  # an old spelling, which transformers does not read
}  # fmt: skip
"""Keys that leave the pixels alone. Any other that a class lacks is refused, unless it is off."""


@dataclass(frozen=True)
class _Family:
    defaults: Settings
    """Those that differ from `_COMMON`, and the keys that only this class has."""
    skips: tuple[str, ...] = ()
    """The steps that it never takes, whatever its file says."""
    rule: str = ""
    """Its own way of resizing, if it has one."""


_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "resample": 3,
}
_EDGE = {"default_to_square": False}
_CROP = {"do_center_crop": True, "crop_size": 224}
_CLIP = _Family(_OPENAI | _EDGE | _CROP)
_DETECTOR = _IMAGENET | _EDGE | {"size": 800, "max_size": 1333, "do_pad": True}
_DETR = _Family(_DETECTOR, ("center_crop",))
_MASKFORMER = _Family(_DETECTOR | {"size_divisor": 32}, ("center_crop",), "maskformer")
_RESIZES_ONLY = ("center_crop", "pad")
FAMILIES = {
    "Beit": _Family({"resample": 3, "crop_size": 224}, ("pad",)),
    "Bit": _CLIP,
    "Blip": _Family(_OPENAI | {"size": 384}),
    "CLIP": _CLIP,
    "ChineseCLIP": _CLIP,
    "ConditionalDetr": _DETR,
    "ConvNext": _Family(
        _EDGE | {"size": 384, "resample": 3, "crop_pct": 0.875}, ("pad",), "convnext"
    ),
    "DINOv3ViT": _Family(_IMAGENET, ("pad",), "floats"),
    "DPT": _Family(
        {"size": 384, "resample": 3, "keep_aspect_ratio": False}
        | {"ensure_multiple_of": 1, "size_divisor": None},
        _RESIZES_ONLY,
        "sides",
    ),
    "DeformableDetr": _DETR,
    "DeiT": _Family(_CROP | {"size": 256, "resample": 3}),
    "Detr": _DETR,
    "EfficientNet": _Family(
        {
            "size": 346,
            "crop_size": 289,
            "resample": 3,
            "include_top": True,
            "rescale_offset": False,
        },
        ("pad",),
    ),
    "GroundingDino": _DETR,
    "LayoutLMv3": _Family({}, _RESIZES_ONLY),
    "Levit": _Family(_IMAGENET | _EDGE | _CROP | {"resample": 3}, (), "levit"),
    "Mask2Former": _MASKFORMER,
    "MaskFormer": _MASKFORMER,
    "MobileNetV1": _Family(_EDGE | _CROP | {"size": 256}),
    "MobileNetV2": _Family(_EDGE | _CROP | {"size": 256}, ("pad",)),
    "MobileViT": _Family(
        _EDGE | _CROP | {"crop_size": 256, "resample": 3, "do_flip_channel_order": True},
        ("normalize", "pad"),
    ),
    "OwlViT": _Family(_OPENAI | {"size": 768, "crop_size": 768}),
    "PoolFormer": _Family(
        _IMAGENET | _EDGE | _CROP | {"resample": 3, "crop_pct": 0.9}, (), "poolformer"
    ),
    "Pvt": _Family(_IMAGENET | {"resample": 3}),
    "RTDetr": _Family(
        _IMAGENET | _EDGE | {"size": [640, 640], "do_normalize": False}, ("center_crop",)
    ),
    "Sam": _Family(
        _IMAGENET | {"size": {"longest_edge": 1024}, "do_pad": True, "pad_size": 1024}, (), "sam"
    ),
    "Sam2": _Family(_IMAGENET | {"size": 1024}),
    "Sam3": _Family({"size": 1008}),
    "Segformer": _Family(_IMAGENET | {"size": 512}, _RESIZES_ONLY),
    "Siglip": _Family(_EDGE | {"size": [224, 224], "resample": 3}),
    "TextNet": _Family(
        _IMAGENET | _EDGE | {"size": 640, "crop_size": 224, "size_divisor": 32}, ("pad",), "edge"
    ),
    "ViT": _Family({}),
    "Yolos": _Family(_DETECTOR, ("center_crop",), "yolos"),
}
_MODEL_TYPES = {
    "convnextv2": "ConvNext", "cvt": "ConvNext", "regnet": "ConvNext", "resnet": "ConvNext",
    "data2vecvision": "Beit", "dinov2": "Bit", "focalnet": "Bit", "mobilevitv2": "MobileViT",
    "dinat": "ViT", "swiftformer": "ViT", "swin": "ViT", "swinv2": "ViT", "vitmae": "ViT",
    "vitmsn": "ViT", "tabletransformer": "Detr", "upernet": "Segformer",
} | {name.lower(): name for name in FAMILIES}  # fmt: skip
"""The class of a file that names none, by the model's type without its dashes."""


def name_class(file: Settings, model_type: str | None) -> str:
    """Return the class that reads a file, without its suffix."""
    if named := next(filter(None, map(file.get, _CLASS_KEYS)), None):
        return re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(named))
    if model_type:
        return _MODEL_TYPES.get(re.sub("[-_]", "", model_type), model_type)
    return ""


def write_settings(file: Settings, new: Settings | None) -> Settings:
    """Replace a file's settings. None turns off every step, for a model that does them."""
    if isinstance(inner := file.get("image_processor"), dict):
        return file | {"image_processor": write_settings(inner, new)}
    if new is not None:
        return new
    steps = ("resize", "center_crop", "rescale", "normalize", "pad", "flip_channel_order")
    return file | {f"do_{step}": False for step in steps} | {"include_top": False}


@dataclass(frozen=True)
class ImageProcessorSettings:
    """The settings in ``preprocessor_config.json``, or in ``processor_config.json``."""

    stated: Settings
    kind: str
    where = "preprocessor_config.json or processor_config.json"
    fact = "image_processor"

    @property
    def family(self) -> _Family | None:
        if self.kind:
            return FAMILIES.get(self.kind)
        # No library reads such a file, so it means what its keys say.
        crops, has_mean = "crop_size" in self.stated, "image_mean" in self.stated
        told = {"size": None, "do_center_crop": crops, "default_to_square": not crops}
        told |= {"do_normalize": has_mean, "image_mean": None, "image_std": None}
        if self.stated.get("crop_pct"):
            return _Family(told | _EDGE | {"crop_pct": None}, (), "convnext")
        return _Family(told | {"do_flip_channel_order": False})

    def read(self) -> Preprocessor:
        if (family := self.family) is None:
            why = f"the image processor of {self.kind} is not known"
            return Preprocessor(unknown_resizing=why, unknown_scaling=why)
        defaults = _COMMON | family.defaults
        if odd := [k for k, x in self.stated.items() if x and k not in {*defaults, *_HARMLESS}]:
            why = f"it has {odd[0]}, which is not known for {self.kind or 'an image processor'}"
            return Preprocessor(unknown_resizing=why, unknown_scaling=why)
        settings = defaults | {k: x for k, x in self.stated.items() if x is not None}
        settings |= {f"do_{step}": False for step in family.skips}
        found = Preprocessor(is_bgr=bool(settings.get("do_flip_channel_order")))
        try:
            mean, std = _read_scaling(settings)
            found = replace(found, mean=mean, std=std)
        except (ValueError, TypeError) as error:
            found = replace(found, unknown_scaling=str(error))
        try:
            return replace(found, resizing=_read_resizing(settings, family.rule, found.mean))
        except (ValueError, TypeError, ArithmeticError) as error:
            return replace(found, unknown_resizing=str(error))

    def state_scaling(self, mean: list[float], std: list[float]) -> Settings:
        own = self.family.defaults if self.family else {}
        steps = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
        extras = {key: False for key in ("include_top", "rescale_offset") if key in own}
        return steps | extras | {"image_mean": mean, "image_std": std}

    def state_resizing(self, wanted: Resizing) -> Iterator[Settings]:
        """Yield the ways in which one class or another may say a resizing."""
        size, canvas = ({"height": h, "width": w} for h, w in (wanted.size, wanted.canvas))
        own = self.family.defaults if self.family else {}
        plain: Settings = {"do_resize": True, "do_center_crop": False, "do_pad": False}
        plain |= {"resample": {x: n for n, x in _FILTERS.items()}.get(wanted.filter, 2)}
        plain |= {key: False for key in ("keep_aspect_ratio",) if key in own}
        plain |= {"pad_size": None} if self.stated.get("pad_size") else {}
        crop = plain | {"do_center_crop": True, "crop_size": size}
        if wanted.mode == "pad":
            pad = plain | {"do_pad": True, "pad_size": size}
            yield pad | {"size": {"max_height": size["height"], "max_width": size["width"]}}
            yield pad | {"size": {"longest_edge": size["height"]}}
        elif wanted.mode == "stretch":
            yield (plain if size == canvas else crop) | {"size": canvas}
            yield plain | {"size": {"shortest_edge": size["height"]}}
        else:
            grows = self.family and self.family.rule in ("convnext", "levit", "poolformer")
            edge = {"size": {"shortest_edge": max(wanted.size if grows else wanted.canvas)}}
            if self.family and self.family.rule == "convnext" and wanted.size[0] == wanted.size[1]:
                yield plain | edge
            yield crop | edge


def _read_scaling(settings: Settings) -> tuple[Any, Any]:
    mean, std = settings["image_mean"], settings["image_std"]
    again = std if settings.get("include_top") else 1  # EfficientNet divides twice
    if not settings["do_normalize"]:
        mean, std = 0, 1
    elif mean is None or std is None:
        raise ValueError("it has do_normalize, but not image_mean and image_std")
    top = 255 * (settings["rescale_factor"] if settings["do_rescale"] else 1)
    offset = bool(settings["do_rescale"] and settings.get("rescale_offset"))
    return np.add(mean, offset) / top, np.multiply(std, again) / top


def _read_sides(size: Any) -> Pair:
    if isinstance(size, dict):
        size = [size.get("height"), size.get("width")]
    return read_pair(size)


def _read_size(settings: Settings) -> dict[str, int]:
    """Spell out `size`, which older files give as a bare number."""
    size = settings["size"]
    if isinstance(size, int) and not settings["default_to_square"]:
        size = {"shortest_edge": size, "longest_edge": settings.get("max_size")}
    elif not isinstance(size, dict):
        size = dict(zip(("height", "width"), read_pair(size)))
    return {key: read_pair(n)[0] for key, n in size.items() if n is not None}


def _read_resizing(settings: Settings, rule: str, mean: Any) -> Resizing | None:
    crop = _read_sides(settings["crop_size"]) if settings["do_center_crop"] else None
    pad = _read_sides(settings["pad_size"]) if settings["do_pad"] and settings["pad_size"] else None
    if not settings["do_resize"] or settings["size"] is None:
        if crop or pad:
            raise ValueError("it crops or pads without do_resize")
        return None
    kind = _FILTERS.get(settings["resample"])
    if kind is None or (rule == "floats" and kind in ("bicubic", "lanczos")):
        raise ValueError(f"it has resample={settings['resample']!r}")
    if settings.get("keep_aspect_ratio"):
        raise ValueError("it has keep_aspect_ratio")
    size = _read_size(settings)
    found = _read_shape(size, rule, settings.get("crop_pct"), crop, pad)
    if found is None or (pad and (found.mode == "free" or pad != found.size)):
        steps = f" with crop_size {crop}" * bool(crop) + f" with pad_size {pad}" * bool(pad)
        raise ValueError(f"it has size {size}{steps}")
    if found.mode == "free":
        return replace(found, filter=kind, multiple=int(settings.get("size_divisor") or 1))
    for key in ("size_divisor", "ensure_multiple_of"):
        n = settings.get(key) or 1
        if n != 1 and (found.keep_aspect or np.mod(found.canvas, n).any()):
            raise ValueError(f"it has {key}={n} with size {size}")
    if found.mode == "pad":  # with zeros, after normalising
        found = replace(found, fill=to_levels(0 if mean is None else mean))
    return replace(found, filter=kind)


def _read_shape(
    size: dict[str, int], rule: str, share: float | None, crop: Pair | None, pad: Pair | None
) -> Resizing | None:
    """Read what a class makes of its `size`. None if that is not followed."""
    keys, edge = set(size), size.get("shortest_edge", 0)
    if rule == "sam" or keys == {"max_height", "max_width"}:
        if rule == "sam" and keys == {"longest_edge"}:
            canvas, rounding = read_pair(size["longest_edge"]), "sam"
        elif rule in ("", "floats", "maskformer", "yolos") and "max_height" in keys:
            canvas, rounding = (size["max_height"], size["max_width"]), "max_height"
        else:
            return None
        fits = pad and not crop
        return make_resizing("pad", canvas, placement="corner", rounding=rounding) if fits else None
    if keys == {"height", "width"} and rule not in ("convnext", "edge"):
        canvas = size["height"], size["width"]
        if rule != "poolformer":
            return make_resizing("stretch", crop or canvas, canvas)
        if canvas[0] != canvas[1]:
            return None
        keys, edge = {"shortest_edge"}, canvas[0]
    if keys == {"shortest_edge", "longest_edge"} and rule in ("", "maskformer", "yolos"):
        fields = {"longest": size["longest_edge"], "rounding": rule if rule == "yolos" else "down"}
        return None if crop else make_resizing("free", (edge, edge), None, **fields)
    if keys != {"shortest_edge"} or rule in ("sides", "maskformer", "yolos"):
        return None
    if rule == "convnext":
        if edge >= _CONVNEXT_STRETCHES_FROM:
            return make_resizing("stretch", crop or (edge, edge), (edge, edge))
        if crop not in (None, (edge, edge)):
            return None
        crop = edge, edge
    edge = int(256 / 224 * edge) if rule == "levit" else int(edge / (share or 1))
    return make_resizing("crop" if crop else "free", crop or (edge, edge), (edge, edge))


def to_levels(mean: Any) -> tuple[int, ...]:
    """Return the uint8 colour that is nearest to a mean."""
    return tuple(min(max(round(255 * x), 0), 255) for x in np.ravel(mean).tolist())
