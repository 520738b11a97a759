"""Several losses on one model: each compares a tensor with a target, or is a tensor already."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from onnxcustom.analysis.logits import find_scores
from onnxcustom.data.frames import column_names, is_by_name
from onnxcustom.data.labels import dense, read_labels
from onnxcustom.data.rows import Arrays, target_key
from onnxcustom.graph import Value
from onnxcustom.messages import few
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.stored.pickling import stored_task
from onnxcustom.tasks.classification import Classification
from onnxcustom.tasks.regression import Regression, read_numbers
from onnxcustom.training import LogLoss, SquaredError
from onnxcustom.training.base import check_number
from onnxcustom.training.names import choose_loss

AUTO = "auto"
Weighted = tuple[Any, float]
"""A loss and its weight. The loss may be `AUTO`, or None for a tensor that is a loss itself."""
Losses = Weighted | dict[str, Weighted]


def read_losses(loss: Any) -> Losses:
    """The ``loss`` parameter, checked, with private copies of its components."""
    if not isinstance(loss, Mapping):
        return _weighted("loss", loss)
    if not loss:
        raise ValueError("loss is an empty dict. Give a loss for at least one output.")
    losses = {name: _weighted(f"loss[{name!r}]", item) for name, item in loss.items()}
    if not any(weight for _, weight in losses.values()):
        raise ValueError("every weight in loss is zero, so there is nothing to learn from.")
    return losses


def _weighted(setting: str, item: Any) -> Weighted:
    loss, weight = item if isinstance(item, tuple | list) and len(item) == 2 else (item, 1.0)
    check_number(f"the weight in {setting}", weight, "[0, inf)")
    if loss is not None and loss != AUTO:
        loss = copy(choose_loss(setting, loss))
    return loss, float(weight)


def loss_of(losses: Losses, name: str) -> Weighted:
    return losses[name] if isinstance(losses, dict) else losses


def named_targets(y: Any, names: Any) -> dict[str, Any] | None:
    """y by name, if it is a dict, a structured array, or a DataFrame of columns among `names`."""
    if is_by_name(y):
        return dict(y)
    if isinstance(y, np.ndarray) and y.dtype.names:
        return {name: y[name] for name in y.dtype.names}
    if (columns := column_names(y)) is not None and all(column in names for column in columns):
        return {name: y[name] for name in columns}
    return None


def holds_names(y: Any) -> bool:
    """Whether a target holds strings or booleans, which can only be classes."""
    array = y if hasattr(y, "toarray") else np.asarray(y)
    if array.dtype == object:
        return any(isinstance(item, str) for item in array.flat)
    return array.dtype.kind in "TUb"


@stored_task
@dataclass(frozen=True, eq=False)
class SeveralTasks:
    loss: Losses
    heads: dict[str, dict[str, Any] | None]
    """For each trained tensor, the fields of its `Classification` or `Regression` but the loss.

    None where the tensor is a loss itself.
    """
    outputs: dict[str, tuple[int, ...]]
    """The tensors that are predicted, with the shape of a row of each."""
    encoding: str | None
    """The one among them that ``transform`` gives."""
    loss_inputs: tuple[str, ...]
    """The model's inputs that no prediction reads."""

    def __post_init__(self) -> None:
        if isinstance(self.loss, dict) and self.loss.keys() != self.heads.keys():
            raise ValueError(
                f"loss names {few(self.loss)}, but training so far was on "
                f"{few(self.heads)}. "
                "Call fit with warm_start=False."
            )
        for name, head in self.heads.items():
            loss, _ = loss_of(self.loss, name)
            has_labels = None if head is None else "classes" in head
            if loss != AUTO and has_labels != (None if loss is None else loss.takes_labels):
                raise ValueError(
                    f"the loss of {name!r} has changed to {loss!r}, which takes another kind of "
                    "target. Call fit with warm_start=False."
                )

    @property
    def supervised(self) -> dict[str, Classification | Regression]:
        """The tasks of the tensors that have a target."""
        tasks: dict[str, Classification | Regression] = {}
        for name, head in self.heads.items():
            if head is not None:
                loss, _ = loss_of(self.loss, name)
                kind: Any = Classification if "classes" in head else Regression
                tasks[name] = kind(**head, loss=_resolved(loss, kind))
        return tasks

    def encode(self, y: Any) -> Arrays:
        tasks, given = self.supervised, named_targets(y, self.heads)
        if given is None:
            if not tasks:  # a Pipeline gives its y to every step
                return {}
            given = {} if y is None or len(tasks) > 1 else dict.fromkeys(tasks, y)
        if given.keys() != tasks.keys():
            raise ValueError(
                f"y must be a dict with a target for each of {few(tasks)}, but has {few(given)}."
            )
        columns = {}
        for name, task in tasks.items():
            read = read_labels if isinstance(task, Classification) else read_numbers
            with _about(name):
                columns[self._key(name)] = task.encode(read(given[name]))[target_key()]
        return columns

    def _key(self, name: str) -> str:
        is_alone = sum(head is not None for head in self.heads.values()) == 1
        return target_key("" if is_alone else name)

    def predictions(self, network: Network) -> dict[str, Value]:
        return {name: by_row(network, name) for name in self.outputs}

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        tasks, terms = self.supervised, {}
        for name in self.heads:
            if name in tasks:
                (term,) = tasks[name].terms(network, {target_key(): data[self._key(name)]}).values()
            else:
                value = network.tensor(name)
                is_whole = network.is_for_whole_batch(value)
                value = network.for_whole_batch(value) if is_whole else by_row(network, name)
                term = Term(value, value)
            terms[name] = replace(term, share=loss_of(self.loss, name)[1])
        return terms


def new_head(network: Network, name: str, loss: Any, y: Any, classes: Any) -> dict[str, Any]:
    """The entry of `SeveralTasks.heads` for a tensor with a target."""
    task: Classification | Regression
    with _about(name):
        if _are_labels(network, name, y) if loss == AUTO else loss.takes_labels:
            loss = _resolved(loss, Classification)
            task = Classification.of(network, name, loss, read_labels(y), classes)
        else:
            task = Regression.of(network, name, _resolved(loss, Regression), read_numbers(y))
    return {key: value for key, value in vars(task).items() if key != "loss"}


def _resolved(loss: Any, kind: type) -> Any:
    """The loss itself, or what `AUTO` stands for in this kind of task."""
    if loss != AUTO:
        return loss
    return LogLoss() if kind is Classification else SquaredError()


def _are_labels(network: Network, name: str, y: Any) -> bool:
    if holds_names(y):
        return True
    numbers = y if sparse.issparse(y) else read_numbers(y)
    row = network.row_shape(by_row(network, name))
    if numbers.dtype.kind != "f" and find_scores(network.tensor(name)).link is not None:
        return True
    return math.prod(numbers.shape[1:]) < math.prod(row) and not (dense(numbers) % 1).any()


def by_row(network: Network, name: str) -> Value:
    return network.by_row(network.tensor(name), name)


@contextmanager
def _about(name: str) -> Iterator[None]:
    """Say which target an error is about."""
    try:
        yield
    except ValueError as error:
        error.args = (f"for {name!r}: {error}",)
        raise
