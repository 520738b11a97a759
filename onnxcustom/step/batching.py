"""A model traced for a batch of any number of rows: as it is, lifted, or in groups."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace

from onnxcustom.adapters import with_adapters
from onnxcustom.analysis.rows import BATCH, Along, Meeting, RowAnalysis
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.reuse import new_weights, traced_once
from onnxcustom.cache import digest
from onnxcustom.data.constants import Constants
from onnxcustom.data.rows import Field, input_key
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.copies import with_copies
from onnxcustom.frontend.pictures import with_augmentation
from onnxcustom.frontend.tracing import Graph, declared_inputs, trace
from onnxcustom.graph import Node, Value, constant
from onnxcustom.graph.rewriting import substitute
from onnxcustom.passes.grouping import Grouping
from onnxcustom.passes.lifting import Lifting, only_batch_size
from onnxcustom.passes.precision import widen
from onnxcustom.step.arguments import Arguments

logger = logging.getLogger("onnxcustom")
MAX_GROUP = 1_000_000
"""Rows. A group is filled up to its size, whatever the data has."""


class Batching:
    """How a model takes a batch.

    A dynamic model is traced as it is. One of a fixed size is lifted if that can be proved right.
    Otherwise `graph` is the model as it was exported, and `grouping` applies its values to a batch.
    """

    def __init__(self, bundle: Bundle, fields: Mapping[str, Field], constants: Constants) -> None:
        self._bundle, types = bundle, declared_inputs(bundle.structure())
        padding = bundle.config.padding_position
        self.arguments = Arguments(types, fields, constants, padding_position=padding)
        self.absent = {value: name for name, value in self.arguments.absent.items()}
        """The stand-ins for inputs that were left out, with their names."""
        self.analysis = RowAnalysis(self.arguments.with_rows.values())
        self.grouping: Grouping | None = None
        self.twins: dict[Value, Value] = {}
        """With a grouping, the lifted form of values of `graph`. Not all are proved."""
        self.copies: dict[str, int] = {}
        """The stored tensors that a lifted model reads one of several equal slices of."""
        rows = self.arguments.exported_rows
        if rows is None:
            self.graph = self._trace(self.arguments)
            if (rows := only_batch_size(self.graph.outputs.values(), self.analysis)) is None:
                return
        lifted, lifting = None, Lifting(self.analysis, rows, self.arguments.batch)
        with suppress(UnsupportedModelError):  # such as a Squeeze of what is no longer 1
            lifted = self._trace(self.arguments, lifting)
        if lifted is not None and self.analysis.meeting(self._checked(lifted)) is None:
            self.graph = lifted
            self.copies = {k: n for k, x in lifted.stored.items() if (n := lifting.copies.get(x))}
        elif rows > MAX_GROUP:
            raise UnsupportedModelError(
                f"the model only runs on batches of {rows:,} rows, and the limit is {MAX_GROUP:,}."
            )
        else:
            self._group(Arguments(types, fields, constants, rows, padding), rows, lifted)

    @classmethod
    def of(cls, bundle: Bundle, fields: Mapping[str, Field], constants: Constants) -> Batching:
        """Trace a model; or copy the trace of one that only has other numbers in its new head."""
        inputs = tuple(item for item in fields.items() if item[0].startswith(input_key("")))
        purpose = "batching", inputs, tuple((k, digest(a)) for k, a in constants.items())

        def build() -> Batching:
            batching = cls(bundle, fields, constants)
            batching.analysis.meeting(batching.graph.outputs.values())  # once, for all copies
            return batching

        known = traced_once(bundle, purpose, build)
        if known.grouping is not None:  # which changes as it is used, and so serves only once
            return known if known._bundle is bundle else cls(bundle, fields, constants)
        return known._with_weights_of(bundle)

    def _with_weights_of(self, bundle: Bundle) -> Batching:
        """Make a copy with this bundle's new head. The values before that stay the same."""
        twin, graph = copy(self), self.graph
        twin._bundle, twin.analysis = bundle, RowAnalysis(self.arguments.with_rows.values())
        twin.analysis.facts.update(self.analysis.facts)
        if own := {name: constant(bundle.arrays[name]) for name in new_weights(bundle)}:
            old = [*graph.tensors.values(), *graph.outputs.values()]
            new = dict(zip(old, substitute(old, {graph.stored[k]: x for k, x in own.items()})))
            outputs, tensors = (
                {name: new[x] for name, x in values.items()}
                for values in (graph.outputs, graph.tensors)
            )
            twin.graph = replace(graph, outputs=outputs, stored=graph.stored | own, tensors=tensors)
        return twin

    def _trace(
        self, arguments: Arguments, lift: Callable[[Node], Sequence[Value] | None] | None = None
    ) -> Graph:
        def adjust(node: Node) -> Sequence[Value] | None:
            widened = widen(node)
            made = node if widened is None else widened[0].node
            return (lift(made) if lift and made else None) or widened

        graph = trace(self._bundle, arguments.inputs, adjust)
        graph = with_copies(with_adapters(graph, self._bundle), self._bundle)
        return with_augmentation(graph, self._bundle)

    def _checked(self, graph: Graph) -> Iterable[Value]:
        """List the outputs, and the inner tensors that could be chosen as one."""
        inner = (x for x in graph.tensors.values() if x.type.is_float)
        return [
            *graph.outputs.values(),
            *(x for x in inner if isinstance(self.analysis[x], Meeting)),
        ]

    def _group(self, exported: Arguments, rows: int, lifted: Graph | None) -> None:
        self.graph = graph = self._trace(exported)
        self.absent |= {value: name for name, value in exported.absent.items()}
        if lifted is not None:
            shared = {lifted.stored[name]: value for name, value in graph.stored.items()}
            tensors = dict(zip(lifted.tensors, substitute(lifted.tensors.values(), shared)))
            self.twins = {x: tensors[name] for name, x in graph.tensors.items() if x.const is None}
            cause = self.analysis.meeting(self._checked(lifted))
            logger.info("What follows %s runs %d row(s) at a time, as exported", cause, rows)
        batched = {x: y for x, y in self.twins.items() if self.analysis[y] == Along()}
        batched = {x: y for x, y in batched.items() if y.type.container is None}
        batched |= {x: self.arguments.with_rows[name] for name, x in exported.with_rows.items()}
        self.grouping = Grouping(rows, self.arguments.batch, batched)

    def for_batch(self, value: Value) -> Value | None:
        """Return a value of `graph` for the whole batch, unless it has to be computed in groups."""
        if self.grouping is None or not self.grouping.varies(value):
            return value
        twin = self.twins.get(value)
        return twin if twin is not None and isinstance(self.analysis[twin], Along) else None

    def layout(self, value: Value) -> Along | None:
        """Find where the rows lie in a value of `graph`, even if they have met on the way."""
        if (batched := self.for_batch(value)) is not None:
            return self.analysis.layout(batched)
        assert self.grouping is not None
        rows, shape = self.grouping.rows, value.type.shape or ()
        along = self.analysis.layout(self.twins[value]) if value in self.twins else None
        if along and rows > 1 and shape[along.axis :][:1] == (along.outer * rows * along.inner,):
            return along
        return next((Along(axis) for axis, dim in enumerate(shape[:2]) if dim == rows), None)

    def is_for_whole_batch(self, value: Value) -> bool:
        """Tell whether a value of `graph` has one size for any number of rows, as a loss has."""
        if self.grouping is None or value.type.shape is None:
            return _is_fixed(value)
        if value.shape in ((), (1,)):
            return not (value in self.twins and BATCH in (self.twins[value].type.shape or ()))
        return self.grouping.rows > 1 and _is_fixed(value) and self.layout(value) is None


def _is_fixed(value: Value) -> bool:
    return value.type.shape is not None and all(isinstance(d, int) for d in value.shape)
