"""The estimator for models that score each frame."""

from __future__ import annotations

from typing import Any

from onnxcustom.data.rows import Arrays
from onnxcustom.estimators.base import OnnxEstimator
from onnxcustom.estimators.prediction import only
from onnxcustom.step.parameters import with_parameters
from onnxcustom.tasks.ctc.task import CTC, TEXT


@with_parameters
class OnnxCTC(OnnxEstimator):
    """Train a model that scores each frame, such as wav2vec2 or PaddleOCR's reader, to write y.

    X is sound, or pictures of one line each, as the model takes, and y is strings. The loss is
    connectionist temporal classification (CTC). A character of y that the model lacks gets a new
    column in its last layer. Lines keep their proportions, and are padded on the right.

    The parameters are those of `OnnxClassifier`, without ``class_weight``, and so are the
    attributes, with `alphabet_` for ``classes_``. ``tol`` is None by default. There is also this:

    Parameters
    ----------
    alphabet : str, list of str or path, optional
        What the model's columns write, in order; a file has one entry on each line. By default it
        is read from the metadata or from ``vocab.json``. An entry "" is the blank. Without one, the
        blank is the first column, or the last if the model gives that for an empty row. With two
        entries too few, as in PaddleOCR's dictionaries, the blank is first and a space is last.

    Examples
    --------
    >>> from onnxcustom import OnnxCTC
    >>> OnnxCTC("crnn.onnx", alphabet="0123456789")
    OnnxCTC(alphabet='0123456789', model='crnn.onnx')
    """

    task = CTC
    alphabet: Any = None
    tol: float | None = None

    @property
    def alphabet_(self) -> list[str]:
        """What each column of the trained model writes. The blank is ""."""
        return list(self._task.symbols)

    def predict(self, X: Any) -> list[str]:
        """Write a text for each row, from the best column of each of its frames."""
        return list(self.outputs(X)[TEXT])

    def outputs(self, X: Any, name: str | None = None) -> Arrays:
        """Compute the ``"text"`` of `predict`, as an array."""
        return only(super().outputs(X), name)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute one minus the character error rate of `predict`, over all the rows."""
        return super().score(X, y, sample_weight)
