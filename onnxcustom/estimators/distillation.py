"""Training a small model on what larger ones predict."""

from __future__ import annotations

from dataclasses import replace
from operator import attrgetter
from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator

from onnxcustom.estimators.base import OnnxEstimator
from onnxcustom.estimators.callbacks import callbacks_of
from onnxcustom.estimators.classifier import OnnxClassifier
from onnxcustom.estimators.regressor import OnnxRegressor
from onnxcustom.models.recipe import Recipe
from onnxcustom.step.reducer import ALONE, Reducer
from onnxcustom.tasks.distillation import DistilledClassification, DistilledRegression
from onnxcustom.tasks.teachers import Teachers


class _Distilled(OnnxEstimator):
    """An estimator that takes its settings from ``student``."""

    student: Any
    teachers: Any
    _plain: ClassVar[type[OnnxEstimator]]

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
        params, known = super()._params(), self.__dict__.setdefault("_teachers", Teachers())
        own = {name: vars(self)[name] for name in vars(self).keys() & {"alpha", "temperature"}}
        return params | own | {"teachers": known.following(self.teachers, params)}

    def _train(self, method: str, data: dict[str, Any], reducer: Reducer = ALONE) -> Self:
        if callbacks_of(self._options):
            raise ValueError(f"call set_callbacks on the {type(self).__name__}, not its student.")
        if method == "fit":
            self._params()["teachers"].forget()  # a teacher's file may have changed
        return super()._train(method, data, reducer)

    @property
    def student_(self) -> OnnxEstimator:
        """A copy of the trained student as a plain estimator, whose pickle holds no teacher."""
        run = replace(self._require_fit(), task=self._task, history=self.history_)
        student = self._plain(**self._options.get_params(deep=False))
        fitted = {name: value for name, value in vars(self).items() if name.endswith("_")}
        student._adopt(run, self._trainer.origin, fitted)
        student._trainer.chosen = self._trainer.chosen
        return student

    @property
    def settings_(self) -> dict[str, Any]:
        """The student's settings, in the form that ``set_params`` takes here."""
        if isinstance(self.student, self._plain):
            return {f"student__{name}": value for name, value in super().settings_.items()}
        return {"student": self._plain(self.student, **super().settings_)}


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

    task, _plain = DistilledClassification, OnnxClassifier

    def __init__(
        self, student: Any, teachers: Any, *, temperature: float = 2.0, alpha: float = 0.5
    ) -> None:
        self.student = student
        self.teachers = teachers
        self.temperature = temperature
        self.alpha = alpha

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

    task, _plain = DistilledRegression, OnnxRegressor

    def __init__(self, student: Any, teachers: Any, *, alpha: float = 0.5) -> None:
        self.student = student
        self.teachers = teachers
        self.alpha = alpha

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        return tags
