"""Several losses on one model: each compares a tensor with a target, or is a tensor already."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.frames import is_by_name
from onnxcustom.data.labels import read_labels, seen_classes, union
from onnxcustom.data.rows import Arrays, Rows, target_key
from onnxcustom.graph import Value
from onnxcustom.graph.tensors import reshape
from onnxcustom.messages import few
from onnxcustom.models.recipe import LastLayer
from onnxcustom.processors.reader import Reader
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.step.reducer import Reducer
from onnxcustom.tasks.base import Task
from onnxcustom.tasks.classification import Classification
from onnxcustom.tasks.planning import (
    AUTO,
    NO_TARGET,
    Losses,
    about,
    by_row,
    head_of,
    holds_names,
    loss_of,
    named_targets,
    plan,
    read_losses,
)
from onnxcustom.tasks.positions import IN_TEXT, Positions, read_positions
from onnxcustom.tasks.regression import Regression, read_numbers

_READERS: dict[type[Task], Callable[[Any], Any]] = {
    Classification: read_labels,
    Positions: read_positions,
    Regression: read_numbers,
}


@dataclass(frozen=True, eq=False)
class SeveralTasks(Task):
    loss: Losses = (AUTO, 1.0)
    heads: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    """For each trained tensor, the fields of its task, but for the loss.

    None where the tensor is a loss itself.
    """
    outputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The tensors that are predicted, with the shape of a row of each."""
    encoding: str | None = None
    """The one among them that ``transform`` gives."""
    loss_inputs: tuple[str, ...] = ()
    """The model's inputs that no prediction reads."""

    def __post_init__(self) -> None:
        if self.heads and isinstance(self.loss, dict) and self.loss.keys() != self.heads.keys():
            raise ValueError(
                f"loss names {few(self.loss)}, but training so far was on "
                f"{few(self.heads)}. "
                "Call fit with warm_start=False."
            )
        for name, head in self.heads.items():
            loss, _ = loss_of(self.loss, name)
            has_labels = None if head is None else _kind(head) is not Regression
            if loss != AUTO and has_labels != (None if loss is None else loss.takes_labels):
                raise ValueError(
                    f"the loss of {name!r} has changed to {loss!r}, which takes another kind of "
                    "target. Call fit with warm_start=False."
                )

    def with_loss(self, loss: Any) -> Self:
        return replace(self, loss=read_losses(loss))

    def classes_in(self, first: Any, targets: Iterable[Any], reducer: Reducer) -> Any:
        """Gather the labels of all the processes, for each target that could be labels."""
        if reducer.is_alone:
            return None
        named, seen = named_targets(first, getattr(first, "columns", ())), {}
        for name, target in (named or {"": first}).items():
            with suppress(ValueError):
                seen[name] = seen_classes(read_labels(target), None)
        shards = reducer.gather(seen)
        common = [name for name in seen if all(name in shard for shard in shards)]
        classes = {name: union(shard[name] for shard in shards) for name in common}
        return classes.get("") if named is None else classes or None

    def last_layer(self, y: Any, classes: Any, rank: int) -> LastLayer:
        single, y = self._for_recipe(y)
        declared = next(iter(classes.values())) if isinstance(classes, Mapping) else classes
        return single.last_layer(y, declared, rank)

    def quantities(self, y: Any) -> Any:
        single, y = self._for_recipe(y)
        return single.quantities(y)

    def _for_recipe(self, y: Any) -> tuple[Task, Any]:
        """Return the task of the one output that a recipe makes, and its target."""
        if y is None:
            raise ValueError(NO_TARGET)
        targets = named_targets(y, ()) or {"": y}
        names = list(self.loss if isinstance(self.loss, dict) else targets)
        if max(len(names), len(targets)) > 1:
            raise ValueError("a recipe makes one output. For several, pass a model of your own.")
        (y,), (loss, _) = targets.values(), loss_of(self.loss, names[0])
        if holds_names(y) if loss in (AUTO, None) else loss.takes_labels:
            return Classification().with_loss(loss), read_labels(y)
        return Regression().with_loss(loss), read_numbers(y)

    def fitted(self, network: Network, y: Any, classes: Any) -> Self:
        return replace(self, output=None, **plan(network, self.output, self.loss, y, classes))

    @property
    def supervised(self) -> dict[str, Task]:
        """The tasks of the tensors that have a target."""
        return {k: _kind(h)(**h).with_loss(loss_of(self.loss, k)[0]) for k, h in self._heads()}

    def _heads(self) -> list[tuple[str, dict[str, Any]]]:
        return [(name, head) for name, head in self.heads.items() if head is not None]

    @property
    def tensors(self) -> list[str]:
        return [*self.heads, *self.outputs, *(task.output for task in self.supervised.values())]

    @property
    def column_classes(self) -> Arrays:
        return {name: head["classes"].copy() for name, head in self._heads() if "classes" in head}

    def reordered(self, classes: Any) -> Self:
        tasks = self.supervised.items()
        heads = {name: head_of(task.reordered(classes.get(name))) for name, task in tasks}
        return replace(self, heads=self.heads | heads)

    def described_in(self, bundle: Bundle) -> Bundle:
        for task in self.supervised.values() if len(self._heads()) == 1 else ():
            bundle = task.described_in(bundle)
        return super().described_in(bundle)

    def predict(self, reader: Reader, X: Any, run: Callable[[Rows], Arrays]) -> Arrays:
        found = run(rows := reader.read(self._completed(X, reader)))
        for name, task in self.supervised.items():
            if isinstance(task, Positions) and task.attention_mask and name in found:
                found[name] = np.where(task.are_tokens(rows), found[name], -np.inf)
        return found

    def _completed(self, X: Any, reader: Reader) -> Any:
        """Put X in a form that may lack the inputs that only a loss reads."""
        absent, fitted = self.loss_inputs, vars(reader.estimator)
        if not absent or is_by_name(X):
            return X
        if hasattr(X, "columns") and "feature_names_in_" in fitted:
            names = fitted["feature_names_in_"].tolist()
            lacks_them = list(X.columns) == [name for name in names if name not in absent]
            return X.reindex(columns=names, fill_value=0) if lacks_them else X
        needed = [name for name in reader.ranks() if name not in absent]
        if len(needed) > 1 or np.shape(X)[1:] == (fitted.get("n_features_in_"),):
            return X
        return dict.fromkeys(needed, X)

    def converted(self, predictions: Mapping[str, Value]) -> dict[str, Value]:
        if self.encoding is None:
            return dict(predictions)
        width = math.prod(self.outputs[self.encoding])
        return {"variable": reshape(predictions[self.encoding], -1, width)}

    def encode(self, y: Any, rows: Rows) -> dict[str, Any]:
        tasks, given = self.supervised, named_targets(y, self.heads)
        if given is None:
            if not tasks:  # a Pipeline gives its y to every step
                return {}
            given = {} if y is None or len(tasks) > 1 else dict.fromkeys(tasks, y)
        if given.keys() != tasks.keys():
            raise ValueError(
                f"y must be a dict with a target for each of {few(tasks)}, but has {few(given)}."
            )
        columns: dict[str, Any] = {}
        for name, task in tasks.items():
            with about(name):
                own = task.encode(_READERS[type(task)](given[name]), rows)
            columns |= {self._key(name, key): column for key, column in own.items()}
        return columns

    def _key(self, name: str, own: str) -> str:
        """Name the column that a tensor's task calls `own`."""
        first = target_key("" if len(self._heads()) == 1 else name)
        return first + own.removeprefix(target_key())

    def predictions(self, network: Network) -> dict[str, Value]:
        return {name: by_row(network, name) for name in self.outputs}

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        tasks, terms = self.supervised, {}
        for name in self.heads:
            if name in tasks:
                keys = {own: self._key(name, own) for own in (target_key(), IN_TEXT)}
                columns = {own: data[key] for own, key in keys.items() if key in data}
                (term,) = tasks[name].terms(network, columns).values()
            else:
                value = network.tensor(name)
                is_whole = network.is_for_whole_batch(value)
                value = network.for_whole_batch(value) if is_whole else by_row(network, name)
                term = Term(value, value)
            terms[name] = replace(term, share=loss_of(self.loss, name)[1])
        return terms


def _kind(head: Mapping[str, Any]) -> type[Task]:
    if "classes" in head:
        return Classification
    return Positions if "attention_mask" in head else Regression
