"""The tasks of distillation, in which the teachers' answers are a second target."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxcustom.data.classes import match_classes
from onnxcustom.data.labels import seen_classes
from onnxcustom.data.rows import SOFT, Arrays, target_key
from onnxcustom.graph import Value, op
from onnxcustom.graph.tensors import softplus
from onnxcustom.messages import few
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.stored.pickling import stored_task
from onnxcustom.tasks.classification import Classification
from onnxcustom.tasks.regression import Regression
from onnxcustom.tasks.teachers import Opinion
from onnxcustom.training import KLDivergence
from onnxcustom.training.losses import two_columns


@dataclass(frozen=True)
class SoftTarget:
    """What the tasks here take in place of y."""

    y: Any
    """The true targets, or None."""
    answers: Any
    """An `Opinion` from each teacher of classes, or the mean of the teachers' numbers."""


def _mixed(soft: Term, hard: dict[str, Term], alpha: float) -> dict[str, Term]:
    if not hard:
        return {"teachers": soft}
    (term,) = hard.values()
    return {"teachers": replace(soft, share=alpha), "labels": replace(term, share=1 - alpha)}


@stored_task
@dataclass(frozen=True, eq=False, kw_only=True)
class TaughtClassification(Classification):
    dtype: str
    temperature: float
    alpha: float
    unnamed: np.ndarray | None = None
    """The class of each column of a teacher that names none. None is the sorted classes."""
    taught: np.ndarray | None = None
    """The student's columns that the teachers have a say on. None is all of them."""

    def for_old_classes(self, answers: Sequence[Opinion]) -> TaughtClassification:
        """The task of a student that has gained classes, which its teachers are not to suppress."""
        count = max((a.logits.shape[1] for a in answers if a.classes is None), default=0)
        task = replace(self, unnamed=self.classes[:count], taught=np.arange(len(self.classes)))
        return replace(task, taught=np.unique(np.concatenate([*map(task._columns, answers)])))

    def encode(self, y: Any) -> Arrays:
        soft = np.zeros((len(y.answers[0].logits), len(self.classes)))
        for opinion in y.answers:
            soft[:, self._columns(opinion)] += opinion.softened(self.temperature) / len(y.answers)
        return ({} if y.y is None else super().encode(y.y)) | {SOFT: soft.astype(self.dtype)}

    def _columns(self, opinion: Opinion) -> np.ndarray:
        """The student's column for each of a teacher's."""
        columns = {label: i for i, label in enumerate(self.classes.tolist())}
        opinion, count = opinion.named_for(columns), opinion.logits.shape[1]
        if self.taught is not None:
            taught = set(self.taught.tolist())
            columns = {label: i for label, i in columns.items() if i in taught}
            if opinion.configured is not None and {*opinion.configured.tolist()} <= columns.keys():
                opinion = opinion.named_for(opinion.configured.tolist())
        order = np.sort(self.classes) if self.unnamed is None else self.unnamed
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
        scores, t = self._scores(network), self.temperature
        z = scores.logits
        if scores.link == "sigmoid" and z.shape[-1] != 1:
            z = -softplus(-z)  # one class against the rest: the logs of their probabilities
        z, shares = two_columns(z), data[SOFT]
        if self.taught is not None:
            z, shares = (op.Gather(x, self.taught, axis=-1) for x in (z, shares))
        soft = Term(scores.logits, t * t * KLDivergence().loss(z / t, shares))
        hard = super().terms(network, data) if target_key() in data else {}
        return _mixed(soft, hard, self.alpha)


@stored_task
@dataclass(frozen=True, eq=False, kw_only=True)
class TaughtRegression(Regression):
    alpha: float

    def encode(self, y: Any) -> Arrays:
        soft = super().encode(y.answers)[target_key()]
        hard = {} if y.y is None else super().encode(y.y)
        if hard and hard[target_key()].shape[1:] != soft.shape[1:]:
            raise ValueError(
                f"y has the shape {y.y.shape}, but the teachers predict {y.answers.shape}."
            )
        return hard | {SOFT: soft}

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        (soft,) = super().terms(network, {target_key(): data[SOFT]}).values()
        hard = super().terms(network, data) if target_key() in data else {}
        return _mixed(soft, hard, self.alpha)


def all_classes(target: SoftTarget, declared: Any, *, adds: bool = False) -> np.ndarray:
    """The sorted labels of the teachers and of y. If y `adds` classes, it may lack theirs too."""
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
    """The classes of a teacher that has no labels, and more columns than there are `known`."""
    try:
        return match_classes(known, None, count) if len(known) else np.arange(count)
    except ValueError:
        raise ValueError(
            f"a teacher scores {count} unnamed classes, which cannot be matched to the labels "
            f"{few(known)}. Number those from 0, or declare all with partial_fit(classes=...)."
        ) from None


def warn_of_untaught(target: SoftTarget, classes: np.ndarray) -> None:
    if all(opinion.classes is not None for opinion in target.answers):
        taught = {label for opinion in target.answers for label in opinion.classes.tolist()}
        if untaught := [label for label in classes.tolist() if label not in taught]:
            message = f"No teacher knows the classes {few(untaught)}, so they teach against them."
            warnings.warn(f"{message} A lower alpha gives y more say.", stacklevel=2)
