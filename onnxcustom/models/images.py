"""A model that takes raw pictures."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.loading import ModelLike
from onnxcustom.bundle.pictures import Preprocessor, Resizing
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.pictures import RESIZED, resizing_of
from onnxcustom.frontend.tracing import declared_inputs
from onnxcustom.graph import Value, constant, op, placeholder
from onnxcustom.graph.control import branch
from onnxcustom.graph.export import to_model
from onnxcustom.graph.resampling import resampled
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
        right, ``"vertical_flip"`` from top to bottom, and ``"crop"`` enlarges a window of it. True
        is ``["flip", "crop"]``. They follow from the estimator's ``random_state``.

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

    def build(self, problem: Problem) -> Bundle:
        kinds = _kinds(self.augment)
        bundle = bundle_of(self.model, problem)
        if resizing_of(bundle) is not None:
            if any(setting is not None for setting in (self.size, self.mean, self.std)):
                raise ValueError(
                    "Images: the model takes raw pictures already. Leave out size, mean and std."
                )
            return replace(bundle, augment=kinds)
        slot, processor = _Slot.of(bundle.structure()), bundle.config.image_processor
        config = processor or bundle.config.timm_transform or Preprocessor()
        resizing = self._resizing(slot, config)
        mean, std = self._scaling(slot, config)
        pixels = placeholder(np.uint8, [slot.rows, "picture_height", "picture_width", len(mean)])
        x = resized = _resized(transpose(pixels, [0, 3, 1, 2]), resizing)
        names = {}
        if slot.dtype != np.uint8:
            x = cast(x, widened(slot.dtype))
            mean, std = (constant(array.reshape(-1, 1, 1), x.dtype) for array in (mean, std))
            x, names = (x / 255 - mean) / std, {"images.mean": mean, "images.std": std}
        x = op.Gather(x, [2, 1, 0], axis=1) if config.is_bgr else x
        x = cast(transpose(x, [0, 2, 3, 1]) if slot.channels_last else x, slot.dtype)
        front = to_model({slot.name: pixels}, {RESIZED: resized, GIVEN: x}, names=names)
        bundle = replace(prepend(note_input(bundle, slot.name), front, "images"), augment=kinds)
        return bundle.with_config(resizing=resizing)

    def _resizing(self, slot: _Slot, config: Preprocessor) -> Resizing:
        """Choose the resizing. The configuration's crop holds, even where the size is another."""
        wanted = config.size or (None, None)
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
        size = canvas = height, width
        if config.size and config.canvas:
            sides = zip(size, config.canvas, config.size)
            tall, wide = (max(n, n * whole // kept) for n, whole, kept in sides)
            canvas = tall, wide
        return Resizing(slot.name, size, canvas, config.keep_aspect, config.filter)

    def _scaling(self, slot: _Slot, config: Preprocessor) -> tuple[Any, Any]:
        """Choose the mean and the std of each channel."""
        if slot.dtype == np.uint8:
            if self.mean is not None or self.std is not None:
                raise ValueError(
                    f"Images: the model's input {slot.name!r} is uint8, so it scales the pixels "
                    "itself. Leave out mean and std."
                )
            config = Preprocessor(mean=0, std=1)
        if config.unknown_scaling and (self.mean is None or self.std is None):
            raise ValueError(
                f"Images: the scaling in the model's {_CONFIG} is not understood: "
                f"{config.unknown_scaling}. Pass mean and std."
            )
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


@dataclass(frozen=True)
class _Slot:
    """The input in which a model takes its pictures."""

    name: str
    known: Type
    dtype: np.dtype[Any]
    rows: Dim | None
    sides: Sequence[Dim | None]
    channels: int | None
    channels_last: bool

    @classmethod
    def of(cls, model: onnx.ModelProto) -> _Slot:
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
        y = cast(x, np.float32)
        for i in (1, 0):  # the width first, as files are resized
            length = constant([resizing.canvas[i]], np.float32)
            if resizing.keep_aspect:
                in_proportion = sides[i] * resizing.canvas[1 - i] / sides[1 - i]
                length = op.Max(length, cast(in_proportion, np.float32))
            step = cast(sides[i], np.float32) / length
            start = op.Floor((length - resizing.size[i]) / 2) * step
            y = resampled(y, i - 2, resizing.size[i], start, step, resizing.filter)
        return [cast(y, np.uint8)]

    fits = op.Equal(sides[0], resizing.size[0]) & op.Equal(sides[1], resizing.size[1])
    return branch(fits, lambda: [op.Reshape(x, [0, 0, *resizing.size])], resize, "resize")[0]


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
