"""The segmenter."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from onnxcustom.estimators.base import OnnxEstimator, arguments
from onnxcustom.messages import few
from onnxcustom.step.parameters import with_parameters
from onnxcustom.tasks.segmentation import MASK, Segmentation
from onnxcustom.tasks.segmentation.classes import read_classes


@with_parameters
class OnnxSegmenter(OnnxEstimator):
    """Train an ONNX model that scores each pixel, such as a U-Net or SegFormer, on masks.

    X is pictures or their paths, and a bare model is read as `Images` of it. y has a mask for each,
    of the same size: class numbers or booleans, or the path of a palette or grey PNG. If the masks
    have other classes than the model, its last layer is resized.

    The parameters are those of `OnnxClassifier`, without ``class_weight``, and with these.
    ``loss="auto"`` is the cross-entropy of each pixel.

    Parameters
    ----------
    ignore_index : "auto", int, list of int or None, default="auto"
        The value of the pixels that have no label, and count in neither the loss nor the score.
        "auto" is any negative value, the model's ``semantic_loss_ignore_index``, and 255 among
        class numbers. In masks of only 0 and 255, that is the second class.
    dice : float, default=1.0
        The weight of the Dice loss, which is added to `loss`.

    Attributes
    ----------
    classes_ : array
        The value in the masks of each channel's class. One channel scores the second of two.

    Examples
    --------
    >>> import numpy as np
    >>> import onnx.parser
    >>> from onnxcustom import Images, OnnxSegmenter
    >>> model = onnx.parser.parse_model('''
    ...     <ir_version: 10, opset_import: ["": 17]>
    ...     g (float[N, 3, 8, 8] x) => (float[N, 1, 8, 8] z)
    ...     <float[1, 3, 1, 1] w = {0.1, -0.2, 0.3}> { z = Conv(x, w) }''')
    >>> picture = np.zeros((16, 24, 3), np.uint8)
    >>> picture[:8, :, 0] = picture[8:, :, 2] = 255
    >>> mask = picture[..., 0]
    >>> segmenter = OnnxSegmenter(Images(model, mean=0), learning_rate=0.1, random_state=0)
    >>> segmenter.fit([picture], [mask]).predict([picture])[0][[0, -1], 0].tolist()
    [255, 0]
    """

    task = Segmentation
    ignore_index: Any = "auto"
    dice: float = 1.0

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
        X, sample_weight, X_val, y_val
            As in `OnnxRegressor.fit`.
        y : list of arrays or paths, or array of shape (n_pictures, height, width)
            The masks. Files are read as they are needed.
        classes : list or dict, optional
            The values of all the classes, in the order of the channels; or the names of the values
            from 0; or a dict of names by value. A name that the model has keeps its weights.

        Returns
        -------
        self
        """
        return self._train("fit", arguments(X, y, sample_weight, X_val, y_val, classes))

    def partial_fit(  # type: ignore[override]  # scikit-learn's order of arguments
        self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None
    ) -> Self:
        """Train for one more epoch, on these pictures. The optimizer and the schedule carry on.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.
        classes : list or dict, optional
            As in `fit`. The first call needs them, unless its masks show them all.

        Returns
        -------
        self
        """
        is_again = classes is not None and self.__sklearn_is_fitted__()
        if is_again and read_classes(classes).values != self.classes_.tolist():
            raise ValueError(
                f"classes={few(classes)} is not the same as before: {few(self.classes_)}."
            )
        return self._train("partial_fit", arguments(X, y, sample_weight, classes=classes))

    def predict(self, X: Any) -> Any:
        """Predict a mask of each picture's own size, with the values that y had.

        They come as a list; or as one array, if X is one array of pixels.
        """
        masks = list(self.outputs(X)[MASK])
        return np.stack(masks) if len(getattr(X, "shape", ())) > 2 else masks

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute the mean IoU of the classes, over all the pictures' pixels that have a label."""
        return super().score(X, y, sample_weight)
