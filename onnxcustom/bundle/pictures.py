"""How pictures are resized and scaled for a model, in terms that every library's steps fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxcustom.graph.resampling import FILTERS

Pair = tuple[int, int]
Whole = Callable[[Any], Any]
"""Drops a float64's fraction, or turns a truth value into 0 or 1. It gives a float64."""
GREY = 114
_YOLOS_PATCH = 16


def _round_to_even(x: Any, whole: Whole) -> Any:
    up = whole(x + 0.5)
    return up - (1 - whole(up < x + 0.5)) * (up - 2 * whole(up / 2))


def _choose(flag: Any, a: Any, b: Any) -> Any:
    return flag * a + (1 - flag) * b


_ROUNDINGS: dict[str, Callable[[Any, Any, Any, Whole], Any]] = {
    "down": lambda n, new, old, whole: whole(n * new / old),
    "yolos": lambda n, new, old, whole: whole(n * new / old),
    "max_height": lambda n, new, old, whole: whole(n * (new / old)),
    "sam": lambda n, new, old, whole: whole(n * (new / old) + 0.5),
    "timm": lambda n, new, old, whole: _round_to_even(n / (old / new), whole),
    "ultralytics": lambda n, new, old, whole: _round_to_even(n * (new / old), whole),
}
"""What a side of n pixels becomes when another goes from old to new. Each keeps its library's order
of operations, since a side that is one pixel longer shifts the whole picture."""


@dataclass(frozen=True)
class Resizing:
    """How the pictures of one input are brought to the model's size.

    A picture is resized to the canvas, and then cut or padded to the size. The model's own nodes do
    that, and so does the reading of files, which must agree.
    """

    input: str
    size: Pair
    """The height and the width."""
    canvas: Pair
    keep_aspect: bool
    """Whether a picture keeps its proportions, in place of being stretched to the canvas."""
    filter: str
    fit: str = "crop"
    """With `keep_aspect`: "crop" covers the canvas, and "pad" stays inside it. "free" covers it and
    cuts nothing off, so that the model's size follows the picture's. "line" takes the height, and
    pads to at least the width."""
    placement: str = "centre"
    """Or "corner", the top left; or "even", the centre as torchvision rounds an odd cut."""
    fill: tuple[int, ...] = (GREY,)
    """The level of the padding, or one for each channel."""
    rounding: str = "down"
    longest: int | None = None
    """The limit on the longer side of a "free" picture, or the width that a line is squeezed to."""
    multiple: int = 1
    """The sides of a "free" picture grow to a multiple of this."""
    ready: Pair | None = None
    """The shape that the nodes take without resampling, and files are brought to. None: `size`."""

    @property
    def mode(self) -> str:
        return self.fit if self.keep_aspect else "stretch"

    @property
    def is_open_line(self) -> bool:
        """Whether a line may be wider than `size`."""
        return self.mode == "line" and not self.longest

    def size_of(self, height: int, width: int) -> Pair:
        """Return the size that the model is given a picture in, unless that is "free"."""
        if self.mode != "line":
            return self.size
        return self.size[0], max(self.size[1], self.lay_out(height, width)[1][0])

    def locate(self, height: int, width: int) -> tuple[tuple[float, float], Pair]:
        """Return the scales and the offsets of a picture in what the model is given, as (y, x).

        The point p of the picture lands at ``p * scale + offset``. An offset is negative if the
        picture is cropped.
        """
        (tall, top), (wide, left) = self.lay_out(height, width)
        return (tall / height, wide / width), (top, left)

    def lay_out(self, height: Any, width: Any, whole: Whole = int) -> list[tuple[Any, Any]]:
        """Compute the length and the offset of a resized picture along each axis.

        It is only arithmetic, so that the same lines serve numbers and the values of a graph.
        """
        if whole is int and self.mode != "free" and (height, width) == (self.ready or self.size):
            lengths = [height, width]
        elif not self.keep_aspect:
            lengths = [whole(0 * height + n) for n in self.canvas]
        else:
            lengths = [n + whole(n < 1) for n in self._scale(height, width, whole)]
        return [(n, -self._cut(n - kept, whole)) for n, kept in zip(lengths, self.size)]

    def _scale(self, height: Any, width: Any, whole: Whole) -> list[Any]:
        tall, wide = self.canvas
        if self.fit == "line":  # PaddleOCR rounds a line up only if it is then padded
            exact = _choose(whole(abs(height - tall) < 1), width, tall * (width / height))
            length = whole(exact) + whole(whole(exact) < exact) * whole(exact < wide)
            length = _choose(whole(wide < length), wide, length) if self.longest else length
            return [0 * height + tall, length]
        ratios = tall / height, wide / width
        by_height = whole(ratios[0] < ratios[1] if self.fit == "pad" else ratios[1] < ratios[0])
        new, old = _choose(by_height, tall, wide), _choose(by_height, height, width)
        lengths = [_ROUNDINGS[self.rounding](n, new, old, whole) for n in (height, width)]
        if self.longest:
            long = height + width - old
            short = self.longest * old / long
            is_over, rounded = whole(self.longest < long / old * new), _round_to_even(short, whole)
            stays = whole(abs(rounded - old) < 1)
            if self.rounding == "yolos":
                stays = stays * (1 - whole(width < height))
            long = _choose(stays, long, whole(short * long / old))
            limited = _choose(by_height, rounded, long), _choose(by_height, long, rounded)
            lengths = [_choose(is_over, *pair) for pair in zip(limited, lengths)]
        if self.rounding == "yolos":
            return [whole(n / _YOLOS_PATCH) * _YOLOS_PATCH for n in lengths]
        return [whole((n + (self.multiple - 1)) / self.multiple) * self.multiple for n in lengths]

    def _cut(self, excess: Any, whole: Whole) -> Any:
        if self.placement == "corner" or self.mode == "free":
            return 0 * excess
        half = whole(excess / 2)
        return (
            half + whole(excess - 4 * whole(excess / 4) > 2) if self.placement == "even" else half
        )


