"""The sessions that serve a run. They are built on first use and kept, but never pickled."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from onnxcustom.compiler.evaluator import Evaluator
from onnxcustom.data.rows import Arrays, Field, Rows, generalise
from onnxcustom.data.stream import Stream
from onnxcustom.fitting.run import Run
from onnxcustom.fitting.validation import Judge
from onnxcustom.graph import Value, op
from onnxcustom.graph.builder import nodes_of
from onnxcustom.graph.cost import PRODUCTS
from onnxcustom.graph.rewriting import dependents
from onnxcustom.runtime import Device
from onnxcustom.step.graph import Step
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Gradient, Objective
from onnxcustom.step.settings import Settings
from onnxcustom.step.stepper import Stepper

Built = TypeVar("Built")


class Engine:
    """Holds the latest thing of each kind, for as long as what it was built from is the same."""

    def __init__(self, network: Network | None = None) -> None:
        self._built: dict[str, tuple[Any, Any]] = {}
        self._lock = threading.RLock()
        self._untrained = network

    def _cached(self, kind: str, key: Any, build: Callable[[], Built]) -> Built:
        with self._lock:
            if kind not in self._built or self._built[kind][0] != key:
                self._built.pop(kind, None)  # first, so that two are never in memory at once
                self._built[kind] = key, build()
            built: Built = self._built[kind][1]
            return built

    def _fields(self, kind: str, rows: Rows) -> Mapping[str, Field]:
        """Sizes are fixed in a graph until they are seen to vary. They come first in a key."""
        key, _ = self._built.get(kind, (({},), None))
        return generalise(key[0], rows.fields)

    def _network(self, run: Run, fields: Mapping[str, Field], rows: Rows) -> Network:
        """The model with the tensors that it started from."""
        known = self._untrained
        if known is None or any(fields[key] != field for key, field in known.fields.items()):
            self._untrained = known = Network(run.source, fields, rows)
        return known

    def network(self, run: Run, rows: Rows) -> Network:
        """The model to train on from here. Frozen weights keep what they have learned."""
        if not run.raw:
            return self._network(run, run.fields, rows)
        source = replace(run.source, arrays={**run.source.arrays, **run.raw})
        return Network(source, run.fields, rows)

    def step(self, run: Run, settings: Settings, rows: Rows, *, packed: bool) -> Step:
        gradient = Gradient(Objective(self.network(run, rows), run.task, run.fields), settings)
        return Step(gradient, run.seed, packed=packed)

    def stepper(self, run: Run, settings: Settings, rows: Rows) -> Stepper:
        return self._cached(
            "stepper",
            (run.fields, run.task, settings, rows.sparse_keys),
            lambda: Stepper(self.step(run, settings, rows, packed=True), rows),
        )

    def release_training(self) -> None:
        """Free the memory that only training needs."""
        if "stepper" in self._built:
            self._built.pop("stepper")[1].retire()
        self._built.pop("losses", None)

    def predict(
        self, run: Run, rows: Rows, name: str | None, device: Device, n_threads: int | None
    ) -> Arrays:
        fields = self._fields("predictions", rows)

        def build() -> Evaluator:
            network = self._network(run, fields, rows)
            outputs = run.task.predictions(network)
            return Evaluator(network.data, _learned(network, run), outputs, device, n_threads)

        key = fields, run.task, len(run.raw), device, n_threads
        return self._cached("predictions", key, build).concatenated(rows, run.learned, name)

    def check_imputed(self, run: Run, rows: Rows) -> None:
        """Raise if a NaN in the rows gets as far as a layer, where a Relu might hide it."""
        fields = self._fields("imputed", rows)

        def build() -> Evaluator:
            network = self._network(run, fields, rows)
            results = list(run.task.predictions(network).values())
            layers = [node for node in nodes_of(results) if node.op_type in PRODUCTS]
            early = dependents(results, network.data.values())
            early -= dependents(results, [node.output for node in layers])
            read = [v for node in layers for v in node.inputs if v in early] or results
            sums = {str(i): op.ReduceSum(value * 0, keepdims=0) for i, value in enumerate(read)}
            return Evaluator(network.data, _learned(network, run), sums, Device(), 1)

        chunks = self._cached("imputed", (fields, len(run.raw)), build)(rows, run.learned)
        if any(np.isnan(value) for chunk in chunks for value in chunk.values()):
            raise ValueError("Input X contains NaN in a column that the model does not impute.")

    def _judge(self, run: Run, settings: Settings, rows: Rows, recurs: bool) -> Judge:
        fields = self._fields("losses", rows)

        def build() -> Judge:
            network = self._network(run, fields, rows)
            objective = Objective(network, run.task, fields)
            return Judge(objective, _learned(network, run), settings, rows if recurs else None)

        return self._cached("losses", (fields, run.task, len(run.raw), settings, recurs), build)

    def _measured(self, chunks: Iterable[Arrays]) -> list[Arrays]:
        """The means and masses that a loss is made up of."""
        return list(chunks)

    def losses(
        self, run: Run, settings: Settings, data: Rows | Stream, *, recurs: bool = False
    ) -> dict[str, float]:
        """The mean of each term in inference mode, and their weighted sum as ``""``.

        Data that `recurs` will be given again, with other weights.
        """
        chunks: list[Arrays] = []
        for rows in [data] if isinstance(data, Rows) else data:
            judge = self._judge(run, settings, rows, recurs and rows is data)
            chunks += judge(rows, run.learned)
        chunks = self._measured(chunks)
        means = {}
        for name in judge.shares:
            values, masses = (
                np.array([c[f"{k}.{name}"] for c in chunks], float) for k in ("mean", "mass")
            )
            means[name] = float(values @ masses / masses.sum()) if masses.any() else 0.0
        return means | {"": sum(judge.shares[name] * mean for name, mean in means.items())}


def _learned(network: Network, run: Run) -> dict[str, Value]:
    return {name: network.graph.stored[name] for name in run.raw}
