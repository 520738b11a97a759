"""What a new job or a new kind of X is made of, outside this package."""

from onnxcustom.data.columns import Deferred
from onnxcustom.estimators.base import OnnxEstimator
from onnxcustom.models.recipe import LastLayer
from onnxcustom.processors.base import Processor, processor
from onnxcustom.step.objective import Term
from onnxcustom.step.parameters import with_parameters
from onnxcustom.tasks.base import Task

__all__ = [
    "Deferred",
    "LastLayer",
    "OnnxEstimator",
    "Processor",
    "Task",
    "Term",
    "processor",
    "with_parameters",
]
