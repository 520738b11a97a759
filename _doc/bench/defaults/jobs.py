"""The jobs, their two halves, and the grid of each. All were fixed before any result was seen.

A job's estimator is as a newcomer would write it. Each point of its grid adds every setting that
has an "auto", so that a grid's scores do not depend on the defaults.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import data
import models
import numpy as np
import pandas as pd
import scipy
import sklearn
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier

from onnxcustom import (
    MLP,
    Head,
    Images,
    LoRA,
    OnnxClassifier,
    OnnxCTC,
    OnnxDetector,
    OnnxEmbedder,
    OnnxLanguageModel,
    OnnxRegressor,
    OnnxSegmenter,
    OnnxSeq2Seq,
    from_sklearn,
)
from onnxcustom.datasets import load_yolo

DEVELOPMENT, HELD_OUT = HALVES = "development", "held-out"
EXPLICIT = {"tol": None, "clip_norm": None, "early_stopping": False}
LBFGS = {**EXPLICIT, "optimizer": "lbfgs", "learning_rate": 1e-3, "max_iter": 1000}

Settings = dict[str, Any]


@dataclass
class Setup:
    estimator: Any
    rows: data.Split
    recipe: Any = None  # the model spelt out in full, which the grid uses
    score: Callable[[Any, Any, Any], float] = lambda fitted, X, y: fitted.score(X, y)


@dataclass
class Job:
    name: str
    half: str
    metric: str  # greater is better
    grid: list[Settings]
    set_up: Callable[[], Setup]
    has_start: bool  # whether the model as it came can do the job
    is_relative: bool  # whether a gap is a share of the best score


JOBS: dict[str, Job] = {}


def job(
    half: str, metric: str, grid: list[Settings], has_start: bool = False, is_relative: bool = False
) -> Callable:
    """Register a job under its function's name."""

    def register(set_up: Callable[[], Setup]) -> Callable[[], Setup]:
        name = set_up.__name__.replace("_", "-")
        JOBS[name] = Job(name, half, metric, grid, set_up, has_start, is_relative)
        return set_up

    return register


def adam(rates: list[float], epochs: int, batch: int, head: float | None = None) -> list[Settings]:
    """Make a point for each constant rate. A new head may have a rate of its own."""
    shared = {**EXPLICIT, "optimizer": "adam", "max_iter": epochs, "batch_size": batch}
    return [{**shared, "learning_rate": {"head.*": head, "*": r} if head else r} for r in rates]


# Tables


@job(DEVELOPMENT, "accuracy", adam([1e-4, 3e-4, 1e-3, 3e-3], epochs=50, batch=32))
def mlp_classifier() -> Setup:
    """Train a new MLP on raw columns."""
    rows = data.split(*data.orange_juice(), rows=500, test=570)
    return Setup(OnnxClassifier(MLP()), rows, MLP(standardize=True))


@job(HELD_OUT, "R²", adam([3e-4, 1e-3, 3e-3, 1e-2], epochs=200, batch=64))
def mlp_regressor() -> Setup:
    """Train a new MLP on raw columns and a raw y."""
    table = data.bike_rentals()
    y = table.pop("bikers").to_numpy()
    rows = data.split(table.to_numpy(), y, rows=5000, test=1000)
    return Setup(OnnxRegressor(MLP()), rows, MLP(standardize=True))


@job(DEVELOPMENT, "R²", [*adam([1e-2, 1e-1, 1.0], epochs=200, batch=32), LBFGS], has_start=True)
def ridge_drift() -> Setup:
    """Update, in the summer, a Ridge on raw columns that was fitted in the winter."""
    table = pd.get_dummies(data.bike_rentals(), columns=["hr"], dtype=float)
    y, day = table.pop("bikers").to_numpy(), table["day"].to_numpy()
    X, winter, summer = table.to_numpy(), day <= 90, (day > 180) & (day <= 270)
    in_service = Ridge().fit(X[winter], y[winter])
    rows = data.split(X[summer], y[summer], rows=1000, test=1000)
    return Setup(from_sklearn(in_service, rows.X), rows)


@job(HELD_OUT, "accuracy", adam([1e-4, 3e-4, 1e-3, 3e-3], epochs=50, batch=32), has_start=True)
def mlp_shift() -> Setup:
    """Update an MLP of the UCI digits on those of MNIST, which other people wrote."""
    in_service = MLPClassifier(random_state=0).fit(*data.optical_digits())
    pictures, digits = data.mnist()
    counts = data.resized(pictures[:, 4:24, 4:24], 8).reshape(-1, 64).astype(float) * 16 / 255
    rows = data.split(counts, digits, rows=500, test=1000, stratify=digits)
    return Setup(from_sklearn(in_service, rows.X), rows)


