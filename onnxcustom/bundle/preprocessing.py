"""The preprocessing that came with a model, from whichever library: read, and stated anew."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.image_processors import (
    ImageProcessorSettings,
    Settings,
    name_class,
    to_levels,
)
from onnxcustom.bundle.pictures import Preprocessor, Resizing, make_resizing, read_pair

_TIMM_MODES = {"center": "crop", "squash": "stretch", "border": "pad"}
_TIMM_FILTERS = ("bilinear", "bicubic", "lanczos")
_TIMM_DEFAULTS = {
    "input_size": [3, 224, 224], "interpolation": "bicubic", "crop_pct": 0.875,
    "crop_mode": "center", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225],
}  # fmt: skip
_LETTERBOXED_TASKS = ("detect", "segment", "pose", "obb")


@dataclass(frozen=True)
class TimmSettings:
    """timm's ``pretrained_cfg``, as ``resolve_data_config`` and ``create_transform`` read it."""

    stated: Settings
    where = "config.json (pretrained_cfg)"
    fact = "timm_transform"

    def read(self) -> Preprocessor:
        settings = _TIMM_DEFAULTS | {key: x for key, x in self.stated.items() if x}
        found = Preprocessor(mean=settings["mean"], std=settings["std"])
        try:
            return replace(found, resizing=self._read_resizing(settings))
        except (ValueError, TypeError, LookupError) as error:
            return replace(found, unknown_resizing=str(error))

    @staticmethod
    def _read_resizing(settings: Settings) -> Resizing:
        for key, known in ("crop_mode", _TIMM_MODES), ("interpolation", _TIMM_FILTERS):
            if settings[key] not in known:
                raise ValueError(f"it has {key}={settings[key]!r}")
        mode, size = _TIMM_MODES[settings["crop_mode"]], read_pair(settings["input_size"][1:])
        canvas = read_pair([n / settings["crop_pct"] for n in size])
        fields = {"filter": settings["interpolation"], "placement": "even"}
        if mode == "pad" or (mode == "crop" and canvas[0] != canvas[1]):
            fields |= {"rounding": "timm"}
        if mode == "pad":
            fields |= {"fill": to_levels(settings["mean"])}
        return make_resizing(mode, size, canvas, **fields)

    def state_scaling(self, mean: list[float], std: list[float]) -> Settings:
        return {"mean": mean, "std": std}

    def state_resizing(self, wanted: Resizing) -> Iterator[Settings]:
        channels = (self.stated.get("input_size") or [3])[0]
        mode = {ours: theirs for theirs, ours in _TIMM_MODES.items()}[wanted.mode]
        new: Settings = {"input_size": [channels, *wanted.size], "crop_mode": mode}
        new |= {"interpolation": wanted.filter}
        if wanted.size == wanted.canvas:
            new |= {"crop_pct": 1.0}
        elif self.stated.get("test_input_size") == new["input_size"]:
            new |= {"crop_pct": self.stated.get("test_crop_pct") or self.stated.get("crop_pct")}
        # Or else timm's validation would go on with the old size.
        yield new | {
            key: None for key in ("test_input_size", "test_crop_pct") if key in self.stated
        }


@dataclass(frozen=True)
class UltralyticsSettings:
    """The metadata of an export of Ultralytics, of which only ``imgsz`` can be changed."""

    stated: Settings
    task: str
    is_detr: bool
    where = "metadata (task and imgsz)"
    fact = "ultralytics_size"

    def read(self) -> Preprocessor:
        size, found = read_pair(self.stated["imgsz"]), Preprocessor(mean=0, std=1)
        if self.task == "classify":
            mode = "crop" if size[0] == size[1] else "stretch"
            return replace(found, resizing=make_resizing(mode, size, placement="even"))
        if self.task not in _LETTERBOXED_TASKS:
            return replace(found, unknown_resizing=f"it has task={self.task!r}")
        mode = "stretch" if self.is_detr else "pad"
        fields: Settings = {"filter": "linear", "rounding": "ultralytics"}
        return replace(found, resizing=make_resizing(mode, size, **fields))

    def state_scaling(self, mean: list[float], std: list[float]) -> Settings:
        return {}

    def state_resizing(self, wanted: Resizing) -> Iterator[Settings]:
        yield {"imgsz": list(wanted.size)}


@dataclass(frozen=True)
class UsualSettings:
    """What is usual for a model that came with no configuration, so that none can be changed."""

    usual: Preprocessor
    stated: Settings = field(default_factory=dict)
    where = fact = ""

    def read(self) -> Preprocessor:
        return self.usual

    def state_scaling(self, mean: list[float], std: list[float]) -> Settings:
        return {}

    def state_resizing(self, wanted: Resizing) -> Iterator[Settings]:
        yield from ()


Preprocessing = ImageProcessorSettings | TimmSettings | UltralyticsSettings | UsualSettings


def find_preprocessing(bundle: Bundle) -> Preprocessing | None:
    """Find the settings that the model's own library prepares its pictures by."""
    config = bundle.config
    if (file := config.image_processor) is not None:
        kind = name_class(file, config.get("model_type"))
        if kind not in ("TimmWrapper", "timm_wrapper") or config.timm_transform is None:
            return ImageProcessorSettings(file, kind)
    if (file := config.timm_transform) is not None:
        return TimmSettings(file)
    if (task := config.ultralytics_task) and (size := config.ultralytics_size):
        is_detr = "rtdetr" in config.ultralytics_model.lower().replace("-", "")
        return UltralyticsSettings({"imgsz": size}, task, is_detr)
    return None


def change(settings: Preprocessing, changes: Settings) -> Preprocessing:
    """Return the settings with some of their keys set."""
    return replace(settings, stated=settings.stated | changes)


def write_preprocessing(bundle: Bundle, settings: Preprocessing) -> Bundle:
    """Put the settings back where they were found."""
    stated: Any = settings.stated
    value = stated["imgsz"] if isinstance(settings, UltralyticsSettings) else stated
    return bundle.with_config(**{settings.fact: value})
