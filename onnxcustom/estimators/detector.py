"""The estimator for detectors."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from onnxcustom.data.rows import Arrays
from onnxcustom.estimators.base import OnnxEstimator, arguments
from onnxcustom.estimators.prediction import Predictor, only
from onnxcustom.messages import few
from onnxcustom.step.parameters import with_parameters
from onnxcustom.tasks.detection.task import DETECTIONS, Detection


@with_parameters
class OnnxDetector(OnnxEstimator):
    """Fine-tune the ONNX export of a YOLO detector on pictures and their boxes.

    The model is one of YOLOv5, YOLOv8, YOLO11, YOLO26 or YOLOX, with or without its NMS. A bare
    one is read as ``Images(model)``. X is as for `Images`. y has a dict for each picture:
    ``"boxes"`` as rows of x1, y1, x2, y2 in the picture's own pixels, upright by EXIF, and
    ``"labels"`` as names or numbers; and if there are any, ``"crowd"`` flags and the data set's
    ``"classes"``. `datasets.load_yolo` and `datasets.load_coco` give both.

    The parameters are those of `OnnxClassifier`, without ``class_weight``. ``tol`` is None by
    default, and ``relative_steps`` True, since exports have their batch normalisation folded in.
    There are also these:

    Parameters
    ----------
    confidence : float, default=0.25
        The score that a box of `predict`, or of the full export, has to exceed.
    iou : float, default=0.7
        A box is dropped if it overlaps a surer one of its class by more than this. A head that is
        served without NMS drops none.

    Notes
    -----
    The attributes are those of `OnnxClassifier`. ``classes_`` is in the order of the model's
    columns, which are the class numbers of its export.

    Examples
    --------
    >>> from onnxcustom import OnnxDetector
    >>> OnnxDetector("yolo.onnx", confidence=0.5)
    OnnxDetector(confidence=0.5, model='yolo.onnx')
    """

    task = Detection
    confidence: float = 0.25
    iou: float = 0.7
    tol: float | None = None
    relative_steps: bool | float = True

    @property
    def classes_(self) -> np.ndarray:
        return np.array(self._task.classes)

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

        Parameters
        ----------
        X, y, sample_weight, X_val, y_val
            As in `OnnxRegressor.fit`.
        classes : list, optional
            The classes that the detector is to have, in order. By default they are those that y
            states; or the model's own, if it has each of y's labels; or else those labels. One
            that the model has already keeps its weights. Numbers stand for the model's columns.

        Returns
        -------
        self
        """
        self._check_same_classes(classes if self.warm_start else None)
        return self._train("fit", arguments(X, y, sample_weight, X_val, y_val, classes))

    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, classes: Any = None
    ) -> Self:
        """Train for one more epoch, on these rows. The optimizer and the schedule carry on.

        Parameters
        ----------
        X, y, sample_weight, classes
            As in `fit`. The first call settles the classes.

        Returns
        -------
        self
        """
        self._check_same_classes(classes)
        return self._train("partial_fit", arguments(X, y, sample_weight, classes=classes))

    def _check_same_classes(self, classes: Any) -> None:
        if classes is None or not self.__sklearn_is_fitted__():
            return
        if list(classes) != self.classes_.tolist():
            raise ValueError(
                f"classes={few(classes)} is not the same as before: {few(self.classes_)}. For "
                "other classes, start a new detector from this one: OnnxDetector(detector)."
            )

    def predict(self, X: Any) -> list[Arrays]:
        """Find ``"boxes"``, ``"labels"`` and ``"scores"`` in each picture: at most 300."""
        return list(self.outputs(X)[DETECTIONS])

    def outputs(self, X: Any, name: str | None = None) -> Arrays:
        """Compute the ``"detections"`` of `predict` and the pictures' ``"sizes"``; or just one."""
        predictor = Predictor(self)
        predictor.task = predictor.task.configured(predictor.params)
        return only(predictor.outputs(X), name)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute COCO's mAP at IoUs from 0.5 to 0.95, of the boxes with a score over 0.001."""
        predictor = Predictor(self)
        predictor.task = predictor.task.configured(predictor.params)
        return predictor.score(X, y, sample_weight)
