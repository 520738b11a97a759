"""What an adapter is, whichever way its matrix is stored."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from onnxcustom.adapters.branches import with_branches
from onnxcustom.bundle.bundle import Bundle, factors
from onnxcustom.frontend.modules import Module

Pair = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class AdaptableMatrix:
    """A stored array that layers apply."""

    name: str
    kind: str
    """One of "dense", "embedding" and "convolution"."""
    shape: tuple[int, int]
    """Unpacked, or as a Reshape makes it. Of a kernel, all axes but the first count as one."""
    output_axis: int
    dtype: np.dtype[Any]
    """That of the factors."""
    nodes: tuple[str, ...]
    """The names of the layers' nodes."""
    is_last: bool = False
    """Whether it is an output layer, such as a language model's head."""


@dataclass(frozen=True)
class Adapter:
    """A low-rank update of a matrix, or of the query, key or value part of a fused one."""

    name: str
    """Its key in ``Bundle.adapted``, from which `factors` gives the names of its two arrays."""
    matrix: AdaptableMatrix
    module: str
    """What PyTorch calls the layer. Empty if the file does not tell."""
    columns: range | None = None
    """The outputs that it is for, if those are only a part."""
    in_pytorch: str = ""
    """The module's true name, where the file has renamed it or cut it into parts."""

    @property
    def shape(self) -> tuple[int, int]:
        """That of ``left @ right``."""
        rows, columns = self.matrix.shape
        return rows, columns if self.columns is None else len(self.columns)

    @property
    def n_inputs(self) -> int:
        return self.shape[1 - self.matrix.output_axis]

    @property
    def n_outputs(self) -> int:
        return self.shape[self.matrix.output_axis]

    @property
    def is_renamed(self) -> bool:
        """Whether `in_pytorch` names nothing else in the file, as it does for a fused matrix."""
        return self.columns is None and self.in_pytorch not in ("", self.module)

    def matches(self, target: str) -> bool:
        """Tell whether a target ends the module's name, or is a pattern for any of its names."""
        names = (self.name, self.matrix.name, *self.matrix.nodes, self.module)
        is_module = bool(self.module) and Module(self.module).is_called(target)
        is_module |= self.is_renamed and Module(self.in_pytorch).is_called(target)
        return is_module or any(n == target or fnmatchcase(n, target) for n in names if n)

    def to_peft(self, left: np.ndarray, right: np.ndarray) -> Pair:
        """Convert to PEFT's A (rank x inputs) and B (outputs x rank). A window stays flat."""
        return (left.T, right.T) if self.matrix.output_axis else (right, left)

    def from_peft(self, a: np.ndarray, b: np.ndarray) -> Pair:
        """Convert PEFT's A and B to the left and the right factor."""
        a, b = (x.reshape(len(x), -1) for x in (a, b))
        left, right = (a.T, b.T) if self.matrix.output_axis else (b, a)
        dtype = self.matrix.dtype
        return np.ascontiguousarray(left, dtype), np.ascontiguousarray(right, dtype)

    def initialize(self, rank: int, rng: np.random.Generator, padding: int | None = None) -> Pair:
        """Draw the first factors: zero on the output's side, and a dense layer on the other.

        The `padding` row of an embedding is zero on both sides, so that its update stays zero.
        """
        (rows, columns), bound = self.shape, 1 / math.sqrt(self.n_inputs)
        pair = [np.zeros((rows, rank)), np.zeros((rank, columns))]
        side = 1 - self.matrix.output_axis
        pair[side] = rng.uniform(-bound, bound, pair[side].shape)
        if padding is not None:
            np.moveaxis(pair[side], side, 0)[padding] = 0
        return pair[0].astype(self.matrix.dtype), pair[1].astype(self.matrix.dtype)


def attach(bundle: Bundle, adapters: Mapping[Adapter, tuple[Pair, float]]) -> Bundle:
    """Add adapters to a bundle, each from its two factors and its scale."""
    arrays, adapted, parts = dict(bundle.arrays), dict(bundle.adapted), dict(bundle.parts)
    for adapter, (pair, scale) in adapters.items():
        arrays.update(zip(factors(adapter.name), pair))
        adapted[adapter.name] = float(scale)
        if adapter.name != adapter.matrix.name:
            parts[adapter.name] = adapter.matrix.name, (adapter.columns or range(0)).start
    bundle = replace(bundle, arrays=arrays, adapted=adapted, parts=parts)
    return with_branches(bundle, [a.name for a in adapters if bundle.is_quantized(a.matrix.name)])
