"""The components of training: losses, schedules, updates, penalties and averages."""

from onnxcustom.training.averages import EMA, SWA, BaseLearningAverage
from onnxcustom.training.base import BaseLearningOnnx
from onnxcustom.training.base_loss import BaseLearningLoss
from onnxcustom.training.checkpoints import Checkpoint
from onnxcustom.training.contrastive import CoSENT, InfoNCE, SupervisedContrastive, Triplet
from onnxcustom.training.losses import (
    AbsoluteError,
    Cosine,
    ElasticError,
    Hinge,
    Huber,
    KLDivergence,
    LogLoss,
    OnnxLoss,
    Poisson,
    Quantile,
    SquaredError,
)
from onnxcustom.training.penalties import L1, L2, BaseLearningPenalty, ElasticNet, Proximal
from onnxcustom.training.portable import TrainingStep
from onnxcustom.training.schedules import (
    BaseLearningRate,
    Constant,
    CosineDecay,
    Exponential,
    InverseScaling,
    Optimal,
    ReduceOnPlateau,
    Step,
    Warmup,
)
from onnxcustom.training.updates import SGD, Adagrad, Adam, AdamW, BaseLearningUpdate, RMSprop

__all__ = [
    "EMA", "L1", "L2", "SGD", "SWA", "AbsoluteError", "Adagrad", "Adam", "AdamW",
    "BaseLearningAverage", "BaseLearningLoss", "BaseLearningOnnx", "BaseLearningPenalty",
    "BaseLearningRate", "BaseLearningUpdate", "Checkpoint", "CoSENT", "Constant", "Cosine",
    "CosineDecay", "ElasticError", "ElasticNet", "Exponential", "Hinge", "Huber", "InfoNCE",
    "InverseScaling", "KLDivergence", "LogLoss", "OnnxLoss", "Optimal", "Poisson", "Proximal",
    "Quantile", "RMSprop", "ReduceOnPlateau", "SquaredError", "Step", "SupervisedContrastive",
    "TrainingStep", "Triplet", "Warmup",
]  # fmt: skip
