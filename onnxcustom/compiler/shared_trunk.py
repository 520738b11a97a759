"""A large frozen trunk, whose session and results serve every estimator in the process.

It is cut off before any pass, so it is the same graph in training, validation and prediction.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxcustom.analysis.roles import is_quantized
from onnxcustom.analysis.rows import RowAnalysis
from onnxcustom.cache import CACHE, LEAST_MODEL, digest
from onnxcustom.compiler.evaluator import Evaluator
from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.compiler.trunk import Trunk, find_trunk
from onnxcustom.data.columns import TOKENS
from onnxcustom.data.rows import BATCH, Arrays, Rows, input_key, joined
from onnxcustom.graph import Function, Values
from onnxcustom.graph.builder import nodes_of, values_of
from onnxcustom.graph.cost import elements
from onnxcustom.graph.digest import digest_of
from onnxcustom.graph.rewriting import dependents
from onnxcustom.graph.schemas import OWN
from onnxcustom.graph.traits import FLOAT_PRODUCTS
from onnxcustom.graph.types import product
from onnxcustom.passes.modes import running_statistics
from onnxcustom.runtime import available_threads

_MOST_FEATURES = 1 << 13
_POSITIONS, _PER_THREAD = 32, 16
"""A row with so many tokens or pixels runs about as quickly alone as in a batch."""
_AT_ONCE = 16


def find_shared_trunk(
    function: Function, trained: Values, rows: Rows, target: Target, analysis: RowAnalysis
) -> Trunk | None:
    """Find the trunk before the `trained` constants, if it is large and no mode changes it.

    The `analysis` knows the rows of X alone, so the trunk may read no other column.
    """
    if not (trained and target.device.is_host) or target.mixed_precision or rows.sparse_keys:
        return None
    if any(x.dtype == object for x in function.inputs.values()) or rows.compute is not None:
        return None
    moving = dependents(function.outputs.values(), trained.values())
    if sum(x.const.nbytes for x in _matrices(function, moving).values()) < LEAST_MODEL:
        return None
    trunk = find_trunk(function.opened(trained), rows, target, analysis)
    if trunk is None or not _can_be_shared(own := trunk.function.pruned(), rows):
        return None
    return Trunk(trunk.function, trunk.passed, SharedEvaluator(own, target))


def _matrices(function: Function, moving: set[Any]) -> dict[Any, Any]:
    """Find the weight of each fixed layer that works on tokens or pixels, by the layer's output."""
    return {
        node.output: node.inputs[1]
        for node in nodes_of(function.outputs.values())
        if node.kind in FLOAT_PRODUCTS and node.inputs[1].const is not None
        if node.output not in moving and len(node.output.type.shape or ()) > 2
    }


def _can_be_shared(trunk: Function, rows: Rows) -> bool:
    if not all(key.startswith(input_key("")) for key in trunk.inputs):
        return False
    results = trunk.outputs.values()
    sizes = [product(value.shape[1:]) for value in results]
    if not all(isinstance(size, int) and size <= _MOST_FEATURES for size in sizes):
        return False
    if {*rows.varying} & {*trunk.inputs} - {*rows.ragged} or running_statistics(results):
        return False
    # Quantized layers run on other kernels in training than in prediction.
    nodes = nodes_of(results)
    if any(node.bodies or node.operator.domain == OWN or is_quantized(node) for node in nodes):
        return False
    return sum(x.const.nbytes for x in _matrices(trunk, set()).values()) >= LEAST_MODEL


class SharedEvaluator:
    """Runs a function of the columns, unless the cache has its results.

    The last bits of a row's result depend on the batch that it is run in. So each row is run alone,
    and is then known wherever it recurs. Rows that are too short for that are run together, and
    are known only as a whole.
    """

    def __init__(self, function: Function, target: Target) -> None:
        self._function, self._threads = function, target.n_threads or available_threads()
        self._target = Target(target.device, self._threads)
        self._key = digest_of(function), self._threads
        self._matrices = _matrices(function, set())

    def concatenated(self, rows: Rows, tensors: Mapping[Any, np.ndarray]) -> Arrays:
        """Return the outputs for all the rows, as new arrays."""
        rows = replace(rows, fields={key: rows.fields[key] for key in self._function.inputs})
        if self._positions(rows) >= max(_POSITIONS, _PER_THREAD * self._threads):
            return joined([self._results(_digest(row), row, rows) for row in _each(rows)])
        padding = [(type(c), c.fill, c.pads_left) for c in rows.ragged.values()]
        content = hashlib.sha256(repr(padding).encode())
        for row in _each(rows):
            content.update(_digest(row))
        return joined([self._results(content.digest(), None, rows)])

    def _results(self, content: bytes, row: Arrays | None, rows: Rows) -> Arrays:
        """Look up the results for one `row`, or else for all the `rows`; or compute them."""
        found: Arrays | None = CACHE.get(key := ("rows", self._key, content))
        if found is None:
            rows = rows if row is None else Rows(row, rows.fields)
            # Copied, since the runtime's own arrays would keep its whole arena alive.
            found = {k: a.copy() for k, a in self._evaluator.concatenated(rows, {}).items()}
            CACHE.put(key, found, sum(array.nbytes for array in found.values()))
        return found

    def _positions(self, rows: Rows) -> float:
        """Count how often a row uses each weight, on average."""
        lengths = rows.lengths()
        sizes = {str(BATCH): 1, TOKENS: 1 if lengths is None else int(lengths.mean())}
        uses = [
            elements(y, sizes) / w.shape[0 if y.made_by("Conv", "FusedConv") else -1]
            for y, w in self._matrices.items()
        ]
        mean = np.average(uses, weights=[w.const.size for w in self._matrices.values()])
        return float(mean if lengths is None else min(mean, lengths.mean()))  # padding is skipped

    @cached_property
    def _evaluator(self) -> Evaluator:
        evaluator: Evaluator | None = CACHE.get(key := ("evaluator", self._key))
        if evaluator is None:
            function = run_passes(Stage.FORWARD, self._function, self._target)
            evaluator = Evaluator(function, self._target)
            arrays = [x.const for x in values_of(function.outputs.values()) if x.const is not None]
            # The session has its own copy of the weights, packed for its kernels.
            CACHE.put(key, evaluator, sum(array.nbytes for array in arrays), arrays)
        return evaluator


def _each(rows: Rows) -> Iterator[Arrays]:
    """Yield each row as a batch of its own, with no more padding than the model asks for."""
    padded = {key: column for key, column in rows.ragged.items() if column.width is None}
    for part in rows.chunks(_AT_ONCE, None):
        arrays = rows.take(part)
        for i, number in enumerate(np.r_[part] if rows.subset is None else rows.subset[part]):
            row = {key: array[i : i + 1] for key, array in arrays.items()}
            for key, column in padded.items():
                count = max(column.lengths[number], 1)
                row[key] = row[key][:, -count:] if column.pads_left else row[key][:, :count]
            yield row


def _digest(row: Arrays) -> bytes:
    return b"".join(map(digest, row.values()))
