"""Training a small model on what larger ones predict."""

from __future__ import annotations

from dataclasses import fields, replace
from operator import attrgetter
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator

from onnxcustom.data.classes import Settled, declared_order
from onnxcustom.data.rows import Arrays, Rows, target_key
from onnxcustom.estimators.base import OnnxEstimator
from onnxcustom.estimators.callbacks import callbacks_of
from onnxcustom.estimators.classifier import OnnxClassifier
from onnxcustom.estimators.regressor import OnnxRegressor
from onnxcustom.models.head import keeps_classes
from onnxcustom.models.recipe import LastLayer, Recipe
from onnxcustom.step.network import Network
from onnxcustom.step.reducer import ALONE, Reducer
from onnxcustom.tasks.classification import Classification
from onnxcustom.tasks.distillation import (
    SoftTarget,
    TaughtClassification,
    TaughtRegression,
    all_classes,
    warn_of_untaught,
)
from onnxcustom.tasks.regression import Regression
from onnxcustom.tasks.teachers import Teacher, read_teachers
from onnxcustom.training.base import check_number
from onnxcustom.training.portable import TrainingStep


class _Distilled(OnnxEstimator):
    """An estimator that takes its settings from ``student``, and adds ``teachers`` to y."""

    student: Any
    teachers: Any
    alpha: float
    _plain: ClassVar[type[OnnxEstimator]]
    _plain_task: ClassVar[Any]
    _loaded: tuple[list[Any], list[Teacher]]
    """The entries of ``teachers``, then ``constants``; and what was read from them."""

    @property
    def _options(self) -> OnnxEstimator:
        if isinstance(self.student, self._plain):
            return self.student
        if isinstance(self.student, BaseEstimator) and not isinstance(self.student, Recipe):
            raise ValueError(
                f"student must be an {self._plain.__name__}, an ONNX model or a recipe, not "
                f"{type(self.student).__name__}."
            )
        return self._plain(self.student)

    def _params(self) -> dict[str, Any]:
        return super()._params() | self._mix()

    def _task_settings(self) -> dict[str, Any]:
        return super()._task_settings() | self._mix()

    def _fit(self, data: dict[str, Any], reducer: Reducer = ALONE) -> Self:
        self.__dict__.pop("_loaded", None)  # a teacher's file may have changed
        return super()._fit(data, reducer)

    def training_step(self, X: Any, y: Any = None, *, target: str = "cpu") -> TrainingStep:
        """One whole step as a plain ONNX model. The teachers' answers are ``target.teachers``."""
        return super().training_step(X, y, target=target)

    @property
    def student_(self) -> OnnxEstimator:
        """A copy of the trained student as a plain estimator, whose pickle holds no teacher."""
        run = self._require_fit()
        task = {field.name: getattr(run.task, field.name) for field in fields(self._plain_task)}
        plain = replace(run, task=self._plain_task(**task), history=self.history_)
        student = self._plain(**self._options.get_params(deep=False))
        student.__dict__.update({k: v for k, v in vars(self).items() if k.endswith("_")})
        student._adopt(plain, self._trainer.origin)
        student._chosen = self._chosen
        return student

    @property
    def settings_(self) -> dict[str, Any]:
        """The student's settings, in the form that ``set_params`` takes here."""
        if isinstance(self.student, self._plain):
            return {f"student__{name}": value for name, value in super().settings_.items()}
        return {"student": self._plain(self.student, **super().settings_)}

    def _mix(self) -> dict[str, Any]:
        """The fields that the task has beside those of a plain one."""
        check_number("alpha", self.alpha, "[0, 1]")
        return {"alpha": float(self.alpha)}

    def _target_for(self, X: Any, y: Any) -> Any:
        if y is None and not self.alpha:
            raise ValueError("alpha=0 cannot be combined with y=None: nothing is left to learn.")
        if callbacks_of(self._options):
            raise ValueError(f"call set_callbacks on the {type(self).__name__}, not its student.")
        answers = self._answers(X)
        return SoftTarget(None if y is None else self._read_target(y), answers)

    def _has_positions(self, X: Any, y: Any, sizes: tuple[Any, ...]) -> bool:
        return isinstance(y.answers, np.ndarray) and super()._has_positions(X, y.answers, sizes)

    def _answers(self, X: Any) -> Any:
        raise NotImplementedError

    def _teachers(self) -> list[Teacher]:
        """They are read again only when they change, so that `partial_fit` keeps their sessions."""
        given = list(self.teachers) if isinstance(self.teachers, list | tuple) else [self.teachers]
        given.append(constants := self._options.constants)
        if "_loaded" not in vars(self) or [*map(id, given)] != [*map(id, self._loaded[0])]:
            self._loaded = given, read_teachers(self.teachers, constants)
        return self._loaded[1]

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["attributes"].pop("_loaded", None)
        return state


