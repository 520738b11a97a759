"""scikit-learn's contract, over the training loop."""

from onnxcustom.estimators.classifier import OnnxClassifier
from onnxcustom.estimators.ctc import OnnxCTC
from onnxcustom.estimators.detector import OnnxDetector
from onnxcustom.estimators.distillation import DistilledClassifier, DistilledRegressor
from onnxcustom.estimators.embedder import OnnxEmbedder
from onnxcustom.estimators.language import OnnxLanguageModel
from onnxcustom.estimators.learner import OnnxLearner
from onnxcustom.estimators.regressor import OnnxRegressor
from onnxcustom.estimators.segmenter import OnnxSegmenter
from onnxcustom.estimators.seq2seq import OnnxSeq2Seq

__all__ = [
    "DistilledClassifier",
    "DistilledRegressor",
    "OnnxCTC",
    "OnnxClassifier",
    "OnnxDetector",
    "OnnxEmbedder",
    "OnnxLanguageModel",
    "OnnxLearner",
    "OnnxRegressor",
    "OnnxSegmenter",
    "OnnxSeq2Seq",
]
