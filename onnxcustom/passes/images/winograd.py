"""Winograd's 3 x 3 convolution, which takes as few as a fifth of the multiplications.

Tiles of the image and the filters are taken to a basis in which convolving is multiplying, so that
a layer is one product of matrices for each element of a tile. See Lavin and Gray, "Fast Algorithms
for Convolutional Neural Networks".
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.custom_gradient import with_gradient
from onnxcustom.graph.tensors import reshape, reshape_like, size, swap_axes
from onnxcustom.passes.images import patches
from onnxcustom.passes.images.layout import PIXELS_FIRST, Current, arranged, dimensions, layer_pass
from onnxcustom.passes.images.windows import COPY, Slide, Window, gathered, trained_window

_POINTS = np.array([0, 1, -1, 2, -0.5, 0.5])
"""Where polynomials are evaluated, besides infinity. More would lose too many digits."""
_SIDES = (2, 3, 4, 5)


@layer_pass
def with_winograd(node: Node, current: Current, batch: int) -> Value | None:
    """Take Winograd's way for each trained 3 x 3 layer that it costs less for."""
    if (window := trained_window(node)) is None or node["group"] != 1:
        return None
    if any((s.kernel, s.stride, s.dilation) != (3, 1, 1) for s in window.slides):
        return None
    filters, channels = dimensions(node.inputs[1])[:2]
    tilings = (Tiling(window, *sides) for sides in itertools.product(_SIDES, _SIDES))
    best = min(tilings, key=lambda tiling: tiling.cost(batch, channels, filters))
    if best.cost(batch, channels, filters) >= patches.cost(window, batch, channels, filters):
        return None
    x, w = map(current, node.inputs[:2])
    y = convolution(reshape(arranged(x, PIXELS_FIRST), window.pixels, -1), w, best)
    return patches.result(y, PIXELS_FIRST, node, current)


@dataclass(frozen=True)
class Tiling:
    """A window whose stops are cut into tiles of this height and width."""

    window: Window
    height: int
    width: int

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def points(self) -> int:
        """The size of the basis, and the number of pixels that a tile is computed from."""
        return (self.height + 2) * (self.width + 2)

    def sources(self) -> Window:
        """Stops at each tile, and covers the pixels that it is computed from."""
        return Window(*(
            Slide(s.length, -(-s.stops // side), side + 2, side, 1, s.before)
            for s, side in zip(self.window.slides, (self.height, self.width))
        ))  # fmt: skip

    def tiles(self) -> Window:
        """Stops at each tile of the result, and covers it."""
        return Window(*(
            Slide(s.stops, -(-s.stops // side), side, side)
            for s, side in zip(self.window.slides, (self.height, self.width))
        ))  # fmt: skip

    def cost(self, batch: int, channels: int, filters: int) -> float:
        """Of the layer and both its gradients, in multiplications."""
        sources = (channels + filters) * (self.points + 2 * COPY)
        tiles = (2 * channels + filters) * (self.area + COPY)
        rows, matrix = batch * self.tiles().stops, channels * filters
        return self.points * (rows * (3 * matrix + sources + tiles) + matrix * (18 + 5 * COPY))


def convolution(x: Value, w: Value, tiling: Tiling) -> Value:
    """A layer on an image with a row for each pixel.

    Mirroring the tiles does what mirroring the filters would, so that the backward pass shares the
    transformed filters. Its two products share the transformed gradient, and keep nothing but `x`.
    """
    filters, channels = dimensions(w)[:2]
    of_bundle, of_filter, to_tile = _transforms(tiling.height, tiling.width)
    back = Tiling(tiling.window.back(), tiling.height, tiling.width)

    def transformed(image: Value, window: Window, matrix: np.ndarray, depth: int) -> Value:
        cut = reshape(gathered(image, window.table()), window.taps, -1)
        return reshape(matrix @ cut, tiling.points, -1, depth)

    def pasted(products: Value, tiles: Window, matrix: np.ndarray) -> Value:
        found = reshape(matrix @ reshape(products, tiling.points, -1), tiles.taps * tiles.stops, -1)
        return gathered(found, np.argsort(tiles.table(), axis=None)[: tiles.pixels])

    def backward(g: Value, x: Value, w: Value, basis: Value) -> tuple[Value, Value]:
        seen = transformed(g, back.sources(), of_bundle[:, ::-1].copy(), filters)
        by_x = pasted(seen @ basis, back.tiles(), to_tile[::-1].copy())
        by_basis = swap_axes(seen) @ transformed(x, back.tiles(), to_tile[::-1].T.copy(), channels)
        by_taps = of_filter.T.copy() @ reshape(by_basis, size(by_basis, 0), -1)
        return reshape_like(by_x, x), reshape_like(swap_axes(by_taps), w)

    basis = reshape(op.Gemm(of_filter, reshape(w, -1, 9), transB=1), -1, filters, channels)
    products = transformed(x, tiling.sources(), of_bundle, channels) @ swap_axes(basis)
    return with_gradient(pasted(products, tiling.tiles(), to_tile), backward, x, w, basis)


@cache
def _transforms(height: int, width: int) -> list[np.ndarray]:
    """The matrices that take pixels and filters to the basis, and products from it to a tile."""

    def along(side: int) -> tuple[np.ndarray, ...]:
        def powers(count: int) -> np.ndarray:
            return np.vstack([np.vander(_POINTS[: side + 1], count, True), np.eye(count)[-1]])

        return np.linalg.inv(powers(side + 2)).T.round(12), powers(3), powers(side).T

    return [np.kron(a, b).astype(np.float32) for a, b in zip(along(height), along(width))]
