"""The estimator for models with several inputs and outputs, or with a loss of their own."""

from __future__ import annotations

import math
import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from onnxcustom.data.frames import is_by_name
from onnxcustom.data.rows import Arrays
from onnxcustom.estimators.base import OnnxEstimator, arguments
from onnxcustom.messages import few
from onnxcustom.tasks.several import SeveralTasks


class OnnxLearner(ClassNamePrefixFeaturesOutMixin, TransformerMixin, OnnxEstimator):
    """Train an ONNX model on several targets at once, or on a loss that it computes itself.

    y is a dict by output name, a structured array, a DataFrame with a column for each output, or
    a plain array if only one output needs a target. The parameters are those of `OnnxClassifier`,
    without ``class_weight``, and these two take more:

    Parameters
    ----------
    output : str or list of str, optional
        The tensors to train on, where neither y nor ``loss`` names them.
    loss : loss, or dict by output name of losses or (loss, weight) pairs, default="auto"
        Each is a name, a `BaseLearningLoss`, or None for an output that is a loss already. "auto"
        is the log loss for class labels and the squared error for numbers.

    Attributes
    ----------
    classes_ : dict of ndarray
        For each output that is trained on labels, the class of each of its columns.

    Notes
    -----
    The other attributes are those of `OnnxClassifier`. With several losses, ``history_`` also has
    ``loss_<name>`` for each.

    Examples
    --------
    >>> import numpy as np, onnx.parser
    >>> from onnxcustom import OnnxLearner
    >>> model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21]>
    ...     two (float[N,1] x) => (float[N,1] size, float[N,2] sign)
    ...     <float[1,1] a = {0}, float[1,2] b = {0, 0}>
    ...     { size = MatMul(x, a)  sign = MatMul(x, b) }''')
    >>> x = np.array([[-2.0], [-1.0], [1.0], [2.0]])
    >>> y = {"size": 3 * x, "sign": ["minus", "minus", "plus", "plus"]}
    >>> loss = {"size": "squared_error", "sign": ("log_loss", 0.5)}
    >>> learner = OnnxLearner(model, loss=loss, learning_rate=0.1, tol=None).fit(x, y)
    >>> outputs = learner.predict([[5.0]])
    >>> outputs["size"].round(1).item(), str(learner.classes_["sign"][outputs["sign"].argmax()])
    (15.0, 'plus')
    """

    task = SeveralTasks

    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, classes: Any = None
    ) -> Self:
        """Train for one more epoch, on these rows. The optimizer and the schedule carry on.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.
        classes : dict of arrays by output name, optional
            It is read in the first call, for outputs whose classes neither y nor the model shows.

        Returns
        -------
        self
        """
        return self._train("partial_fit", arguments(X, y, sample_weight, classes=classes))

    def predict(self, X: Any) -> Arrays:
        """Predict the outputs by name, but for losses. Inputs that only those read are optional."""
        if not self._task.outputs:
            raise ValueError("the model has no output to predict, only losses. Use score.")
        return self.outputs(X)

    def transform(self, X: Any) -> np.ndarray:
        """Compute one float output, as a matrix with a row for each of X.

        It is the only one; else the only one that the trained tensors are computed from; else
        the only trained one.
        """
        if (name := self._task.encoding) is None:
            raise ValueError(
                "transform needs one float output, but the model has "
                f"{few(self._task.outputs)}. Use predict, which gives them all by name."
            )
        encoded = self.outputs(X, name)[name]
        if encoded.ndim > 2 and self._may_be_padded(X):
            warnings.warn(
                f"transform joins the vectors of all {encoded.shape[1]} positions of {name!r}, "
                "padding included, so a row's features depend on how it is padded. Use predict "
                "for a vector for each token, or OnnxEmbedder for one for each text.",
                stacklevel=3,
            )
        return encoded.reshape(len(encoded), -1)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute minus the weighted sum of the losses, without the penalty. Greater is better."""
        return super().score(X, y, sample_weight)

    @property
    def classes_(self) -> Arrays:
        """For each output that is trained on labels, the class of each of its columns."""
        return dict(self._task.column_classes)

    def _may_be_padded(self, X: Any) -> bool:
        """Tell whether the rows are tokens, with no mask to show that all are real."""
        types = self._trainer.processors.inputs.types
        masks = [name for name in types if "mask" in name.lower()]
        if masks and is_by_name(X) and all(name in X for name in masks):
            return any(np.ptp(np.asarray(X[name], float)) for name in masks)
        tokens = [known for known in types.values() if np.dtype(known.dtype).kind == "i"]
        return bool(masks) or any(known.shape is None or len(known.shape) == 2 for known in tokens)

    @property
    def _n_features_out(self) -> int:
        if self._task.encoding is None:
            raise AttributeError("transform has no output")
        return math.prod(self._task.outputs[self._task.encoding])
