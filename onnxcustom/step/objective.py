"""What is minimised on one batch: the mean of each of a task's losses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from onnxcustom.data.rows import BATCH, WEIGHT, Field, target_key
from onnxcustom.graph import Function, Value, Values, op
from onnxcustom.graph.tensors import cast, mean
from onnxcustom.step.network import Network
from onnxcustom.training.base_loss import weighted_mean


@dataclass(frozen=True)
class Term:
    """One named loss of a `Task`. The weights of the rows, the mean and the gradient follow.

    Parameters
    ----------
    prediction : value
        The tensor of the model that it judges.
    losses : value
        One or more for each row, or a scalar for the whole batch.
    share : float, default=1.0
        What it is multiplied by in the sum of the terms.
    mask : value, optional
        Weights on the first axes of `losses`, such as zeros where elements are to be ignored.
    compares_rows : bool, default=False
        Whether the losses depend on which rows share a batch, as with in-batch negatives.

    Examples
    --------
    >>> from onnxcustom.extending import Term
    >>> def squared_error(z, y):
    ...     return Term(z, (z - y) * (z - y))
    """

    prediction: Value
    losses: Value
    share: float = 1.0
    mask: Value | None = None
    compares_rows: bool = False


LOSS = "loss"
"""Names the output that holds the whole objective."""


def mean_of(term: str) -> str:
    """Name the output that holds the weighted mean of a term over a batch."""
    return f"mean.{term}"


def mass_of(term: str) -> str:
    """Name the output that holds the total weight behind that mean."""
    return f"mass.{term}"


@dataclass(frozen=True)
class Objective:
    """A task's losses on a network."""

    network: Network
    terms: dict[str, Term]
    function: Function
    """From the columns to the mean and the mass of each term."""

    @classmethod
    def of(cls, network: Network, task: Any, fields: Mapping[str, Field]) -> Objective:
        data = {key: field.placeholder() for key, field in fields.items()} | network.data
        if network.bundle.augment and not task.moves_targets:
            _check_whole_picture_targets(fields)
        terms, outputs = task.terms(network, data), {}
        for name, term in terms.items():
            outputs[mean_of(name)], outputs[mass_of(name)] = _mean_and_mass(name, term, data)
        return cls(network, terms, Function(data, outputs))

    @property
    def group_size(self) -> int | None:
        """How many rows the network has to run together for the terms that are by row."""
        predictions = (term.prediction for term in self.terms.values())
        return self.network.group_size(x for x in predictions if BATCH in x.shape[:1])

    @property
    def model_outputs(self) -> list[Value]:
        """The terms' predictions as parts of the model's own graph, for an analysis of that."""
        return self.network.originals(term.prediction for term in self.terms.values())

    @property
    def compares_rows(self) -> bool:
        return any(term.compares_rows for term in self.terms.values())

    def total(self, outputs: Values) -> Value:
        """Add up the terms' means among these outputs, each by its share."""
        return add_up(outputs[mean_of(name)] * term.share for name, term in self.terms.items())

    def as_part_of(self, masses: Mapping[str, Any]) -> Objective:
        """Return what a batch adds to the objective of all the rows, which have these masses."""
        outputs = dict(self.function.outputs)
        for name in self.terms:
            whole = float(masses[mass_of(name)]) or 1.0
            outputs[mean_of(name)] = outputs[mean_of(name)] * outputs[mass_of(name)] / whole
        return replace(self, function=Function(self.function.inputs, outputs))

    def common_mass(self, outputs: Values, setting: str) -> Value:
        """Return the one weight of a batch's gradient, for when `setting` adds up several."""
        if len({term.mask for term in self.terms.values()}) > 1:
            raise ValueError(
                f"{setting} cannot be combined with several losses that ignore labels."
            )
        return outputs[mass_of(next(iter(self.terms)))]


def _check_whole_picture_targets(fields: Mapping[str, Field]) -> None:
    for key, field in fields.items():
        if key.startswith(target_key()) and sum(dim != 1 for dim in field.shape) > 1:
            raise ValueError(
                f"Images: augment moves the pixels, but not the targets, which have the shape "
                f"{field.shape} for each picture. Leave out augment, or change both in batches of "
                "your own."
            )


def _mean_and_mass(name: str, term: Term, data: Values) -> tuple[Value, Value]:
    losses, weights = term.losses, data.get(WEIGHT)
    if weights is not None and BATCH not in losses.shape[:1]:
        raise ValueError(
            f"the loss {name!r} is one number for the whole batch, so rows cannot be "
            "weighted. Give it one value for each row, or leave out the weights."
        )
    if weights is not None and weights.rank > 1 and term.mask is None:
        raise ValueError(
            f"the loss {name!r} has no value for each token or pixel, so class_weight cannot weigh "
            "those. Give it one for each, or weigh the classes inside it."
        )
    if term.mask is not None and weights is not None:
        spread = op.Unsqueeze(weights, list(range(weights.rank, term.mask.rank)))
        weights = term.mask * cast(spread, term.mask.dtype)
    weights = term.mask if weights is None else weights
    if weights is not None:
        return weighted_mean(losses, weights)
    return mean(losses), cast(count_rows(data), losses.dtype)


def count_rows(data: Values) -> Value:
    """Count the rows in a batch of these columns."""
    return op.Squeeze(op.Shape(list(data.values())[-1], end=1))


def add_up(values: Iterable[Value]) -> Value:
    """Add up values, in the type of the first."""
    return reduce(lambda a, b: a + cast(b, a.dtype), values)
