"""The estimator for encoder-decoders."""

from __future__ import annotations

from typing import Any

from onnxcustom.data.containers import unwrapped
from onnxcustom.estimators.base import OnnxEstimator
from onnxcustom.estimators.prediction import Predictor
from onnxcustom.runtime.memory import memory_advice
from onnxcustom.step.parameters import with_parameters
from onnxcustom.tasks.seq2seq import Seq2Seq


@with_parameters
class OnnxSeq2Seq(OnnxEstimator):
    """Train an encoder and its decoder, such as Whisper, T5, BART or TrOCR, to write y for X.

    The model is the folder that optimum or onnxruntime-genai's builder wrote. If that has several
    precisions, the path of one file chooses among them. X is sound, text or pictures, as the
    encoder takes, and y is strings. `export` writes a folder, in which every copy of the decoder
    has the new weights; `to_onnx` gives the one graph that is trained.

    The parameters are those of `OnnxClassifier`, without ``class_weight``, and so are the
    attributes, without ``classes_``. ``tol`` is None by default. There is also this:

    Parameters
    ----------
    language : str, optional
        For Whisper, the code of the language that is spoken, such as "en" or "fr". By default it is
        the one in ``generation_config.json``, or else it is detected in each clip.

    Examples
    --------
    >>> from onnxcustom import LoRA, OnnxSeq2Seq
    >>> OnnxSeq2Seq(LoRA("whisper-tiny"), language="en")
    OnnxSeq2Seq(language='en', model=LoRA(model='whisper-tiny'))
    """

    task = Seq2Seq
    language: str | None = None
    tol: float | None = None

    def predict(self, X: Any) -> list[str]:
        """Write a text for each row by greedy search, as ``generation_config.json`` says."""
        model = Predictor(self)
        with memory_advice():
            texts: list[str] = model.task.write(model, unwrapped(X))
        return texts

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute one minus the character error rate of `predict`, over all the rows."""
        return super().score(X, y, sample_weight)
