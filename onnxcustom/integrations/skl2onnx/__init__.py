"""From a fitted scikit-learn estimator to a learner that starts where it left off."""

from onnxcustom.integrations.skl2onnx._from_sklearn import from_sklearn

__all__ = ["from_sklearn"]