# The student's settings can be read here too, as ``distilled.max_iter``. They are set on it alone.
for _name in OnnxClassifier._get_param_names():
    setattr(_Distilled, _name, property(attrgetter(f"_options.{_name}")))


class DistilledClassifier(_Distilled, OnnxClassifier):
    """Train a student on the class probabilities of one or more teachers, and on the labels.

    The loss is ``alpha * T**2 * KL(teachers, student) + (1 - alpha) * the student's own loss``,
    where both sides of the divergence are softened by the temperature T. ``fit`` runs the teachers
    once on X. With ``y=None`` the student learns from them alone, and so it is for the validation
    loss with ``y_val=None``. ``partial_fit`` only needs ``classes`` if the teachers do not name
    them. If the student's model is ``Head(..., keep_classes=True)``, the divergence is taken among
    the classes that the teachers know.

    Parameters
    ----------
    student : OnnxClassifier, model or recipe
        The model to train, with its training settings. It is never changed.
    teachers : teacher or list of teachers
        Each is an ONNX model (a proto, bytes or a path) or a fitted scikit-learn classifier; wrap
        that in ``FrozenEstimator`` to keep it fitted through ``clone``. Their softened
        probabilities are matched by label and averaged.
    temperature : float, default=2.0
        Divides the logits. The higher, the more the unlikely classes count.
    alpha : float, default=0.5
        The teachers' share of the loss. With ``y=None`` they have all of it.

    Attributes
    ----------
    student_ : OnnxClassifier
        A copy of the trained student as a plain estimator, whose pickle holds no teacher.

    Notes
    -----
    The other attributes are those of `OnnxClassifier`. ``history_`` also has the loss's two parts,
    as ``loss_teachers`` and ``loss_labels``.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.ensemble import RandomForestClassifier
    >>> from onnxcustom import MLP, DistilledClassifier, OnnxClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> forest = RandomForestClassifier(10, random_state=0).fit(X, y)
    >>> student = OnnxClassifier(MLP((8,)), learning_rate=0.05, tol=None, random_state=0)
    >>> DistilledClassifier(student, forest).fit(X).score(X, y) > 0.95
    True
    """

    _plain, _plain_task = OnnxClassifier, Classification

    def __init__(
        self, student: Any, teachers: Any, *, temperature: float = 2.0, alpha: float = 0.5
    ) -> None:
        self.student = student
        self.teachers = teachers
        self.temperature = temperature
        self.alpha = alpha

    def _mix(self) -> dict[str, Any]:
        check_number("temperature", self.temperature, "(0, inf)")
        return super()._mix() | {"temperature": float(self.temperature)}

    def _answers(self, X: Any) -> Any:
        return [teacher.opinion(X, self._target()) for teacher in self._teachers()]

    def _last_layer(self, y: Any, classes: Any, rank: int) -> LastLayer:
        known = all_classes(y, classes, adds=keeps_classes(self._options.model))
        return super()._last_layer(known, known, rank)

    def _new_task(self, network: Network, y: Any, classes: Any) -> TaughtClassification:
        known = all_classes(y, classes, adds=(adds := keeps_classes(self._options.model)))
        if not adds:
            warn_of_untaught(y, known)
        order = declared_order(classes, known)
        task = super()._new_task(network, known, known if order is None else order)
        if isinstance(classes, Settled):
            task, order = replace(task, classes=np.asarray(classes)), None
        dtype = task.predictions(network)["logits"].dtype.str
        taught = TaughtClassification(**vars(task), dtype=dtype, unnamed=order, **self._mix())
        return taught.for_old_classes(y.answers) if adds else taught

    def _class_weights(
        self, targets: Arrays, weights: np.ndarray | None, reducer: Reducer
    ) -> np.ndarray | None:
        if self._options.class_weight is not None and target_key() not in targets:
            raise ValueError("class_weight cannot be combined with y=None. Use sample_weight.")
        return super()._class_weights(targets, weights, reducer)

    def _strata(self, rows: Rows) -> np.ndarray | None:
        return super()._strata(rows) if target_key() in rows.columns else None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.target_tags.required = False
        return tags