# Text


@job(DEVELOPMENT, "accuracy", adam([1e-5, 3e-5, 1e-4], epochs=2, batch=16), has_start=True)
def distilbert_tweets() -> Setup:
    """Adapt all of a classifier of film reviews to tweets that are not neutral."""
    texts, ratings = data.rated("tweets")
    kept = [i for i, text in enumerate(texts) if abs(ratings[i]) >= 0.5 and len(text) <= 90]
    labels = np.where(ratings[kept] > 0, "POSITIVE", "NEGATIVE")
    rows = data.split([texts[i] for i in kept], labels, rows=192, test=600, stratify=labels)
    return Setup(OnnxClassifier(models.exported("distilbert")), rows)


@job(HELD_OUT, "accuracy", adam([1e-5, 3e-5, 1e-4], epochs=8, batch=16, head=1e-2))
def minilm_few_shot() -> Setup:
    """Learn 16 topics from 5 rows each."""
    texts, topics = data.reuters(words=12)
    common = pd.Series(topics).value_counts().index[:16]
    kept = np.concatenate([np.flatnonzero(topics == topic)[:60] for topic in common])
    labels = topics[kept]
    rows = data.split([texts[i] for i in kept], labels, rows=80, test=700, stratify=labels)
    recipe = Head(models.MINILM, pooling="mean", replace=False)
    return Setup(OnnxClassifier(Head(models.MINILM)), rows, recipe)


@job(DEVELOPMENT, "accuracy", adam([3e-4, 1e-3, 3e-3], epochs=3, batch=16, head=3e-3))
def minilm_int8_lora() -> Setup:
    """Learn the sentiment of product reviews, with adapters on an int8 file."""
    texts, ratings = data.rated("amazonReviewSnippets")
    kept = [i for i, text in enumerate(texts) if abs(ratings[i]) >= 0.5 and len(text) <= 90]
    labels = np.where(ratings[kept] > 0, "positive", "negative")
    rows = data.split([texts[i] for i in kept], labels, rows=400, test=800, stratify=labels)
    recipe = Head(LoRA(models.MINILM_INT8), pooling="mean", replace=False)
    return Setup(OnnxClassifier(Head(LoRA(models.MINILM_INT8))), rows, recipe)


@job(HELD_OUT, "AUC", adam([1e-5, 3e-5, 1e-4], epochs=2, batch=16), has_start=True)
def reranker() -> Setup:
    """Tell the function that a line describes from the next one in its library."""

    def labelled(library: Any, count: int) -> tuple[list[tuple[str, str]], np.ndarray]:
        lines, code = zip(*data.documented_functions(library, count))
        return [*zip(lines, code), *zip(lines, code[1:] + code[:1])], np.repeat([1, 0], count)

    def auc(fitted: Any, X: Any, y: Any) -> float:
        return roc_auc_score(y, fitted.predict_proba(X)[:, 1])

    (X, y), (X_test, y_test) = labelled(scipy, 80), labelled(sklearn, 250)
    rows = data.Split(X, X_test, y, y_test)
    return Setup(OnnxClassifier(models.exported("reranker")), rows, score=auc)


@job(HELD_OUT, "accuracy", adam([3e-5, 1e-4, 3e-4], epochs=4, batch=16, head=1e-2))
def minilm_tagging() -> Setup:
    """Learn the part of speech of each word."""

    def accuracy(fitted: Any, X: Any, y: Any) -> float:
        return np.mean(np.concatenate(fitted.predict(X)) == np.concatenate(y))

    rows = data.split(*data.tagged_sentences(), rows=200, test=500)
    recipe = Head(models.MINILM, pooling=None, replace=False)
    return Setup(OnnxClassifier(Head(models.MINILM)), rows, recipe, accuracy)


@job(DEVELOPMENT, "nDCG@10", adam([1e-5, 3e-5, 1e-4], epochs=2, batch=32), has_start=True)
def minilm_embedder() -> Setup:
    """Find a function from a line that describes it. It learns SciPy's, and searches sklearn's."""
    pairs = data.documented_functions(scipy, 192), data.documented_functions(sklearn, 500)
    return Setup(OnnxEmbedder(models.MINILM), data.Split(*pairs))


# Decoders

DECODER = {"metric": "-loss", "has_start": True, "is_relative": True}


