"""Sliding windows as tables of pixel numbers, by which Gather moves an image's pixels.

An image here is a matrix with a row for each pixel. The number after the last stands for zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value, values_of
from onnxcustom.graph.tensors import reshape, size, total, vector
from onnxcustom.passes.images.layout import dimensions, is_image

COPY = 12
"""Writing an element to memory takes about as long as this many multiplications in a product."""


@dataclass(frozen=True)
class Slide:
    """How a window slides along one axis, whose sizes are all known."""

    length: int
    stops: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    """The padding. It is negative where the image is cropped."""

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last stop ends beyond the image; negative if it ends short."""
        return (self.stops - 1) * self.stride + self.span - self.before - self.length

    def places(self) -> np.ndarray:
        """Where each tap lies at each stop."""
        taps, stops = np.ogrid[: self.kernel, : self.stops]
        return taps * self.dilation + stops * self.stride - self.before

    def back(self) -> Slide:
        """For a stride of 1: the slide that takes the mirrored kernel from the stops back."""
        before = self.span - 1 - self.before
        return Slide(self.stops, self.length, self.kernel, 1, self.dilation, before)


@dataclass(frozen=True)
class Window:
    down: Slide
    across: Slide

    @classmethod
    def of(cls, node: Node, kernel: Sequence[int]) -> Window | None:
        """The window of a convolution or a pool, unless runtimes differ on where it stops."""
        if not (is_image(node.input) and is_image(node.output)) or node["ceil_mode"]:
            return None
        lengths, stops = dimensions(node.input)[-2:], dimensions(node.output)[-2:]
        steps = node["strides"] or (1, 1), node["dilations"] or (1, 1)
        slides = []
        for geometry, before in zip(zip(lengths, stops, kernel, *steps), node["pads"] or (0, 0)):
            if node["auto_pad"] == "VALID":
                before = 0
            elif node["auto_pad"] != "NOTSET":
                unpadded = Slide(*geometry)
                if unpadded.overhang < 0 or unpadded.dilation > 1:
                    return None
                before = (unpadded.overhang + (node["auto_pad"] == "SAME_LOWER")) // 2
            slides.append(Slide(*geometry, before))
        return cls(*slides)

    @property
    def slides(self) -> tuple[Slide, Slide]:
        return self.down, self.across

    @property
    def pixels(self) -> int:
        return self.down.length * self.across.length

    @property
    def stops(self) -> int:
        return self.down.stops * self.across.stops

    @property
    def taps(self) -> int:
        return self.down.kernel * self.across.kernel

    @property
    def is_strided(self) -> bool:
        return self.down.stride > 1 or self.across.stride > 1

    @property
    def is_pointwise(self) -> bool:
        return all(slide == Slide(slide.length, slide.length) for slide in self.slides)

    def back(self) -> Window:
        return Window(self.down.back(), self.across.back())

    def table(self) -> np.ndarray:
        """The pixel under each tap at each stop."""
        i, j = self.down.places()[:, None, :, None], self.across.places()[None, :, None, :]
        inside = (i >= 0) & (i < self.down.length) & (j >= 0) & (j < self.across.length)
        return np.where(inside, i * self.across.length + j, self.pixels).reshape(self.taps, -1)


def trained_window(node: Node) -> Window | None:
    """The window of a Conv whose filters are trained. The runtime is at its best on the others."""
    if node.kind != "Conv" or not is_image(w := node.inputs[1]) or len(dimensions(w)) < 4:
        return None
    is_trained = any(v.is_input for v in values_of([w]))
    return Window.of(node, dimensions(w)[2:]) if is_trained else None


def with_zeros(*images: Value) -> Value:
    """The pixels of these images, and one more of zeros."""
    zeros = op.ConstantOfShape(vector(1, size(images[0], 1)), value=np.zeros(1, np.float32))
    return op.Concat(*images, zeros, axis=0)


def gathered(image: Value, table: np.ndarray) -> Value:
    """The pixels that a table names."""
    is_padded = table.max() == image.shape[0]
    return op.Gather(with_zeros(image) if is_padded else image, table.astype(np.int32))


def added_up(parts: Value, places: np.ndarray, pixels: int, zeros: int) -> Value:
    """The image in which each row of `parts` is added at its place: the transpose of `gathered`.

    `zeros` is the number of a row of zeros. Each pixel gathers its parts, since scattering is slow.
    """
    order = np.argsort(places, axis=None, kind="stable")
    order = order[: np.count_nonzero(places < pixels)]
    targets = places.ravel()[order]
    turns = np.arange(len(order)) - np.searchsorted(targets, targets)
    table = np.full((turns.max(initial=0) + 1, pixels), zeros)
    table[turns, targets] = order
    if len(table) == 1:
        return gathered(parts, table[0])
    return reshape(total(reshape(gathered(parts, table), len(table), -1), [0]), pixels, -1)
