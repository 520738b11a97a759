"""scikit-learn's contract, which all the estimators share."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, ClassVar, Self

from sklearn.callback import CallbackSupportMixin

from onnxcustom.configurable import Configurable
from onnxcustom.data.containers import unwrapped
from onnxcustom.data.rows import Arrays
from onnxcustom.estimators import steps, training
from onnxcustom.estimators.conversion import ConvertibleMixin
from onnxcustom.estimators.prediction import Predictor
from onnxcustom.estimators.resolving import chosen_settings
from onnxcustom.estimators.results import ResultsMixin
from onnxcustom.fitting.run import Run
from onnxcustom.fitting.trainer import Trainer
from onnxcustom.models import MLP
from onnxcustom.processors.reader import Processors
from onnxcustom.step.parameters import STAND_INS, TABLE, Parameters, is_auto
from onnxcustom.step.reducer import ALONE, Reducer
from onnxcustom.step.settings import OF_THE_MODEL, model_snapshot
from onnxcustom.stored import migrations, pickling, resuming
from onnxcustom.stored.folder import Folder
from onnxcustom.stored.steps import read_step
from onnxcustom.tasks.base import Task
from onnxcustom.training import TrainingStep
from onnxcustom.training.names import choose

_NOT_PICKLED = ("_trainer", "_teachers", "_callback_fit_ctx", "_skl_callbacks_to_teardown")


class OnnxEstimator(Parameters, ResultsMixin, ConvertibleMixin, CallbackSupportMixin, Configurable):
    """The base of the estimators. A subclass is a docstring, a signature and a choice of `Task`.

    The parameters are those of `OnnxClassifier`, without ``class_weight``; `with_parameters` adds
    more. The class attribute ``task`` is the subclass of `Task` that says what y means.

    Examples
    --------
    >>> from onnxcustom import OnnxRegressor
    >>> from onnxcustom.extending import OnnxEstimator
    >>> class Forecaster(OnnxEstimator):
    ...     task = OnnxRegressor.task
    >>> forecaster = Forecaster(max_iter=0).fit([[0.0], [1.0]], [1.0, 3.0])
    >>> forecaster.outputs([[2.0]])["prediction"].shape
    (1, 1)
    """

    task: ClassVar[type[Task]]

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Train from the weights in the model, or with ``warm_start`` from the last ones.

        If it raises, the estimator is as it was. Ctrl-C ends it with a warning, and keeps what
        has been learned.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame, dict of arrays by input name, or batches
            An array may be memory-mapped, or a Dask array. Batches are an iterable of ``(X, y)``
            or ``(X, y, sample_weight)``, which is read once in each epoch; each is one step.
        y : array, or None with batches
            The target of each row.
        sample_weight : array of shape (n_samples,), optional
            How much each row counts in the mean loss.
        X_val, y_val : optional
            Data on which the loss and ``scoring`` are measured after each epoch. ``X_val`` may be
            batches too.

        Returns
        -------
        self
        """
        return self._train("fit", arguments(X, y, sample_weight, X_val, y_val))

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train for one more epoch, on these rows. The optimizer and the schedule carry on.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        self
        """
        return self._train("partial_fit", arguments(X, y, sample_weight))

    def _train(self, method: str, data: dict[str, Any], reducer: Reducer = ALONE) -> Self:
        data = data | {name: type(self).task.as_rows(data[name]) for name in ("X", "X_val")}
        if method == "fit":
            training.fit(self, data, reducer)
        else:
            training.partial_fit(self, data)
        return self

    def outputs(self, X: Any, name: str | None = None) -> Arrays:
        """Compute the arrays that the other predictions are made from, by name; or just one."""
        return Predictor(self).outputs(X, name)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Score the model on these rows or batches, as its task does. Greater is better."""
        return Predictor(self).score(X, y, sample_weight)

    def load_checkpoint(self, checkpoint: Any = None, *, epoch: int | None = None) -> Self:
        """Become fitted from a checkpoint, with no need for the data. The parameters are kept.

        Parameters
        ----------
        checkpoint : path or Checkpoint, optional
            By default the estimator's own. A run may be writing to it.
        epoch : int, optional
            By default the latest, with the best weights restored if the run has early stopping.

        Returns
        -------
        self
        """
        params = self._params()
        folder = Folder(params["checkpoint"] if checkpoint is None else checkpoint)
        attributes, run = resuming.load(folder, epoch, self)
        self._adopt(run, model_snapshot(params), attributes)
        self._trainer.chosen = chosen_settings(params, run.choices)
        return self

    def _adopt(self, run: Run, origin: Any, attributes: dict[str, Any] | None = None) -> None:
        """Become fitted with a run, and with these `attributes` in place of the fitted ones."""
        if attributes is not None:
            unfitted = {name: value for name, value in vars(self).items() if name[-1] != "_"}
            self.__dict__ = unfitted | attributes
        self._trainer = Trainer(run, Processors(run.bundle, type(self).__name__), origin)

    def training_step(self, X: Any, y: Any = None, *, target: str = "cpu") -> TrainingStep:
        """Export one whole step as a plain ONNX model, with the state that it starts from.

        That is the state after the last fit, if there was one. The estimator does not change.
        Several targets are called ``target.<output>``, the teachers' answers
        ``target.teachers``, and the inputs of a second item ``item1.<input>``. A language model's
        target is each next token, or -100.

        Parameters
        ----------
        X, y
            Rows as for `fit`. They only set the types, sizes and classes, and the statistics of a
            new ``MLP(standardize=True)``.
        target : {"cpu", "gpu"}, default="cpu"
            A step for "gpu" has no float64 and avoids the operators that WebGPU lacks, so its
            tensors stay on the device. A CPU runs it too.

        Returns
        -------
        TrainingStep
        """
        return steps.training_step(self, unwrapped(X), unwrapped(y), target)

    def load_state(self, step: Any, X: Any, y: Any = None) -> Self:
        """Become fitted with the state of a step that was trained elsewhere.

        Parameters
        ----------
        step : TrainingStep or path
            From `training_step`; or the folder that one is saved in.
        X, y
            Rows as for `fit`. They only set the types, sizes and classes.

        Returns
        -------
        self
        """
        steps.load_state(self, read_step(step), unwrapped(X), unwrapped(y))
        return self

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as in scikit-learn.

        A nested one turns a name into its component: with ``optimizer="sgd"``, setting
        ``optimizer__momentum`` makes the optimizer an ``SGD``.
        """
        for owner in {key.partition("__")[0] for key in params if "__" in key} & TABLE.keys():
            value = params.get(owner, vars(self).get(owner))
            value = STAND_INS.get(owner, value) if is_auto(value) else value
            if owner == "model" and value is None:
                params[owner] = MLP()
            elif TABLE[owner].component and isinstance(value, str) and not is_auto(value):
                params[owner] = choose(owner, value, TABLE[owner].component)
        super().set_params(**params)
        return self

    @property
    def _options(self) -> Any:
        """The estimator whose parameters say how to train. In distillation it is the student."""
        return self

    def _params(self) -> dict[str, Any]:
        """Return those parameters. ``get_params`` is slow enough for ``partial_fit`` to show it."""
        return {k: v for k, v in vars(self._options).items() if k[0] != "_" and k[-1] != "_"}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        attributes = {k: v for k, v in vars(self).items() if k not in _NOT_PICKLED}
        if not self.__sklearn_is_fitted__():
            return pickling.to_state(attributes, None)
        attributes |= {"_origin": self._trainer.origin, "_chosen": self._trainer.chosen}
        return pickling.to_state(attributes, self._trainer.run)

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes, run = pickling.from_state(state, self)
        origin, chosen = attributes.pop("_origin", None), attributes.pop("_chosen", None)
        super().__setstate__(attributes)
        if run is None:
            return
        with suppress(ValueError):  # the student was replaced by something that fit will refuse
            params = self._params()
            chosen = chosen or chosen_settings(params, run.choices)
            if all(map(migrations.is_snapshot_of, map(params.get, OF_THE_MODEL), origin)):
                origin = model_snapshot(params)  # a recipe may have gained parameters since
        self._adopt(run, origin)
        self._trainer.chosen = chosen or {}


def arguments(
    X: Any, y: Any, sample_weight: Any, X_val: Any = None, y_val: Any = None, classes: Any = None
) -> dict[str, Any]:
    """Gather the data of a call by name."""
    given = {"X": X, "y": y, "sample_weight": sample_weight}
    return given | {"X_val": X_val, "y_val": y_val, "classes": classes}
