"""Asking teachers, which are ONNX models or fitted scikit-learn estimators, about some rows."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn.base import is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from onnxcustom.analysis.logits import find_scores
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.classifiers import class_labels
from onnxcustom.compiler.pipeline import Target
from onnxcustom.configurable import is_learner
from onnxcustom.data.classes import configured_labels
from onnxcustom.data.frames import is_by_name
from onnxcustom.fitting.run import Run
from onnxcustom.fitting.sessions import SessionCache
from onnxcustom.graph import Value
from onnxcustom.messages import few
from onnxcustom.processors.reader import Processors, Reader
from onnxcustom.step.network import Network
from onnxcustom.step.settings import target_of
from onnxcustom.tasks.base import Task
from onnxcustom.tasks.classification import Classification, distinct_scores, refuse_distances

_USUAL_OUTPUTS = ("logits", "probabilities", "output_probability", "prediction", "variable")
_NO_REGRESSOR = "{} is not a regressor. For classes, use DistilledClassifier."
_ROUNDING = 4e-6
"""What is left of 1 - p, where p is a float32 sum of votes that should be 1."""


class Opinion(NamedTuple):
    """What one teacher makes of the class of each row."""

    logits: np.ndarray
    classes: np.ndarray | None
    """The label of each column, unless the teacher does not say."""
    configured: np.ndarray | None = None
    """The names in its config.json, which count where the student's classes are among them."""

    def named_for(self, labels: Collection[Any]) -> Opinion:
        names = self.configured
        fits = names is not None and len(labels) > 0 and set(labels) <= set(names.tolist())
        return self._replace(classes=names) if self.classes is None and fits else self

    def softened(self, temperature: float) -> np.ndarray:
        return np.asarray(softmax(self.logits / temperature, axis=1))


class EstimatorTeacher:
    def __init__(self, estimator: Any, name: str) -> None:
        try:
            check_is_fitted(estimator)
        except NotFittedError:
            raise NotFittedError(
                f"{name}, a {type(estimator).__name__}, is not fitted. If it was, then clone has "
                "reset it, as searches and cross-validation do. Wrap the fitted teacher in "
                "sklearn.frozen.FrozenEstimator."
            ) from None
        self.estimator, self.name = estimator, name

    def opinion(self, X: Any, target: Target) -> Opinion:
        estimator, X = self.estimator, _unnamed(X)
        has_probabilities = hasattr(estimator, "predict_proba")
        has_scores = has_probabilities or hasattr(estimator, "decision_function")
        if is_regressor(estimator) or not has_scores or not hasattr(estimator, "classes_"):
            raise ValueError(
                f"{self.name} is not a classifier with predict_proba or decision_function. "
                "For a teacher that predicts numbers, use DistilledRegressor."
            )
        if has_probabilities:
            logits = _log(_matrix(estimator.predict_proba(X), self.name))
            if not _add_up(np.exp(logits)):
                raise ValueError(f"{self.name} is multilabel, or its probabilities are not finite.")
        else:
            if getattr(estimator, "decision_function_shape", None) == "ovo":
                raise ValueError(f"{self.name} scores pairs. Use decision_function_shape='ovr'.")
            logits = _matrix(estimator.decision_function(X), self.name)
        return _opinion(logits, np.asarray(estimator.classes_), self.name)

    def numbers(self, X: Any, target: Target) -> np.ndarray:
        if is_classifier(self.estimator) or not hasattr(self.estimator, "predict"):
            raise ValueError(_NO_REGRESSOR.format(self.name))
        return np.asarray(self.estimator.predict(_unnamed(X)), float)


class ModelTeacher:
    """An ONNX model, run in inference mode. Its session is kept from one call to the next."""

    def __init__(self, model: Any, name: str, constants: Any) -> None:
        self.bundle, self.name = Bundle.load(model), name
        self._constants = constants if isinstance(constants, Mapping) else {}
        self.classes = class_labels(self.bundle.structure(), self.bundle.arrays)
        self._processors = Processors(self.bundle, name)
        self._started: tuple[SessionCache, Run] | None = None

    def opinion(self, X: Any, target: Target) -> Opinion:
        opinion = self._opinion(X, target)
        return opinion._replace(configured=configured_labels(self.bundle, opinion.logits.shape[1]))

    def _opinion(self, X: Any, target: Target) -> Opinion:
        found = self._run(X, target, classifies=True)
        scores = _matrix(found["logits"], self.name)
        opinion = _opinion(scores, self.classes, self.name)
        if "probabilities" in found:
            # Logits keep the small probabilities that a temperature brings out. But not every
            # ending is their softmax: one class against the rest is not.
            if np.allclose(opinion.softened(1), found["probabilities"], atol=1e-4):
                return opinion
            return _opinion(_log(found["probabilities"]), self.classes, self.name)
        if scores.shape[1] > 1 and scores.min() > -1e-4 and _add_up(scores):
            shares = scores * (scores > _ROUNDING) if scores.shape[1] == 2 else scores
            return _opinion(_log(shares), self.classes, self.name)
        if "label" in found and self.classes is not None:
            chosen = self.classes[opinion.logits.argmax(axis=1)]
            if np.mean(chosen == found["label"].ravel()) < 0.9:  # as in an exported SVC
                raise ValueError(
                    f"the scores of {self.name} do not pick its own labels, so they are not "
                    "logits. Pass the fitted estimator, or export one that gives probabilities."
                )
        return opinion

    def numbers(self, X: Any, target: Target) -> np.ndarray:
        if self.classes is not None:
            raise ValueError(_NO_REGRESSOR.format(self.name))
        return self._run(X, target, classifies=False)["numbers"].astype(float)

    def _run(self, X: Any, target: Target, *, classifies: bool) -> dict[str, np.ndarray]:
        types = self._processors.inputs.types
        if is_by_name(X := _unnamed(X)):  # it may need fewer inputs than the student
            X = {name: X[name] for name in types if name in X}
        constants = {name: value for name, value in self._constants.items() if name in types}
        rows = Reader(self._processors, constants=constants).read(X)
        if self._started is None:
            network = Network(self.bundle, rows.fields, rows)
            reading = _TeacherTask(self._output(network), classifies=classifies)
            self._started = SessionCache(network), Run(self.bundle, reading, 0, {})
        sessions, run = self._started
        return sessions.predict(run, rows, None, target)

    def _output(self, network: Network) -> str:
        names = distinct_scores(network)
        usual = [name for name in names if name in _USUAL_OUTPUTS]
        if len(names) != 1 and len(usual) != 1:
            raise ValueError(
                f"{self.name} has the float outputs {few(names)}. Keep the one to learn from, with "
                "onnx.utils.extract_model."
            )
        return (usual or names)[0]


