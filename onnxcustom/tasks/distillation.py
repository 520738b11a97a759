"""Distillation: a task that wraps the student's, and adds the teachers' answers as a target."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from onnxcustom.data.classes import declared_order, match_classes
from onnxcustom.data.labels import read_labels, seen_classes
from onnxcustom.data.rows import SOFT, Rows, target_key
from onnxcustom.graph import Value, op
from onnxcustom.graph.tensors import softplus
from onnxcustom.messages import few
from onnxcustom.models.head import keeps_classes
from onnxcustom.models.recipe import LastLayer
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.stored.pickling import NOT_STORED
from onnxcustom.tasks.base import Task
from onnxcustom.tasks.classification import Classification
from onnxcustom.tasks.regression import Regression, read_numbers
from onnxcustom.tasks.teachers import Opinion
from onnxcustom.training import KLDivergence
from onnxcustom.training.base import check_number
from onnxcustom.training.losses import two_columns


@dataclass(frozen=True)
class SoftTarget:
    """What the tasks here take in place of y."""

    y: Any
    """The true targets, or None."""
    answers: Any
    """An `Opinion` from each teacher of classes, or the mean of the teachers' numbers."""


@dataclass(frozen=True, eq=False)
class Distillation(Task):
    """The wrapped task holds the output and the loss, and does all the predicting."""

    student: Any = None
    alpha: float = 0.5
    teachers: Any = field(default=None, metadata=NOT_STORED)

    def configured(self, params: Mapping[str, Any]) -> Self:
        check_number("alpha", params["alpha"], "[0, 1]")
        task = super().configured(params)
        return replace(task, alpha=float(params["alpha"]), teachers=params["teachers"])

    def with_loss(self, loss: Any) -> Self:
        return replace(self, student=self.student.with_loss(loss))

    @property
    def plain(self) -> Any:
        return self.student

    def read_target(self, X: Any, y: Any) -> SoftTarget:
        if y is None and not self.alpha:
            raise ValueError("alpha=0 cannot be combined with y=None: nothing is left to learn.")
        return self._taught(X, y)

    def _taught(self, X: Any, y: Any) -> SoftTarget:
        raise NotImplementedError

    def _mixed(self, soft: Term, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        if target_key() not in data:
            return {"teachers": soft}
        (hard,) = self.student.terms(network, data).values()
        shares = {"teachers": (soft, self.alpha), "labels": (hard, 1 - self.alpha)}
        return {name: replace(term, share=share) for name, (term, share) in shares.items()}


@dataclass(frozen=True, eq=False)
class DistilledClassification(Distillation):
    student: Classification = field(default_factory=Classification)
    temperature: float = 2.0
    adds_classes: bool = False
    """Whether the student has gained classes, which its teachers are not to suppress."""
    dtype: str = "<f4"
    unnamed: np.ndarray | None = None
    """The class of each column of a teacher that names none. None is the sorted classes."""
    taught: np.ndarray | None = None
    """The student's columns that the teachers have a say on. None is all of them."""

    def configured(self, params: Mapping[str, Any]) -> Self:
        check_number("temperature", temperature := params["temperature"], "(0, inf)")
        task, adds = super().configured(params), keeps_classes(params["model"])
        return replace(task, temperature=float(temperature), adds_classes=adds)

    def _taught(self, X: Any, y: Any) -> SoftTarget:
        answers = self.teachers.opinions(X)
        return SoftTarget(None if y is None else read_labels(y), answers)

    def has_positions(self, X: Any, y: Any, sizes: tuple[Any, ...]) -> bool:
        return False

    def last_layer(self, y: Any, classes: Any, rank: int) -> LastLayer:
        known = _all_classes(y, classes, adds=self.adds_classes)
        return self.student.last_layer(known, known, rank)

    def fitted(self, network: Network, y: Any, classes: Any) -> Self:
        known = _all_classes(y, classes, adds=self.adds_classes)
        if not self.adds_classes:
            _warn_of_untaught(y, known)
        order, student = declared_order(classes, known), replace(self.student, output=self.output)
        student = student.fitted(network, known, known if order is None else order)
        dtype = student.predictions(network)["logits"].dtype.str
        task = replace(self, output=student.output, student=student, dtype=dtype, unnamed=order)
        if not self.adds_classes:
            return task
        count = max((a.logits.shape[1] for a in y.answers if a.classes is None), default=0)
        task = replace(
            task, unnamed=student.classes[:count], taught=np.arange(len(student.classes))
        )
        return replace(task, taught=np.unique(np.concatenate([*map(task._columns, y.answers)])))

    def reordered(self, classes: Any) -> Self:
        return replace(self, student=self.student.reordered(classes))

    def encode(self, y: Any, rows: Rows) -> dict[str, Any]:
        soft = np.zeros((len(y.answers[0].logits), len(self.student.classes)))
        for opinion in y.answers:
            soft[:, self._columns(opinion)] += opinion.softened(self.temperature) / len(y.answers)
        hard = {} if y.y is None else self.student.encode(y.y, rows)
        return hard | {SOFT: soft.astype(self.dtype)}

    def _columns(self, opinion: Opinion) -> np.ndarray:
        """Find the student's column for each of a teacher's."""
        columns = {label: i for i, label in enumerate(self.student.classes.tolist())}
        opinion, count = opinion.named_for(columns), opinion.logits.shape[1]
        if self.taught is not None:
            taught = set(self.taught.tolist())
            columns = {label: i for label, i in columns.items() if i in taught}
            if opinion.configured is not None and {*opinion.configured.tolist()} <= columns.keys():
                opinion = opinion.named_for(opinion.configured.tolist())
        order = np.sort(self.student.classes) if self.unnamed is None else self.unnamed
        if opinion.classes is None and count == len(order):
            opinion = opinion._replace(classes=order)
        if opinion.classes is None or not set(opinion.classes.tolist()) <= columns.keys():
            own = f"{count} unnamed" if opinion.classes is None else few(opinion.classes)
            raise ValueError(
                f"a teacher has the classes {own}, but the student has {few(columns)}"
                + ("." if self.taught is None else " to learn from teachers.")
            )
        return np.array([columns[label] for label in opinion.classes.tolist()])

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        scores, t = self.student.scores(network), self.temperature
        z = scores.logits
        if scores.link == "sigmoid" and z.shape[-1] != 1:
            z = -softplus(-z)  # one class against the rest: the logs of their probabilities
        z, shares = two_columns(z), data[SOFT]
        if self.taught is not None:
            z, shares = (op.Gather(x, self.taught, axis=-1) for x in (z, shares))
        soft = Term(scores.logits, t * t * KLDivergence().loss(z / t, shares))
        return self._mixed(soft, network, data)


@dataclass(frozen=True, eq=False)
class DistilledRegression(Distillation):
    student: Regression = field(default_factory=Regression)

    def _taught(self, X: Any, y: Any) -> SoftTarget:
        answers = self.teachers.mean(X)
        return SoftTarget(None if y is None else read_numbers(y), answers)

    def has_positions(self, X: Any, y: Any, sizes: tuple[Any, ...]) -> bool:
        return self.student.has_positions(X, y.answers, sizes)

    def last_layer(self, y: Any, classes: Any, rank: int) -> LastLayer:
        return self.student.last_layer(y.answers, classes, rank)

    def quantities(self, y: Any) -> Any:
        return self.student.quantities(y.answers if y.y is None else y.y)

    def fitted(self, network: Network, y: Any, classes: Any) -> Self:
        student = replace(self.student, output=self.output)
        student = student.fitted(network, y.answers if y.y is None else y.y, classes)
        return replace(self, output=student.output, student=student)

    def encode(self, y: Any, rows: Rows) -> dict[str, Any]:
        soft = self.student.encode(y.answers, rows)[target_key()]
        hard = {} if y.y is None else self.student.encode(y.y, rows)
        if hard and hard[target_key()].shape[1:] != soft.shape[1:]:
            raise ValueError(
                f"y has the shape {y.y.shape}, but the teachers predict {y.answers.shape}."
            )
        return hard | {SOFT: soft}

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        (soft,) = self.student.terms(network, {target_key(): data[SOFT]}).values()
        return self._mixed(soft, network, data)


def _all_classes(target: SoftTarget, declared: Any, *, adds: bool) -> np.ndarray:
    """Sort the labels of the teachers and of y. If y `adds` classes, it may lack theirs too."""
    if target.y is not None and target.y.shape[1:] not in ((), (1,)):
        raise ValueError(f"y has the shape {target.y.shape}. Distillation needs one class a row.")
    given = target.y if declared is None else declared
    own = (
        []
        if given is None
        else [seen_classes(np.empty(0) if target.y is None else target.y, declared)]
    )
    said = [*own, *(opinion.classes for opinion in target.answers if opinion.classes is not None)]
    answers = [
        a.named_for([label for own in said for label in own.tolist()]) for a in target.answers
    ]
    named = [opinion.classes for opinion in answers if opinion.classes is not None]
    seen, taught = ({label for a in arrays for label in a.tolist()} for arrays in (own, named))
    is_mixed = len({isinstance(label, str) for label in seen | taught}) > 1
    if is_mixed or not (adds or seen <= taught or taught <= seen):
        raise ValueError(
            f"the teachers have the classes {', '.join(map(few, named))}, and y has "
            f"{few(sorted(seen))}. Classes are matched by label, so all must use the same labels."
        )
    known = own[0] if own and seen >= taught else np.array(sorted(taught | seen))
    if adds and len(known):
        return known
    for logits, classes, _ in answers:
        count = logits.shape[1]
        if classes is None and len(known) != count:
            known = _numbered(known, count)
    return known


def _numbered(known: np.ndarray, count: int) -> np.ndarray:
    """Number the classes of a teacher without labels, which has more than are `known`."""
    try:
        return match_classes(known, None, count) if len(known) else np.arange(count)
    except ValueError:
        raise ValueError(
            f"a teacher scores {count} unnamed classes, which cannot be matched to the labels "
            f"{few(known)}. Number those from 0, or declare all with partial_fit(classes=...)."
        ) from None


def _warn_of_untaught(target: SoftTarget, classes: np.ndarray) -> None:
    if all(opinion.classes is not None for opinion in target.answers):
        taught = {label for opinion in target.answers for label in opinion.classes.tolist()}
        if untaught := [label for label in classes.tolist() if label not in taught]:
            message = f"No teacher knows the classes {few(untaught)}, so they teach against them."
            warnings.warn(f"{message} A lower alpha gives y more say.", stacklevel=2)