@job(DEVELOPMENT, grid=adam([2e-5, 5e-5, 1e-4, 2e-4], epochs=2, batch=8), **DECODER)
def distilgpt2() -> Setup:
    """Teach all of a decoder to write product reviews."""
    texts = [text for text in data.rated("amazonReviewSnippets")[0] if len(text) <= 80]
    rows = data.split(texts, rows=96, test=300)
    return Setup(OnnxLanguageModel(models.exported("distilgpt2")), rows)


@job(HELD_OUT, grid=adam([3e-4, 1e-3, 3e-3], epochs=2, batch=8), **DECODER)
def smollm2_int4_lora() -> Setup:
    """Teach adapters on a 4-bit decoder to start a news story."""
    rows = data.split(data.reuters(words=12)[0], rows=80, test=250)
    return Setup(OnnxLanguageModel(LoRA(models.smollm2_int4())), rows)


# Encoder-decoders


@job(DEVELOPMENT, "1 - CER", adam([1e-5, 3e-5, 1e-4], epochs=3, batch=4), has_start=True)
def whisper() -> Setup:
    """Teach Whisper the names of drugs, and numbers as words, from synthesized speech."""
    folder = models.by_optimum("openai/whisper-tiny")
    return Setup(OnnxSeq2Seq(folder, language="en"), data.dictation())


@job(DEVELOPMENT, "1 - CER", adam([1e-5, 3e-5, 1e-4], epochs=3, batch=4), has_start=True)
def wav2vec2() -> Setup:
    """Teach the same to wav2vec2."""
    folder = models.by_optimum("facebook/wav2vec2-base-960h")
    return Setup(OnnxCTC(folder), data.dictation(in_capitals=True))


@job(DEVELOPMENT, "1 - CER", adam([1e-4, 3e-4, 1e-3], epochs=3, batch=8), has_start=True)
def t5() -> Setup:
    """Teach T5 to put capitals and punctuation back."""
    return Setup(OnnxSeq2Seq(models.by_optimum("google-t5/t5-small")), data.unpunctuated(160, 100))


# Pictures


@job(DEVELOPMENT, "accuracy", adam([1e-5, 3e-5, 1e-4, 3e-4], epochs=4, batch=32, head=3e-3))
def resnet18_folded() -> Setup:
    """Teach digits to a classifier of ImageNet, whose batch normalisation is folded."""
    path = models.exported("resnet18")
    rows = data.mnist_as_imagenet(models.SIDES["resnet18"], rows=500, test=1000)
    return Setup(OnnxClassifier(Head(path)), rows, Head(path, pooling=None, replace=True))


@job(DEVELOPMENT, "mAP", adam([1e-3, 3e-3, 1e-2], epochs=10, batch=8))
def detection() -> Setup:
    """Teach three kinds of blood cell to a YOLOv8n, whose own classes are quite others."""
    (X, y), (X_test, y_test) = (load_yolo(data.blood_cells(), part) for part in ("train", "test"))
    return Setup(OnnxDetector(data.yolov8n()), data.Split(X, X_test, y, y_test))


@job(HELD_OUT, "accuracy", adam([3e-6, 1e-5, 3e-5], epochs=3, batch=16, head=1e-3))
def dinov2() -> Setup:
    """Teach digits to a vision transformer that has no head."""
    path = models.exported("dinov2")
    rows = data.mnist_as_imagenet(models.SIDES["dinov2"], rows=160, test=500)
    return Setup(OnnxClassifier(Head(path)), rows, Head(path, pooling="first", replace=False))


@job(DEVELOPMENT, "mean IoU", adam([1e-4, 3e-4, 1e-3], epochs=20, batch=8), has_start=True)
def segmentation() -> Setup:
    """Teach a text detector to find faint lines on photographs, as it does black ones on white."""
    detector = data.text_detector()
    rows = data.split(*data.faint_pages(detector, 160), rows=96, test=64)
    return Setup(OnnxSegmenter(Images(detector, mean=0.5, std=0.5)), rows)


@job(DEVELOPMENT, "1 - CER", adam([3e-5, 1e-4, 3e-4], epochs=4, batch=8), has_start=True)
def line_reading() -> Setup:
    """Teach handwritten digits to PaddleOCR's reader of print."""
    (X, y), (X_test, y_test) = data.handwritten_lines(128, 0), data.handwritten_lines(300, 2)
    return Setup(OnnxCTC(data.text_reader()), data.Split(X, X_test, y, y_test))
