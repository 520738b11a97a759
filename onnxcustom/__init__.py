"""Train ONNX models the way scikit-learn trains estimators, on stock onnxruntime."""

from onnxcustom.autodiff import gradient, rule
from onnxcustom.estimators import (
    DistilledClassifier,
    DistilledRegressor,
    OnnxClassifier,
    OnnxCTC,
    OnnxDetector,
    OnnxEmbedder,
    OnnxLanguageModel,
    OnnxLearner,
    OnnxRegressor,
    OnnxSegmenter,
    OnnxSeq2Seq,
)
from onnxcustom.estimators.description import describe
from onnxcustom.estimators.detection_display import DetectionDisplay
from onnxcustom.estimators.display import TrainingCurveDisplay
from onnxcustom.graph import op
from onnxcustom.integrations.skl2onnx import from_sklearn
from onnxcustom.models import MLP, Head, Images, LoRA
from onnxcustom.training.forward_backward import ForwardBackward

__version__ = "0.2.0"
__all__ = [
    "MLP",
    "DetectionDisplay",
    "DistilledClassifier",
    "DistilledRegressor",
    "ForwardBackward",
    "Head",
    "Images",
    "LoRA",
    "OnnxCTC",
    "OnnxClassifier",
    "OnnxDetector",
    "OnnxEmbedder",
    "OnnxLanguageModel",
    "OnnxLearner",
    "OnnxRegressor",
    "OnnxSegmenter",
    "OnnxSeq2Seq",
    "TrainingCurveDisplay",
    "describe",
    "from_sklearn",
    "gradient",
    "op",
    "rule",
]