@dataclass(frozen=True, eq=False)
class _TeacherTask(Task):
    """What is read from a teacher. It has "probabilities" only if it is known to end in them."""

    classifies: bool = False

    def predictions(self, network: Network) -> dict[str, Value]:
        value = network.tensor(self.output)
        if not self.classifies:
            return {"numbers": network.by_row(value, self.output)}
        refuse_distances(network, self.output)
        found = Classification(self.output).predictions(network)
        if find_scores(value).link is not None:
            return found
        names = [name for name in network.graph.outputs if name.endswith("label")]
        labels = [network.by_row(network.tensor(name), name) for name in names]
        return dict(zip(("logits", "label"), (found["logits"], *labels)))


class Teachers:
    """The ``teachers`` parameter, loaded on first use, so that `partial_fit` keeps the sessions."""

    def __init__(self) -> None:
        self._given: list[Any] = []
        self._loaded: list[EstimatorTeacher | ModelTeacher] = []

    def following(self, teachers: Any, params: Mapping[str, Any]) -> Teachers:
        """Take the present parameters. Models share the student's constants and its device."""
        given = [*(teachers if isinstance(teachers, list | tuple) else [teachers])]
        given.append(params["constants"])
        if [*map(id, given)] != [*map(id, self._given)]:
            self.forget()
        self._given, self._teachers, self._params = given, teachers, params
        return self

    def forget(self) -> None:
        self._loaded = []

    def _each(self) -> list[tuple[EstimatorTeacher | ModelTeacher, Target]]:
        self._loaded = self._loaded or _load(self._teachers, self._params["constants"])
        return [(teacher, target_of(self._params)) for teacher in self._loaded]

    def opinions(self, X: Any) -> list[Opinion]:
        return [teacher.opinion(X, target) for teacher, target in self._each()]

    def mean(self, X: Any) -> np.ndarray:
        """Average the numbers that the teachers predict."""
        answers = [teacher.numbers(X, target) for teacher, target in self._each()]
        answers = [a.ravel() if a.size == len(a) else a for a in answers]
        if len(shapes := {a.shape for a in answers}) > 1:
            raise ValueError(f"the teachers' predictions differ in shape: {sorted(shapes)}.")
        if not np.isfinite(mean := np.mean(answers, axis=0)).all():
            raise ValueError("a teacher predicts NaN or infinity for some rows of X.")
        return np.asarray(mean)


def _load(teachers: Any, constants: Any) -> list[EstimatorTeacher | ModelTeacher]:
    named = {"the teacher": teachers}
    if isinstance(teachers, list | tuple):
        named = {f"teachers[{i}]": teacher for i, teacher in enumerate(teachers)}
    if teachers is None or not named:
        raise ValueError("teachers is empty. Give an ONNX model, a fitted estimator, or a list.")
    return [
        EstimatorTeacher(teacher, name)
        if _predicts_itself(teacher)
        else ModelTeacher(teacher, name, constants)
        for name, teacher in named.items()
    ]


def _predicts_itself(teacher: Any) -> bool:
    """Tell whether to ask a teacher itself. An `OnnxLearner`, say, stands for its model."""
    if is_learner(teacher):
        return bool(is_classifier(teacher) or is_regressor(teacher))
    return hasattr(teacher, "fit")


def _unnamed(X: Any) -> Any:
    """Return the student's only input without its name, which a teacher need not share."""
    return next(iter(X.values())) if is_by_name(X) and len(X) == 1 else X


def _matrix(scores: Any, name: str) -> np.ndarray:
    if isinstance(scores, list) or scores.ndim > 2:
        raise ValueError(f"{name} gives several classes for each row. Distillation needs one.")
    return np.asarray(scores, float).reshape(len(scores), -1)


def _add_up(probabilities: np.ndarray) -> bool:
    return np.allclose(probabilities.sum(axis=1), 1, atol=1e-3)


def _log(probabilities: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(np.maximum(probabilities, 0, dtype=float)))


def _opinion(logits: np.ndarray, classes: np.ndarray | None, name: str) -> Opinion:
    if logits.shape[1] == 1 and (classes is None or len(classes) == 2):
        logits = np.hstack([np.zeros_like(logits), logits])
    if classes is not None and classes.shape != logits.shape[1:]:
        raise ValueError(f"{name} has {len(classes)} classes, but gives {logits.shape[1]} scores.")
    if not np.isfinite(logits.max(axis=1)).all():
        raise ValueError(f"{name} gives NaN or infinity for some rows of X.")
    return Opinion(logits, classes)
