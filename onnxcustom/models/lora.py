"""Low-rank adaptation."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real

import numpy as np

from onnxcustom.analysis.weights import Patterns, Weight, find_weights
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.loading import ModelLike
from onnxcustom.frontend.source import Source, factors
from onnxcustom.frontend.tracing import trace
from onnxcustom.graph import Node, Value
from onnxcustom.graph.builder import nodes_of
from onnxcustom.graph.types import widened
from onnxcustom.messages import hint
from onnxcustom.models import head
from onnxcustom.models.recipe import Problem, Recipe, source_of

_ON_THE_WAY = ("Cast", "DequantizeLinear", "QuantizeLinear", "Transpose")


@dataclass(repr=False, eq=False)
class LoRA(Recipe):
    """A frozen model, with a trainable update of low rank added to some of its matrices.

    A matrix ``w`` stands for ``w + alpha / rank * w.lora_left @ w.lora_right``. The update starts
    at zero. ``to_onnx()`` adds it to ``w``, so it gives the original graph, at the original speed.
    A `Head`, inside or outside this recipe, is trained in full.

    Parameters
    ----------
    model : ModelProto, bytes, path or recipe
        The pretrained model. It is never changed.
    rank : int, default=8
        The inner size of each update.
    alpha : float, default=16
        Scales each update, by ``alpha / rank``.
    targets : str or list of str, optional
        The matrices to adapt. Each entry is a weight's name, or a glob pattern for that or for the
        name of a node that uses it. By default they are those of all dense layers. Embeddings and
        convolution kernels are adapted only if they are asked for.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from onnxcustom import LoRA, OnnxClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> digits = OnnxClassifier(max_iter=10, tol=None, random_state=0).fit(X, y).to_onnx()
    >>> tuned = OnnxClassifier(LoRA(digits, rank=2, targets="layer0.*"), max_iter=10, tol=None)
    >>> {name: w.shape for name, w in tuned.fit(16 - X, y).weights_.items()}
    {'layer0.weight.lora_left': (64, 2), 'layer0.weight.lora_right': (2, 100)}
    """

    model: Recipe | ModelLike
    rank: int = 8
    alpha: float = 16
    targets: Patterns = None

    def build(self, problem: Problem) -> Source:
        rank, alpha = self.rank, self.alpha
        if not isinstance(rank, Integral) or isinstance(rank, bool) or rank < 1:
            raise ValueError(f"LoRA: rank must be a positive integer, not {rank!r}.")
        if not isinstance(alpha, Real) or not 0 < float(alpha) < math.inf:
            raise ValueError(f"LoRA: alpha must be a positive number, not {alpha!r}.")
        source = source_of(self.model, problem)
        new = head.WEIGHTS if isinstance(self.model, head.Head) else ()
        frozen = source.frozen or tuple(name for name in source.arrays if name not in new)
        arrays, targets = dict(source.arrays), self._targets(source, {*frozen} - {*source.adapted})
        for name, output_axis in targets.items():
            arrays.update(zip(factors(name), self._first(arrays[name], output_axis, problem.rng)))
        adapted = {**source.adapted, **dict.fromkeys(targets, float(alpha) / int(rank))}
        return replace(source, arrays=arrays, adapted=adapted, frozen=frozen)

    def _targets(self, source: Source, allowed: set[str]) -> dict[str, int]:
        """The matrices to adapt, each with the axis along which its layer's outputs lie."""
        graph = trace(source)
        weights = find_weights(graph, graph.outputs.values(), source.structure().producer_name)
        axes: dict[Value, int] = {}
        not_dense = set()
        for node, matrix, axis in _uses(nodes_of(graph.outputs.values())):
            axes.setdefault(matrix, axis)
            if node.op_type not in ("Gemm", "MatMul"):
                not_dense.add(matrix)
        matrices = {
            name: weight
            for name, weight in weights.items()
            if weight.is_parameter and weight.value in axes and name in allowed
        }
        if self.targets is None:
            chosen = {name for name, w in matrices.items() if w.value not in not_dense}
        else:
            patterns = [self.targets] if isinstance(self.targets, str) else self.targets
            chosen = {name for pattern in patterns for name in _matching(matrices, pattern)}
        if not chosen:
            raise UnsupportedModelError(
                "LoRA has no float matrix of a dense layer to adapt."
                + (f" Choose with targets= from {list(matrices)[:8]}." if matrices else "")
            )
        return {name: axes[w.value] for name, w in matrices.items() if name in chosen}

    def _first(self, w: np.ndarray, output_axis: int, rng: np.random.Generator) -> list[np.ndarray]:
        """The factors to start from: zero on the output's side, and a dense layer on the other."""
        sizes = len(w), w[0].size
        bound = 1 / math.sqrt(sizes[1 - output_axis])
        pair = [np.zeros((sizes[0], self.rank)), np.zeros((self.rank, sizes[1]))]
        pair[1 - output_axis] = rng.uniform(-bound, bound, pair[1 - output_axis].shape)
        return [factor.astype(widened(w.dtype)) for factor in pair]


def _matching(matrices: Mapping[str, Weight], pattern: str) -> list[str]:
    if names := [name for name, weight in matrices.items() if weight.matches(pattern)]:
        return names
    known = [name for weight in matrices.values() for name in (weight.name, *weight.readers)]
    raise ValueError(f"LoRA: no matrix matches the target {pattern!r}. {hint(pattern, known)}")


def _uses(nodes: Iterable[Node]) -> Iterator[tuple[Node, Value, int]]:
    """Each layer, the stored matrix that it applies, and the matrix's axis of outputs."""
    for node in nodes:
        for body in node.bodies:
            yield from _uses(body.nodes)
        match node.op_type:
            case "Gemm" | "MatMul":
                axes = {0: node["transA"] or 0, 1: 1 - (node["transB"] or 0)}
            case "Conv" | "ConvTranspose":
                axes = {1: int(node.op_type == "ConvTranspose")}
            case "Gather":
                axes = {0: 1}
            case _:
                continue
        for position, axis in axes.items():
            w = node.inputs[position]
            while carrier := w.made_by(*_ON_THE_WAY):
                axis ^= carrier.op_type == "Transpose" and carrier["perm"] != (0, 1)
                w = carrier.input
            if w.const is not None and (w.rank == 2 or "Conv" in node.op_type):
                yield node, w, axis
