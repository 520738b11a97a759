"""What users catch. Bad data raises a plain ``ValueError``, as in scikit-learn."""

__all__ = ["CheckpointError", "ConvergenceError", "ProviderError", "UnsupportedModelError"]


class UnsupportedModelError(ValueError):
    """The model is valid ONNX, but cannot be trained as asked."""


class ConvergenceError(RuntimeError):
    """Training diverged. The learner is left as it was before the call."""


class ProviderError(RuntimeError):
    """The device or engine that was asked for is unknown, or absent from this installation."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, cannot be read, or belongs to another run."""
