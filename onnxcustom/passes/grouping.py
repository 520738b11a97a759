"""Running a model as it was exported, one group of rows at a time.

A Scan runs over the groups, so its gradient adds up theirs. What is proved to keep rows apart, at
the start of the model and at its end, stays outside it and runs on the whole batch.
"""

from __future__ import annotations

from collections.abc import Mapping

from onnxcustom.analysis.rows import BATCH, Along, RowAnalysis
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.builder import values_of
from onnxcustom.graph.control import scan
from onnxcustom.graph.rewriting import dependents, substitute
from onnxcustom.graph.tensors import Size, arange, assume, reshape, sizes, vector
from onnxcustom.passes.lifting import Lifting


class Grouping:
    """Computes for a batch the values of a graph whose inputs have `rows` rows.

    `batched` says what some of those values are for the whole batch, the inputs at least. Each has
    the rows as its first axis. A short last group is filled up from the start of the batch.
    """

    def __init__(self, rows: int, batch: Size, batched: Mapping[Value, Value]) -> None:
        self.rows, self._batch, self._given = rows, batch, dict(batched)
        self._stacks: dict[Value, Value] = {}
        self._joined: dict[Value, Value] = {}
        groups = (vector(batch) + (rows - 1)) / rows
        self._picks = op.Reshape(op.Mod(arange(groups * rows), vector(batch)), [-1, rows])

    def varies(self, value: Value) -> bool:
        """Whether a value depends on the rows of a group."""
        return value in dependents([value], self._given)

    def stacked(self, value: Value) -> Value:
        """A value for each group, along a new first axis."""
        if value not in self._stacks:
            read = [x for x in values_of([value], stop=self._given) if x in self._given]

            def step(*groups: Value) -> list[Value]:
                typed = (assume(group, x.type.shape) for x, group in zip(read, groups))
                return substitute([value], dict(zip(read, typed)))

            (self._stacks[value],) = scan(step, [], [self._split(self._given[x]) for x in read])
        return self._stacks[value]

    def _split(self, x: Value) -> Value:
        return op.Unsqueeze(x, [1]) if self.rows == 1 else op.Gather(x, self._picks)

    def joined(self, value: Value) -> Value:
        """A value whose first axis has one entry for each row of a group, for the whole batch."""
        varying = dependents([value], self._given)
        ending: list[tuple[Value, Value, Value]] = []
        while value not in self._given and value not in self._joined:
            if (lifted := self._last_step(value, varying)) is None:
                self._joined[value] = self._unstacked(value)
                break
            ending.append((value, *lifted[1:]))
            value = lifted[0]
        result = self._given[value] if value in self._given else self._joined[value]
        for value, before, after in reversed(ending):
            self._joined[value] = result = substitute([after], {before: result})[0]
        return result

    def _last_step(self, value: Value, varying: set[Value]) -> tuple[Value, Value, Value] | None:
        """What a value is made from, and the same step on a batch: its input and its output."""
        node: Node | None = value.node
        if node is None or node.bodies or node.operator.schema is None:
            return None
        x, *others = varying.intersection(node.inputs) or [None]
        if x is None or others or (x.type.shape or ())[:1] != (self.rows,):
            return None
        before = Value(x.type.with_shape([BATCH, *x.shape[1:]]))
        results = node.with_operands(lambda y: before if y is x else y)
        analysis = RowAnalysis([before])
        if (made := results[0].node) is not None:
            results = tuple(Lifting(analysis, self.rows, sizes(before)[0])(made) or results)
        after = results[node.outputs.index(value)]
        if analysis[after] != Along():
            return None
        return x, before, assume(after, (BATCH, *value.shape[1:]))

    def _unstacked(self, value: Value) -> Value:
        stack = self.stacked(value)
        if self.rows == 1:
            rows = op.Squeeze(stack, [1])
        else:
            rows = op.Slice(reshape(stack, -1, *sizes(stack)[2:]), [0], vector(self._batch))
        return assume(rows, (BATCH, *value.shape[1:]))

    def originals(self) -> dict[Value, Value]:
        """The value of a group behind each one that has been computed for a batch."""
        pairs = (*self._given.items(), *self._joined.items(), *self._stacks.items())
        return {batched: original for original, batched in pairs}
