"""The geometry of a sliding window, which convolutions and pools share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.padding import pad
from onnxcustom.graph.tensors import Size, arange, divided, reshape, sizes, vector


@dataclass(frozen=True)
class Axis:
    """How a window slides along one axis of an image."""

    length: Size
    stops: Size
    """How many places the window stops at."""
    kernel: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    """The padding. It is negative where the image is cropped."""

    @property
    def span(self) -> Size:
        """The length that the window covers."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def reach(self) -> Size:
        """The length that all its stops cover."""
        return (self.stops - 1) * self.stride + self.span

    @property
    def overhang(self) -> Size:
        """How far the last stop ends beyond the image; negative if it ends short."""
        return self.reach - self.before - self.length

    def positions(self, i: int, rank: int) -> Value:
        """Where each tap lies at each stop, on the `i`-th of `rank` axes of taps and of stops."""
        taps, stops = along(i, 2 * rank, self.kernel), along(rank + i, 2 * rank, self.stops)
        return taps * self.dilation + stops * self.stride

    def taps_inside(self, i: int, rank: int) -> Value:
        """Count the taps that lie on the image at each stop, along the `i`-th of `rank` axes."""
        margins = self.before - along(i, rank, self.stops) * self.stride
        count = self._taps_within(margins + self.length) - self._taps_within(margins)
        assert isinstance(count, Value)
        return count

    def clipped(self) -> Axis:
        """Drop the taps at either end that lie on the image at no stop."""
        end = self._taps_within(self.before + self.length)
        first = smaller(self._taps_within(self.before - (self.stops - 1) * self.stride), end - 1)
        return replace(self, kernel=end - first, before=self.before - first * self.dilation)

    def _taps_within(self, distance: Size) -> Size:
        """Count the taps that are less than a distance from the window's start."""
        rounded_up = divided(_at_least_zero(distance) + (self.dilation - 1), self.dilation)
        return smaller(rounded_up, self.kernel)


Window = Sequence[Axis]


def is_same(node: Node) -> bool:
    return node["auto_pad"] in ("SAME_UPPER", "SAME_LOWER")


def is_dilated(node: Node) -> bool:
    return any(dilation > 1 for dilation in node["dilations"] or ())


def window_of(
    node: Node, lengths: Sequence[Size], stops: Sequence[Size], kernel: Sequence[Size]
) -> Window:
    """The window of a node, with automatic padding worked out."""
    rank = len(lengths)
    strides, dilations = node["strides"] or [1] * rank, node["dilations"] or [1] * rank
    pads, extras = node["pads"] or [0] * 2 * rank, node["output_padding"] or [0] * rank
    window = []
    for i, geometry in enumerate(zip(lengths, stops, kernel, strides, dilations)):
        before, after = pads[i], pads[rank + i]
        if is_same(node) or node["output_shape"]:
            needed = _at_least_zero(Axis(*geometry, 0, 0).overhang + extras[i])
            before = divided(needed if node["auto_pad"] == "SAME_UPPER" else needed + 1, 2)
            after = needed - before
        window.append(Axis(*geometry, before, after))
    return window


def _at_least_zero(n: Size) -> Size:
    return max(n, 0) if isinstance(n, int) else op.Max(n, 0)


def smaller(m: Size, n: Size) -> Size:
    """Return the smaller of two sizes."""
    return min(m, n) if isinstance(m, int) and isinstance(n, int) else op.Min(m, n)


def numbers(items: Sequence[Size]) -> list[int] | None:
    """The sizes as an attribute takes them, or None unless all are known and none is negative."""
    known = [n for n in items if isinstance(n, int) and n >= 0]
    return known if len(known) == len(items) else None


def _padded(x: Value, before: Sequence[Size], after: Sequence[Size], first_axis: int) -> Value:
    """`x` with zeros round consecutive axes. Negative amounts crop."""
    if not any(isinstance(n, Value) or n for n in (*before, *after)):
        return x
    return pad(x, vector(*before, *after), [first_axis + i for i in range(len(before))])


def to_reach(image: Value, window: Window, first_axis: int = 2) -> Value:
    """An image, padded or cropped to just what the window covers."""
    return _padded(image, [a.before for a in window], [a.overhang for a in window], first_axis)


def from_reach(covered: Value, window: Window) -> Value:
    """The transpose of `to_reach`."""
    return _padded(covered, [-a.before for a in window], [-a.overhang for a in window], 2)


def patches(image: Value, window: Window, first_axis: int) -> Value:
    """What the window sees: the image's axes give way to two, for the taps and for the stops."""
    rank, shape = len(window), sizes(image)
    covered = to_reach(image, window, first_axis)
    flat = reshape(covered, *shape[:first_axis], -1, *shape[first_axis + rank :])
    if all(axis.kernel == axis.stride == 1 for axis in window):
        return op.Unsqueeze(flat, [first_axis])
    positions: Size = 0
    for i, axis in enumerate(window):
        positions = positions * axis.reach + axis.positions(i, rank)
    assert isinstance(positions, Value)
    positions = reshape(positions, math.prod(axis.kernel for axis in window), -1)
    return op.Gather(flat, positions, axis=first_axis)


def along(axis: int, rank: int, count: Size) -> Value:
    """The numbers below `count`, along one of `rank` axes."""
    return reshape(arange(count), *[-1 if i == axis else 1 for i in range(rank)])