class DistilledRegressor(_Distilled, OnnxRegressor):
    """Train a student on the mean prediction of one or more teachers, and on y.

    The student's own loss is taken against each of the two, and they are mixed by ``alpha``.

    Parameters
    ----------
    student : OnnxRegressor, model or recipe
        The model to train, with its training settings. It is never changed.
    teachers : teacher or list of teachers
        Each is an ONNX model (a proto, bytes or a path) or a fitted scikit-learn regressor; wrap
        that in ``FrozenEstimator`` to keep it fitted through ``clone``.
    alpha : float, default=0.5
        The teachers' share of the loss. With ``y=None`` they have all of it.

    Attributes
    ----------
    student_ : OnnxRegressor
        A copy of the trained student as a plain estimator, whose pickle holds no teacher.

    Notes
    -----
    The other attributes are those of `OnnxRegressor`. ``history_`` also has the loss's two parts,
    as ``loss_teachers`` and ``loss_labels``.

    Examples
    --------
    >>> from sklearn.datasets import make_regression
    >>> from sklearn.linear_model import Ridge
    >>> from onnxcustom import MLP, DistilledRegressor, OnnxRegressor
    >>> X, y = make_regression(n_features=3, random_state=0)
    >>> student = OnnxRegressor(MLP(()), optimizer="sgd", learning_rate=0.1, random_state=0)
    >>> round(DistilledRegressor(student, Ridge().fit(X, y)).fit(X).score(X, y), 2)
    1.0
    """

    _plain, _plain_task = OnnxRegressor, Regression

    def __init__(self, student: Any, teachers: Any, *, alpha: float = 0.5) -> None:
        self.student = student
        self.teachers = teachers
        self.alpha = alpha

    def _answers(self, X: Any) -> Any:
        answers = [teacher.numbers(X, self._target()) for teacher in self._teachers()]
        answers = [a.ravel() if a.size == len(a) else a for a in answers]
        if len(shapes := {a.shape for a in answers}) > 1:
            raise ValueError(f"the teachers' predictions differ in shape: {sorted(shapes)}.")
        if not np.isfinite(mean := np.mean(answers, axis=0)).all():
            raise ValueError("a teacher predicts NaN or infinity for some rows of X.")
        return mean

    def _last_layer(self, y: Any, classes: None, rank: int) -> LastLayer:
        return super()._last_layer(y.answers, classes, rank)

    def _quantities(self, X: Any, y: Any) -> tuple[Any, Any]:
        return super()._quantities(X, y.answers if y.y is None else y.y)

    def _new_task(self, network: Network, y: Any, classes: None) -> TaughtRegression:
        task = super()._new_task(network, y.answers if y.y is None else y.y, classes)
        return TaughtRegression(**vars(task), **self._mix())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        return tags