@dataclass(frozen=True)
class Preprocessor:
    """What a library does to pictures, as far as its configuration is understood."""

    resizing: Resizing | None = None
    mean: Any = None
    """On the scale from 0 to 1, as `std` is."""
    std: Any = None
    is_bgr: bool = False
    unknown_resizing: str = ""
    """Why the library's resizing cannot be followed."""
    unknown_scaling: str = ""


def make_resizing(mode: str, size: Pair, canvas: Pair | None = None, **fields: Any) -> Resizing:
    """Make the resizing of a mode, for an input that is yet to be named."""
    canvas = canvas or size
    if canvas[0] < size[0] or canvas[1] < size[1]:
        raise ValueError(f"it resizes to {canvas}, which is less than its crop or padding, {size}")
    fields = {"filter": "bilinear", "fit": "crop" if mode == "stretch" else mode} | fields
    return Resizing("", size, canvas, mode != "stretch", ready=canvas, **fields)


def read_pair(sides: Any) -> Pair:
    """Read a height and a width, or one number for both."""
    if np.shape(sides) not in ((), (1,), (2,)) or np.asarray(sides).dtype.kind not in "iuf":
        raise ValueError(f"a size is {sides!r}")
    height, width = map(int, np.broadcast_to(sides, 2))
    if min(height, width) < 1:
        raise ValueError(f"a size is {sides!r}")
    return height, width


def read_resizing(stored: dict[str, Any] | None) -> Resizing | None:
    if stored is None:
        return None
    found = Resizing(**stored)
    size, canvas, fill = read_pair(found.size), read_pair(found.canvas), tuple(map(int, found.fill))
    ready = None if found.ready is None else read_pair(found.ready)
    if not (
        found.filter in FILTERS
        and found.rounding in _ROUNDINGS
        and found.fit in ("crop", "pad", "free", "line")
        and found.placement in ("centre", "even", "corner")
        and np.less_equal(size, canvas).all()
        and ready in (None, canvas)
        and all(0 <= level <= 255 for level in fill)
    ):
        raise ValueError(stored)
    return replace(found, size=size, canvas=canvas, fill=fill, ready=ready)
