"""What users catch. Bad data raises a plain ``ValueError``, as in scikit-learn."""

__all__ = ["CheckpointError", "ConvergenceError", "ProviderError", "UnsupportedModelError"]


class UnsupportedModelError(ValueError):
    """The model cannot be trained as asked. The message names what is in the way."""


class ConvergenceError(RuntimeError):
    """Training diverged. The learner is left as it was before the call."""


class ProviderError(RuntimeError):
    """The device or engine that was asked for is unknown, or absent from this installation."""


class CheckpointError(RuntimeError):
    """A checkpoint or a saved step cannot be written or read, or belongs to another run."""
