"""The sessions that serve a run. They are built on first use and kept, but never pickled."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from onnxcustom.analysis.choice import Choice, choose
from onnxcustom.compiler.evaluator import Evaluator
from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.compiler.trunk import Trunk
from onnxcustom.data.rows import Arrays, Field, Rows, generalise
from onnxcustom.fitting import guard
from onnxcustom.fitting.generation import Generator
from onnxcustom.fitting.run import Run
from onnxcustom.fitting.validation import Validator
from onnxcustom.frontend.copies import with_weights
from onnxcustom.graph import Function, Values, op
from onnxcustom.graph.builder import nodes_of, uncollected
from onnxcustom.graph.rewriting import dependents
from onnxcustom.graph.traits import FLOAT_PRODUCTS
from onnxcustom.step.gradient import Gradient, differentiate
from onnxcustom.step.lengths import blaming_long_rows
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Objective
from onnxcustom.step.preconditioning import step_scales
from onnxcustom.step.reducer import Reducer
from onnxcustom.step.settings import Settings
from onnxcustom.step.state import MEASURED, Key
from onnxcustom.step.stepper import Stepper
from onnxcustom.step.tables import Reach

Built = TypeVar("Built")


class SessionCache:
    """Caches the compiled step, predictor and validator, until their shapes or settings change."""

    def __init__(self, network: Network | None = None) -> None:
        self._built: dict[str, tuple[Any, Any]] = {}
        self._lock = threading.RLock()
        self._untrained = network

    def network(self, run: Run, rows: Rows) -> Network:
        """Return the model to train on from here. Frozen weights keep what they have learned."""
        if not run.raw:
            return self._network(run, run.fields, rows)
        return Network(with_weights(run.bundle, run.raw), run.fields, rows)

    def objective(self, run: Run, settings: Settings, rows: Rows) -> tuple[Objective, Choice]:
        """Return the losses to train on from here, and the weights that the settings choose."""
        patterns = settings.trainable, settings.frozen

        def build() -> tuple[Objective, Choice]:
            network = self.network(run, rows)
            with blaming_long_rows(run.bundle, rows):
                objective = Objective.of(network, run.task, run.fields)
            model = network.graph, objective.model_outputs, network.bundle
            return objective, choose(*model, *patterns, run.initial, run.verdicts)

        weights = run.identity if run.raw else None
        key = run.fields, rows.constants, run.task, patterns, run.verdicts, weights
        return self._cached("objective", key, build)

    def gradient(
        self,
        run: Run,
        settings: Settings,
        rows: Rows,
        batch: int | None = None,
        trunk: Trunk | None = None,
    ) -> Gradient:
        """Differentiate the objective, or what follows this `trunk` of it."""
        objective, choice = self.objective(run, settings, rows)
        if trunk is not None:
            objective = replace(objective, function=trunk.cut(objective.function))
        gradient = differentiate(objective, choice, settings, run.initial, batch)
        if not settings.precondition:
            return gradient
        return replace(gradient, scales=step_scales(run.state, gradient.weights, run.bundle.arrays))

    def stepper(
        self, run: Run, settings: Settings, rows: Rows, reducer: Reducer, *, is_all: bool
    ) -> Stepper:
        """Return the compiled step. With `is_all`, it gets no other rows until the next call."""
        reach = Reach(rows, run.state) if is_all else None
        if "stepper" in self._built and not self._built["stepper"][1].tables.suit(reach):
            reach = None  # new tokens may come with every call, and each would need a new step
            del self._built["stepper"]

        def build() -> Stepper:
            objective, choice = self.objective(run, settings, rows)
            trained = {Key(name): objective.network.graph.stored[name] for name in choice.names}
            target, batch = settings.target("training"), min(settings.batch_size, len(rows))
            trunk = objective.network.find_shared_trunk(objective.function, trained, rows, target)
            gradient = self.gradient(run, settings, rows, batch, trunk)
            earlier, read = run.earlier_updates(gradient), trunk.described(rows) if trunk else rows
            stepper = Stepper(gradient, run.seed, earlier, read, reducer, reach)
            if trunk is not None:
                rest, first = stepper.prepared, trunk
                stepper.prepared = lambda rows: rest(first(rows))
            return stepper

        measured = float(run.state.get(MEASURED[0], 0))
        key = run.fields, rows.constants, run.task, settings, rows.sparse_keys, reducer, measured
        return self._cached("stepper", key, build)

    def release_training(self) -> None:
        """Free the memory that only training needs."""
        if "stepper" in self._built:
            self._built.pop("stepper")[1].retire()
        self._built.pop("losses", None)
        self._built.pop("objective", None)

    def predict(self, run: Run, rows: Rows, name: str | None, target: Target) -> Arrays:
        """Compute the task's predictions; or, to save memory, at least the one with this name.

        Those that it lists as ``on_demand`` are built by its methods of their names, and run apart.
        """
        task = run.task.plain
        kind = name if name and name in task.on_demand else "predictions"
        fields, deployed = self._fields(kind, rows), run.deployed
        run = deployed or run

        def build() -> tuple[Trunk | None, Evaluator]:
            network = (
                Network(run.bundle, fields, rows) if deployed else self._network(run, fields, rows)
            )
            outputs = getattr(task, kind)(network)
            function, group = Function(network.data, outputs), network.group_size(outputs.values())
            learned = _learned(network, run)
            trunk = (
                network.find_shared_trunk(function, learned, rows, target) if group == 1 else None
            )
            return trunk, _evaluator(
                trunk.cut(function) if trunk else function, learned, target, group
            )

        key = fields, rows.constants, run.task, run.identity if deployed else len(run.raw), target
        trunk, evaluator = self._cached(kind, key, build)
        with blaming_long_rows(run.bundle, rows):
            return evaluator.concatenated(trunk(rows) if trunk else rows, run.served, name)

    def generator(self, run: Run, target: Target, build: Callable[[], Generator]) -> Generator:
        """Return the text generator of a run, which is built once for its weights."""
        key = id(run.state), target  # the run is kept, so that no other gets its id
        return self._cached("generator", key, lambda: (run, build()))[1]

    def check_imputed(self, run: Run, rows: Rows) -> None:
        """Raise if a NaN in the rows gets as far as a layer, where a Relu might hide it."""
        fields = self._fields("imputed", rows)

        def build() -> Evaluator:
            network = self._network(run, fields, rows)
            results = list(run.task.plain.predictions(network).values())
            layers = [node for node in nodes_of(results) if node.kind in FLOAT_PRODUCTS]
            early = dependents(results, network.data.values())
            early -= dependents(results, [node.output for node in layers])
            read = [v for node in layers for v in node.inputs if v in early]
            read = read or [value for value in results if value.type.is_float]
            sums = {i: op.ReduceSum(value * 0, keepdims=0) for i, value in enumerate(read)}
            return _evaluator(
                Function(network.data, sums), _learned(network, run), Target(n_threads=1), 1
            )

        key = fields, rows.constants, len(run.raw)
        chunks = self._cached("imputed", key, build)(rows, run.served)
        if any(np.isnan(value) for chunk in chunks for value in chunk.values()):
            raise ValueError("Input X contains NaN in a column that the model does not impute.")

    def validate(
        self,
        run: Run,
        settings: Settings,
        data: Iterable[Rows],
        reducer: Reducer,
        recurs: bool = False,
    ) -> tuple[dict[str, float], np.ndarray]:
        """Measure each term in inference mode, their weighted sum as ``""``, and that by part.

        Rows that `recurs` is set for will be given again, with other weights.
        """
        chunks: list[Arrays] = []
        for rows in data:
            validator = self._validator(run, settings, rows, recurs)
            with blaming_long_rows(run.bundle, rows):
                chunks += validator(rows, run.served)
        chunks = list(chain.from_iterable(reducer.gather(chunks)))
        return validator.losses(chunks), validator.by_part(chunks)

    def _validator(self, run: Run, settings: Settings, rows: Rows, recurs: bool) -> Validator:
        fields, target = self._fields("losses", rows), settings.target()
        recurring, size = rows if recurs else None, settings.batch_size
        parts = guard.PARTS if settings.guard else 1

        def build() -> Validator:
            network = self._network(run, fields, rows)
            objective = Objective.of(network, run.task, fields)
            return Validator(objective, _learned(network, run), target, recurring, size, parts)

        key = (
            fields,
            rows.constants,
            run.task,
            len(run.raw),
            target,
            recurs and len(rows),
            size,
            parts,
        )
        return self._cached("losses", key, build)

    def _cached(self, kind: str, key: Any, build: Callable[[], Built]) -> Built:
        with self._lock:
            if kind not in self._built or self._built[kind][0] != key:
                self._built.pop(kind, None)  # first, so that two are never in memory at once
                with uncollected():
                    self._built[kind] = key, build()
            built: Built = self._built[kind][1]
            return built

    def _fields(self, kind: str, rows: Rows) -> Mapping[str, Field]:
        """Return the fields to compile for, with a symbol for each size that has changed."""
        (known, *_), _ = self._built.get(kind, (({},), None))
        return generalise(known, rows.fields)

    def _network(self, run: Run, fields: Mapping[str, Field], rows: Rows) -> Network:
        """Return the model with the tensors that it started from."""
        known = self._untrained
        if known is None or not known.suits(fields, rows):
            self._untrained = known = Network(run.bundle, fields, rows)
        return known


def _learned(network: Network, run: Run) -> Values:
    """Find the constants that training has changed. As inputs, they let one session serve."""
    return {key: network.graph.stored[key.weight] for key in run.served}


def _evaluator(function: Function, learned: Values, target: Target, group: int | None) -> Evaluator:
    return Evaluator(run_passes(Stage.FORWARD, function.opened(learned), target), target, group)
