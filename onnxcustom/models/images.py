"""A model that takes raw pictures."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.loading import ModelLike
from onnxcustom.bundle.pictures import Pair, Preprocessor, Resizing, make_resizing
from onnxcustom.bundle.preprocessing import (
    Preprocessing,
    UsualSettings,
    change,
    find_preprocessing,
    write_preprocessing,
)
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.pictures import RESIZED, resizing_of
from onnxcustom.frontend.tracing import declared_inputs
from onnxcustom.graph import Value, constant, op, placeholder
from onnxcustom.graph.control import branch
from onnxcustom.graph.export import to_model
from onnxcustom.graph.resampling import centres, resampled
from onnxcustom.graph.tensors import cast, transpose
from onnxcustom.graph.types import Dim, Type, widened
from onnxcustom.messages import brief
from onnxcustom.models.graph_surgery import prepend
from onnxcustom.models.interface import GIVEN, note_input
from onnxcustom.models.recipe import Problem, Recipe, bundle_of
from onnxcustom.passes.augmentation import KINDS

logger = logging.getLogger("onnxcustom")
_CONFIG = "preprocessor_config.json"
_CHANNELS = (1, 3, 4)
_MODES = ("auto", "stretch", "crop", "pad")
_LARGEST_STD = 16
"""A larger one was meant for pixels from 0 to 255."""


@dataclass(repr=False, eq=False)
class Images(Recipe):
    """A model that takes raw pictures, and resizes, scales and lays them out itself.

    X is then the paths of files, of any size and mode, or uint8 pictures with the channels last.
    Files are read a batch at a time, with Pillow (``pip install onnxcustom[images]``). The export
    takes ``uint8[rows, height, width, channels]`` of any height and width.

    Parameters
    ----------
    model : ModelProto, bytes, path, fitted learner or recipe
        The pretrained model, in opset 9 or later. It is never changed.
    size : int or (int, int), optional
        The height and the width that the model is given. By default they are those of its input,
        or else of the ``preprocessor_config.json`` that came with it.
    mean, std : float or one for each channel, optional
        The model is given ``(pixels / 255 - mean) / std``. By default they are those of its
        ``preprocessor_config.json``, or else 0 and 1. They are not trained.
    augment : bool, str or list of str, optional
        Random changes to each picture in each step of ``fit``: ``"flip"`` mirrors it from left to
        right, ``"vertical_flip"`` from top to bottom, ``"crop"`` enlarges a window of it,
        ``"scale"`` and ``"shift"`` move it on grey, and ``"colour"`` changes its brightness and
        saturation. True is ``["flip", "crop"]``. They follow from the estimator's
        ``random_state``. None is False, but `OnnxDetector` and `OnnxSegmenter` choose their own.
    resize : {"auto", "stretch", "crop", "pad"}, default="auto"
        How a picture of other proportions gets to `size`. "crop" keeps its middle, and "pad"
        letterboxes it: it is centred on grey, unless the configuration pads in its own way. "auto"
        follows the configuration that came with the model, or else stretches.

    Examples
    --------
    >>> import numpy as np
    >>> import onnx.parser
    >>> from onnxcustom import Head, Images, OnnxClassifier
    >>> colours = onnx.parser.parse_model('''
    ...     <ir_version: 10, opset_import: ["": 17]>
    ...     g (float[N, 3, 8, 8] x) => (float[N, 3, 1, 1] y) { y = GlobalAveragePool(x) }''')
    >>> red, blue = (np.full((30, 40, 3), c, np.uint8) for c in ([255, 0, 0], [0, 0, 255]))
    >>> model = Head(Images(colours, mean=0.5, std=0.25, augment=True))
    >>> learner = OnnxClassifier(model, learning_rate=0.1, max_iter=50, tol=None, random_state=0)
    >>> learner.fit([red, blue], ["red", "blue"]).predict([blue[:5, :9]]).tolist()
    ['blue']
    """

    model: Recipe | ModelLike
    size: int | Sequence[int] | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    augment: bool | str | Sequence[str] | None = None
    resize: str = "auto"

    def build(self, problem: Problem) -> Bundle:
        kinds = _kinds(self.augment)
        if not isinstance(self.resize, str) or self.resize not in _MODES:
            raise ValueError(f"Images: resize must be one of {list(_MODES)}, not {self.resize!r}.")
        bundle = bundle_of(self.model, problem)
        if (resizing := resizing_of(bundle)) is not None:
            if self.resize != "auto" or any(
                x is not None for x in (self.size, self.mean, self.std)
            ):
                raise ValueError(
                    "Images: the model takes raw pictures already. Leave out size, mean, std and "
                    "resize."
                )
            return _with_augment(bundle, kinds, resizing)
        slot, found = Slot.of(bundle.structure()), find_preprocessing(bundle)
        if found is None and (usual := problem.usual_preprocessing(bundle)) is not None:
            found = UsualSettings(usual)
        config = found.read() if found else Preprocessor()
        self._check_understood(slot, config, found.where if found else "")
        mean, std = self._scaling(slot, config)
        settings = found and (found if slot.dtype == np.uint8 else _state_scaling(found, mean, std))
        is_partial = config.resizing is not None and config.resizing.mode in ("crop", "free")
        stretches = problem.pictures == "whole" and is_partial and self.resize == "auto"
        recipe = replace(self, resize="stretch") if stretches else self
        resizing, settings = recipe._resizing(slot, settings)
        if resizing.mode == "pad" and len(resizing.fill) not in (1, len(mean)):
            resizing = replace(resizing, fill=resizing.fill[:1])
        if resizing.mode == "line":
            resizing = replace(resizing, fill=tuple(np.rint(255 * mean).astype(int).tolist()))
        resizing = replace(resizing, input=slot.name)
        if settings and settings != found:
            bundle = write_preprocessing(bundle, settings)
        pixels = placeholder(np.uint8, [slot.rows, "picture_height", "picture_width", len(mean)])
        x = resized = _resized(transpose(pixels, [0, 3, 1, 2]), resizing)
        names = {}
        if slot.dtype != np.uint8:
            x = cast(x, widened(slot.dtype))
            mean, std = (constant(array.reshape(-1, 1, 1), x.dtype) for array in (mean, std))
            scaled, names = (x / 255 - mean) / std, {"images.mean": mean, "images.std": std}
            x = scaled * _is_written(x, resizing) if resizing.mode == "line" else scaled
        x = op.Gather(x, [2, 1, 0], axis=1) if config.is_bgr else x
        x = cast(transpose(x, [0, 2, 3, 1]) if slot.channels_last else x, slot.dtype)
        front = to_model({slot.name: pixels}, {RESIZED: resized, GIVEN: x}, names=names)
        bundle = prepend(note_input(bundle, slot.name), front, "images")
        return _with_augment(bundle, kinds, resizing).with_config(resizing=resizing)

    def _check_understood(self, slot: Slot, config: Preprocessor, where: str) -> None:
        """Refuse a configuration that cannot be followed, unless the arguments take its place."""
        reasons, mends = [], []
        if config.unknown_resizing and self.resize == "auto":
            reasons += [config.unknown_resizing]
            mends += ['resize ("stretch", "crop" or "pad")']
            if self.size is None and not all(isinstance(n, int) for n in slot.sides):
                mends += ["size"]
        is_scaled = slot.dtype == np.uint8 or (self.mean is not None and self.std is not None)
        if config.unknown_scaling and not is_scaled:
            reasons += [config.unknown_scaling]
            mends += ["mean and std"]
        if reasons:
            raise ValueError(
                f"Images: the model's {where} cannot be followed: "
                f"{brief('; '.join(dict.fromkeys(reasons)))}. Pass {', '.join(mends)}."
            )

    def _resizing(
        self, slot: Slot, settings: Preprocessing | None
    ) -> tuple[Resizing, Preprocessing | None]:
        """Choose the resizing, and make the library's settings say it, if they can."""
        own = settings.read().resizing if settings else None
        is_open = self.size is None and not any(isinstance(n, int) for n in slot.sides)
        if own and own.mode == "free" and is_open and self.resize == "auto":
            return own, settings
        size = self._size(slot, own.size if own else None)
        own_mode = "stretch" if own is None else "pad" if own.mode == "free" else own.mode
        mode = own_mode if self.resize == "auto" else self.resize
        if own and (own.mode, own.size) == (mode, size):
            return own, settings
        kind = own.filter if own else "bilinear"
        if own and own.mode == mode:  # its crop holds, in proportion
            tall, wide = (n * all_ // kept for n, all_, kept in zip(size, own.canvas, own.size))
            wanted = replace(own, size=size, canvas=(tall, wide), ready=(tall, wide))
        else:
            rounding = "ultralytics" if mode == "pad" else "down"
            wanted = make_resizing(mode, size, filter=kind, rounding=rounding)
        if settings is None or (mode == "pad" and own_mode != "pad"):
            return wanted, settings
        # What the library makes of the new settings is taken, so that it agrees to the pixel.
        for changes in settings.state_resizing(wanted):
            said = (new := change(settings, changes)).read().resizing
            modes = _MODES if self.resize == "auto" else [mode]
            if said and said.size == size and said.mode in modes:
                return said, new
        return wanted, settings

    def _size(self, slot: Slot, told: Pair | None) -> Pair:
        wanted = told or (None, None)
        if self.size is not None:
            given = np.asarray(self.size, object)
            if given.shape not in ((), (2,)) or not all(map(_is_count, given.flat)):
                raise ValueError(
                    f"Images: size must be one number or (height, width), not {self.size!r}."
                )
            wanted = tuple(map(int, np.broadcast_to(given, 2)))  # type: ignore[assignment]
        height, width = (d if isinstance(d, int) else n for d, n in zip(slot.sides, wanted))
        if height is None or width is None:
            raise ValueError(
                f"Images: the model's input {slot.name!r} has no fixed height and width, and no "
                f"{_CONFIG} tells them. Pass size=, such as size=224."
            )
        if self.size is not None and (height, width) != wanted:
            raise ValueError(
                f"Images: size is {self.size!r}, but the model only takes pictures of {height} by "
                f"{width}. Leave out size, or export it with a dynamic height and width."
            )
        return height, width

    def _scaling(self, slot: Slot, config: Preprocessor) -> tuple[Any, Any]:
        """Choose the mean and the std of each channel."""
        if slot.dtype == np.uint8:
            if self.mean is not None or self.std is not None:
                raise ValueError(
                    f"Images: the model's input {slot.name!r} is uint8, so it scales the pixels "
                    "itself. Leave out mean and std."
                )
            config = Preprocessor(mean=0, std=1)
        mean = config.mean if self.mean is None else self.mean
        std = config.std if self.std is None else self.std
        if mean is None and std is None:
            logger.warning(
                "Images: no %s came with the model, so its pixels only go from 0 to 1. If it was "
                "trained on normalised ones, pass mean and std; otherwise mean=0.",
                _CONFIG,
            )
        mean = _numbers("mean", 0 if mean is None else mean)
        std = _numbers("std", 1 if std is None else std)
        if (std <= 0).any():
            raise ValueError(f"Images: std must be positive, not {std.tolist()}.")
        if mean.max() > 1 or std.max() > _LARGEST_STD:
            raise ValueError(
                f"Images: mean and std are {mean.tolist()} and {std.tolist()}, but they are on the "
                "scale from 0 to 1. Divide them by 255."
            )
        channels = slot.channels or max((a.size for a in (mean, std) if a.ndim), default=3)
        if channels not in _CHANNELS or not {mean.size, std.size} <= {1, channels}:
            raise ValueError(
                f"Images: mean and std need one number, or one for each of the model's channels; "
                f"but they are {mean.tolist()} and {std.tolist()}, and it takes {slot.known}."
            )
        return np.broadcast_to(mean, channels), np.broadcast_to(std, channels)


def with_images(model: Any, augment: Sequence[str]) -> Recipe:
    """Return a model or recipe that has an `Images`, with this `augment` unless it has its own."""
    if isinstance(model, Images):
        return replace(model, augment=augment) if model.augment is None else model
    if not (isinstance(model, Recipe) and hasattr(model, "model")):
        return Images(model, augment=augment)
    outer: Any = copy(model)
    outer.model = with_images(model.model, augment)
    return outer


def unserved(bundle: Bundle) -> str | None:
    """Name what the nodes of `Images` do, and the model's configuration does not state.

    None if the library that reads it would give the network the same, or if there is no such
    configuration. Ask before the image processor is switched off.
    """
    resizing, settings = resizing_of(bundle), find_preprocessing(bundle)
    if resizing is None or settings is None:
        return None
    said, missing = settings.read(), []
    if why := said.unknown_resizing or said.unknown_scaling:
        return f"the model's {settings.where} is not understood: {why}"
    if said.resizing != replace(resizing, input=""):
        missing += [f"resize={resizing.mode!r} to size={resizing.size}"]
    mean, std = (bundle.arrays.get(f"images.{name}") for name in ("mean", "std"))
    if mean is not None and std is not None and not _says_scaling(said, mean, std):
        shown = [np.ravel(x).astype(float).round(4).tolist() for x in (mean, std)]
        missing += [f"mean={shown[0]} and std={shown[1]}"]
    return f"the model's {settings.where} cannot state {', or '.join(missing)}" if missing else None


def _says_scaling(said: Preprocessor, mean: np.ndarray, std: np.ndarray) -> bool:
    is_said = not said.unknown_scaling and said.mean is not None and said.std is not None
    return is_said and all(
        np.size(theirs) in (1, ours.size) and np.allclose(np.ravel(theirs), np.ravel(ours))
        for theirs, ours in ((said.mean, mean), (said.std, std))
    )


def _state_scaling(settings: Preprocessing, mean: np.ndarray, std: np.ndarray) -> Preprocessing:
    """Make the library's settings say a mean and a std, if they can."""
    new = change(settings, settings.state_scaling(mean.tolist(), std.tolist()))
    return next((x for x in (settings, new) if _says_scaling(x.read(), mean, std)), settings)


def _with_augment(bundle: Bundle, kinds: tuple[str, ...], resizing: Resizing) -> Bundle:
    if kinds and (resizing.mode == "free" or resizing.is_open_line):
        raise ValueError(
            "Images: augment needs pictures of one size, but the model's image processor keeps "
            'the proportions of each. Pass resize="pad" or "stretch".'
        )
    return replace(bundle, augment=kinds)


@dataclass(frozen=True)
class Slot:
    """The input in which a model takes its pictures."""

    name: str
    known: Type
    dtype: np.dtype[Any]
    rows: Dim | None
    sides: Sequence[Dim | None]
    channels: int | None
    channels_last: bool

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Slot:
        types = declared_inputs(model)
        names = [k for k, known in types.items() if known.shape is None or len(known.shape) == 4]
        names = [name for name in names if name == "pixel_values"] or names
        if len(names) != 1:
            raise UnsupportedModelError(
                f"Images: the model needs one input with four axes, for the pictures, but it has "
                f"{brief(str(types))}."
            )
        known = types[names[0]]
        rows, *dims = known.shape or [None] * 4
        is_first, is_last = (d in _CHANNELS or "channel" in str(d).lower() for d in dims[::2])
        channels_last = is_last and not is_first
        channels = dims.pop(2 if channels_last else 0)
        count = channels if isinstance(channels, int) else None
        if count not in (None, *_CHANNELS):
            raise UnsupportedModelError(
                f"Images: the model's input {names[0]!r} is {known}, but pictures have 1, 3 or 4 "
                "channels, on axis 1 or on the last. Pass such data as it is, without Images."
            )
        if known.dtype is None or not (known.is_float or known.dtype == np.uint8):
            raise UnsupportedModelError(
                f"Images: the model's input {names[0]!r} is {known}, not floats or uint8."
            )
        return cls(names[0], known, known.dtype, rows, dims, count, channels_last)


def _resized(x: Value, resizing: Resizing) -> Value:
    """Resize uint8 pictures with the channels first to the model's size."""
    sides = [op.Gather(op.Shape(x), [axis]) for axis in (2, 3)]

    def resize() -> list[Value]:
        height, width = (cast(side, np.float64) for side in sides)
        layout = resizing.lay_out(height, width, lambda n: cast(cast(n, np.int64), np.float64))
        y, inside = cast(x, np.float32), []
        for i in (1, 0):  # the width first, as files are resized
            length, offset = (cast(n, np.float32) for n in layout[i])
            count = cast(length, np.int64) if resizing.mode == "free" else resizing.size[i]
            if i and resizing.is_open_line:
                count = cast(op.Max(length, resizing.size[i]), np.int64)
            new = op.Reshape(centres(count), [-1, 1]) - offset
            step = cast(sides[i], np.float32) / length
            y = resampled(y, i - 2, new * step, step, resizing.filter)
            inside.append((new > 0) & (new < length))
        if resizing.mode in ("pad", "line"):
            fill = constant(np.reshape(resizing.fill, (-1, 1, 1)), np.float32)
            y = op.Where(op.Reshape(inside[0], [1, -1]) & inside[1], y, fill)
        return [cast(y, np.uint8)]

    def cut() -> list[Value]:
        y = op.Reshape(x, [0, 0, *resizing.canvas])
        for i, (length, offset) in enumerate(resizing.lay_out(*resizing.canvas)):
            if length != resizing.size[i]:
                y = op.Gather(y, np.arange(resizing.size[i]) - offset, axis=2 + i)
        return [y]

    if resizing.mode == "free":
        return resize()[0]
    is_tall = op.Equal(sides[0], resizing.canvas[0])
    if resizing.is_open_line:
        fits = is_tall & (sides[1] > resizing.size[1] - 1)
        return branch(fits, lambda: [op.Identity(x)], resize, "resize")[0]
    return branch(is_tall & op.Equal(sides[1], resizing.canvas[1]), cut, resize, "resize")[0]


def _is_written(x: Value, resizing: Resizing) -> Value:
    """Mask the columns that are all padding. No level is scaled to exactly 0, which those are."""
    ink = abs(cast(x, np.float32) - constant(np.reshape(resizing.fill, (-1, 1, 1)), np.float32))
    return cast(op.MaxPool(ink, kernel_shape=[resizing.size[0], 1]) > 0, x.dtype)


def _kinds(augment: Any) -> tuple[str, ...]:
    if augment is None or isinstance(augment, bool | np.bool_):
        return ("flip", "crop") if augment else ()
    listed = list(augment) if isinstance(augment, list | tuple | set) else [augment]
    if not all(isinstance(kind, str) and kind in KINDS for kind in listed):
        raise ValueError(
            f"Images: augment must be True or any of {list(KINDS)}, not {brief(repr(augment), 80)}."
        )
    return tuple(kind for kind in KINDS if kind in listed)


def _is_count(number: Any) -> bool:
    return isinstance(number, int | np.integer) and not isinstance(number, bool) and int(number) > 0


def _numbers(name: str, given: Any) -> np.ndarray:
    try:
        array = np.asarray(given, float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if not array.size or not np.isfinite(array).all():
        raise ValueError(
            f"Images: {name} must be a number or one per channel, not {brief(repr(given), 80)}."
        )
    return array.ravel() if array.ndim else array
