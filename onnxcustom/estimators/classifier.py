"""The classifier."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin

from onnxcustom.data.labels import IGNORED
from onnxcustom.estimators.base import OnnxEstimator, arguments
from onnxcustom.messages import few
from onnxcustom.step.parameters import with_parameters
from onnxcustom.tasks.base import Task
from onnxcustom.tasks.classification import Classification


@with_parameters
class OnnxClassifier(ClassifierMixin, OnnxEstimator):
    """Train an ONNX model to predict classes: two, many, several at once, or one for each token.

    It trains on the logits behind a final Softmax, LogSoftmax or Sigmoid. Each setting that is
    "auto" is chosen from the model and the rows, and ``settings_`` shows what it became.

    Parameters
    ----------
    model : ModelProto, bytes, path, fitted learner or recipe, default=None
        The model, with the weights to start from. It is never changed. A path may be a folder
        with one model in it, or ``hf://owner/name/onnx/model.onnx``. A fitted estimator of this
        package stands for its export. None is ``MLP()``.
    output : str, optional
        The tensor to train on, which may be an inner one. Needed if there is no obvious one.
    trainable, frozen : list of str, optional
        The weights to train and those to leave alone. Each entry is a weight's name, or a glob
        pattern for that or for the name of a node that uses it. By default all are trained.
    loss : str or BaseLearningLoss, default="auto"
        A component or its name, such as "hinge". "auto" is "log_loss".
    penalty : str or BaseLearningPenalty, optional
        "l1", "l2", "elastic_net" or a component, added to the mean loss. Biases are spared.
    optimizer : str or BaseLearningUpdate, default="auto"
        "sgd", "adam", "adamw", "rmsprop", "adagrad" or a component; or "lbfgs", which is SciPy's
        L-BFGS on all the rows, and suits small data and linear models. An epoch is then one
        iteration, ``learning_rate``, ``batch_size`` and ``shuffle`` play no part, and a settled
        loss ends training only if the gradient is well within ``tol`` too. "auto" is Adam, or
        L-BFGS for a linear model if no other setting speaks against it.
    learning_rate : float, BaseLearningRate or dict, default="auto"
        A constant rate, or a schedule; or one of those for each pattern of weights, as in
        ``{"head.*": 1e-3, "*": 1e-4}``, where the first that matches counts. "auto" warms up and
        decays, with a higher peak for new weights than for pretrained ones.
    clip_norm : float or None, default="auto"
        Scales the gradient down, where its norm over all weights is larger than this. "auto" is 1,
        or None on a table or with a rate that you give.
    average : str or BaseLearningAverage, optional
        "ema", "swa" or a component: predict with an average of the weights over training.
    precision : {"full", "mixed", "int8"}, default="full"
        "mixed" computes matrix products and convolutions in float16. It is for GPUs. "int8" runs
        the step's products with large frozen matrices in integers, on a CPU. That is quicker with
        `LoRA`, for a slightly noisy gradient. Validation, predictions and exports are not rounded.
    max_iter : int, default="auto"
        The largest number of epochs. With 0, ``fit`` leaves the weights as they are. "auto" gives
        more to few rows and to a small model.
    batch_size : int, default="auto"
        The last batch of an epoch may be shorter. "auto" is from 8 to 256, or what fits in memory.
    accumulate : int, default=1
        The number of batches whose gradients make one update, as if they were one batch.
    shuffle : bool, default=True
        Whether each epoch takes the rows in a new order.
    tol : float or None, default=1e-4
        The least fall of the loss that counts. None runs for all of ``max_iter``.
    n_iter_no_change : int, default=10
        Training stops after more than this many epochs in a row that have not beaten the best
        loss by ``tol``.
    early_stopping : bool or "guard", default="auto"
        Stop by the validation loss instead of the training loss, and restore the best weights.
        Those may be the starting weights, unless the model is a new `MLP`. "guard" restores the
        last epoch that is within the noise of the best. "auto" is that for a model that could get
        worse, if there are ten rows to validate on and ``max_iter`` is not given.
    validation_fraction : float, default=0.1
        The share of the rows that early stopping sets aside, unless ``fit`` is given ``X_val``.
    class_weight : dict or "balanced", optional
        Multiplies the weight of each row by that of its class.
    checkpoint : path or Checkpoint, optional
        A folder to save the run in after each epoch, and to resume it from. ``max_iter`` then
        counts the epochs that it already holds.
    warm_start : bool, default=False
        Whether ``fit`` goes on from the last fit, optimizer and schedule included.
    device : str, default="cpu"
        "cpu", "webgpu", "cuda", "cuda:1" or "auto"; a plugin; or a list of execution providers.
    n_threads : int, optional
        By default one for a small model, and otherwise as many as the process may use.
    random_state : int or RandomState, optional
        Seeds new weights, the order of the rows, the validation split and dropout.
    verbose : int, default=0
        Whether to show the settings and a progress bar.
    constants : dict, optional
        By name, the value of each input that is the same in every batch, such as a flag or a first
        state. One that has an axis of rows is repeated for each row.
    tokenizer : path or tokenizers.Tokenizer, optional
        For an X of text: a ``tokenizer.json``. By default the one that came with the model.
    max_length : int, optional
        The number of tokens at which a text is cut. By default the model's own limit.
    scoring : str or callable, optional
        A scikit-learn scorer, its name, or a function of ``(estimator, X, y)``; greater is better.
        It is measured on the validation data as ``val_score``, and early stopping goes by it.
    recompute : bool, default=False
        Whether to trade time for memory: the backward pass computes activations again, a block of
        layers at a time. The results are the same, but for rounding.
    relative_steps : bool or float, default=False
        For a model with its batch normalisation folded in: train each filter as a fixed scale
        times one whose root mean square is this number. True is 0.2.
    precondition : bool, default="auto"
        Whether to scale each weight's steps by how far it moves the outputs, so that the units of
        the columns do not matter. "auto" does so on a dense table, unless you give a rate.

    Attributes
    ----------
    settings_ : dict
        The value of each parameter that can be "auto". Passing it back repeats the fit.
    classes_ : ndarray
        The sorted classes, which are the columns of `predict_proba`.
    weights_ : dict of ndarray
        Copies of the trained weights, or of their averages, under the model's own names.
    raw_weights_ : dict of ndarray
        The same before averaging.
    history_ : list of dict
        A dict for each epoch, which ``pandas.DataFrame`` takes.
    loss_curve_ : list of float
        The ``loss`` of each epoch.
    start_ : dict or None
        With ``early_stopping`` or ``scoring``, the validation before the last fit's first epoch.
    best_epoch_ : int or None
        The epoch that early stopping has restored. That of ``start_`` is the starting weights.
    n_iter_ : int
        The number of epochs so far.
    n_features_in_ : int
        The width of X. It is not set when X is a dict.
    feature_names_in_ : ndarray
        The columns of X, if it is a DataFrame.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from onnxcustom import OnnxClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> digits = OnnxClassifier(random_state=0).fit(X, y)
    >>> digits.score(X, y) > 0.95
    True
    """

    task: ClassVar[type[Task]] = Classification
    class_weight: Any = None

    @property
    def classes_(self) -> np.ndarray:
        return np.sort(self._task.classes)

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        classes: Any = None,
    ) -> Self:
        """Train from the weights in the model, or with ``warm_start`` from the last ones.

        If it raises, the estimator is as it was. Ctrl-C ends it with a warning, and keeps what
        has been learned.

        Parameters
        ----------
        X, sample_weight, X_val, y_val
            As in `OnnxRegressor.fit`.
        y : array, or None with batches
            A label for each row; a list or set of tags for each, or a matrix of 0 and 1, for
            several labels at once; a matrix of probabilities, as soft labels; or a label for each
            word, token or pixel, where -100 is ignored.
        classes : array, optional
            All the labels, in the order of the model's columns if it has been trained and does not
            name them. Without them, batches are read one more time to find them; or, if they can
            be read only once, the first batch or the model has to show them.

        Returns
        -------
        self
        """
        if classes is not None and self._options.warm_start and self.__sklearn_is_fitted__():
            self._check_same_classes(classes)
        return self._train("fit", arguments(X, y, sample_weight, X_val, y_val, classes))

    def partial_fit(  # type: ignore[override]  # scikit-learn's order of arguments
        self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None
    ) -> Self:
        """Train for one more epoch, on these rows. The optimizer and the schedule carry on.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.
        classes : array, optional
            As in `fit`. The first call needs them, unless y or the model shows what they are.

        Returns
        -------
        self
        """
        if classes is not None and self.__sklearn_is_fitted__():
            self._check_same_classes(classes)
        return self._train("partial_fit", arguments(X, y, sample_weight, classes=classes))

    def _check_same_classes(self, classes: Any) -> None:
        strangers = {*np.ravel(list(classes)).tolist()} - {*self._task.classes.tolist()}
        if strangers - {IGNORED} and (self._task.has_tag_sets or not self._task.multilabel):
            raise ValueError(
                f"classes={few(classes)} is not the same as before: {few(self.classes_)}."
            )

    def predict(self, X: Any) -> Any:
        """Predict the class of each row or token; or, if multilabel, a 0 or 1 for each label.

        For rows of words, a list of labels for each; and if y listed tags, a list of those.
        """
        decisions = self.outputs(X, "decisions")["decisions"]
        if decisions.dtype == object:
            return [self._task.labels_of(row).tolist() for row in decisions]
        if self._task.has_tag_sets:
            return [self._task.classes[row].tolist() for row in decisions.astype(bool)]
        return np.asarray(self._task.labels_of(decisions))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each of `classes_`, along the last axis.

        For rows of words, a matrix for each. They are only calibrated if the loss is the log loss.
        """
        return self.outputs(X, "probabilities")["probabilities"]

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Predict the logarithm of `predict_proba`, which stays finite where that rounds to 0."""
        return self.outputs(X, "log_probabilities")["log_probabilities"]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute the accuracy; over the tokens that have a label, if each has its own."""
        return OnnxEstimator.score(self, X, y, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
