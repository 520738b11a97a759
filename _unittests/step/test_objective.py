"""Losses for each element, each row or the batch, under every kind of weight, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from onnxcustom import Head, OnnxLearner, op
from onnxcustom.training import BaseLearningLoss, OnnxLoss

from support import normal, parse, texts
from support.fitting import PLAIN, classifier, close, labels, regressor

# With as many rows as positions and classes, a weight on the wrong axis raises no error.
N = 3
X, W, Y = normal(2 * N, 2, N, N), normal(N, 2, 1, 1), labels(2 * N, N, N)
WEIGHTS = 0.5 ** np.arange(2 * N)
IGNORING = np.where(normal(2 * N, N, N) > 0.5, -100, Y)
AXES = {"element": (), "pixel": (3,), "line": (2, 3), "class": (1, 2), "row": (1, 2, 3)}


class Brier(BaseLearningLoss):
    """The root makes the mean of these losses differ for each choice of axes."""

    def __init__(self, axes=(), keepdims=0):
        self.axes, self.keepdims = axes, keepdims

    def loss(self, prediction, target):
        error = op.Softmax(prediction) - target
        squares = error * error
        if self.axes:
            squares = op.ReduceSum(squares, list(self.axes), keepdims=self.keepdims)
        return op.Sqrt(squares + 1)


def segmenter(size=N):
    text = f"g (float[N,2,{size},{size}] x) => (float[N,3,{size},{size}] y) {{ y = Conv(x, w) }}"
    return parse(text, w=W)


def torch_step(axes, y, weights):
    """The loss, and the weight after one step. `weights` go with the first axes of the losses."""
    w = torch.tensor(W, requires_grad=True)
    z = F.conv2d(torch.tensor(X), w).permute(0, 2, 3, 1)
    squares = (z.softmax(-1) - F.one_hot(torch.tensor(y).clamp(min=0), 3)) ** 2
    losses = ((squares.sum(axes) if axes else squares) + 1).sqrt()
    weights = torch.tensor(weights)
    loss = (losses.reshape(*weights.shape, -1).mean(-1) * weights).sum() / weights.sum()
    loss.backward()
    return loss.item(), w - 0.1 * w.grad


ONE_STEP = {"max_iter": 1, "batch_size": N, "accumulate": 2}


@pytest.mark.parametrize(("kind", "keepdims"), [*((kind, 0) for kind in AXES), ("row", 1)])
@pytest.mark.parametrize("size", [N, "S"])
def test_rows_are_weighted_whatever_the_loss_is_for(kind, keepdims, size):
    learner = classifier(segmenter(size), loss=Brier(AXES[kind], keepdims), **ONE_STEP)
    loss, w = torch_step(AXES[kind], Y, WEIGHTS)
    close(learner.fit(X, Y, WEIGHTS).weights_["w"], w)
    close(learner.loss_curve_[0], loss)


@pytest.mark.parametrize("kind", ["element", "pixel"])
def test_pixels_are_ignored_and_weighted_by_class(kind):
    learner = classifier(segmenter(), loss=Brier(AXES[kind]), class_weight={1: 3}, **ONE_STEP)
    weights = WEIGHTS[:, None, None] * (IGNORING >= 0) * np.where(Y == 1, 3, 1)
    loss, w = torch_step(AXES[kind], IGNORING, weights)
    close(learner.fit(X, IGNORING, WEIGHTS).weights_["w"], w)
    close(learner.loss_curve_[0], loss)


def test_validation_takes_the_mean_over_the_rows():
    learner = classifier(segmenter(), loss=Brier(AXES["row"]), early_stopping=True, max_iter=1)
    learner.fit(X, Y, WEIGHTS, X_val=[(X[:1], Y[:1], WEIGHTS[:1]), (X[1:], Y[1:], WEIGHTS[1:])])
    close(learner.start_["val_loss"], torch_step(AXES["row"], Y, WEIGHTS)[0])


def test_a_regressor_weights_a_loss_for_each_row():
    target = np.eye(3, dtype=np.float32)[Y]
    text = """g (float[N,2,3,3] x) => (float[N,3,3,3] y) {
        c = Conv(x, w)  y = Transpose<perm=[0,2,3,1]>(c) }"""
    learner = regressor(parse(text, w=W), loss=Brier(AXES["row"]), **ONE_STEP)
    close(learner.fit(X, target, WEIGHTS).weights_["w"], torch_step(AXES["row"], Y, WEIGHTS)[1])


def cross_entropy_by(axes):
    text = f"""g (float[N,H,W,C] z, int64[N,H,W] t) => (float[] loss) {{
        first = Transpose<perm=[0,3,1,2]>(z)
        each = SoftmaxCrossEntropyLoss<reduction="none">(first, t)
        loss = ReduceMean<axes={axes}, keepdims=0>(each) }}"""
    return OnnxLoss(parse(text, 17))


@pytest.mark.parametrize(("axes", "weights"), [([1, 2], WEIGHTS), ([0, 1, 2], None)])
def test_an_onnx_loss_in_a_learner(axes, weights):
    learner = OnnxLearner(segmenter(), loss=cross_entropy_by(axes), **PLAIN | ONE_STEP)
    w = torch.tensor(W, requires_grad=True)
    each = F.cross_entropy(F.conv2d(torch.tensor(X), w), torch.tensor(Y), reduction="none")
    shares = torch.ones(len(X)) if weights is None else torch.tensor(weights)
    (each.mean((1, 2)) * shares / shares.sum()).sum().backward()
    close(learner.fit(X, Y, weights).weights_["w"], w - 0.1 * w.grad)


@pytest.mark.parametrize(
    "loss", [*(Brier(AXES[kind]) for kind in ("line", "class", "row")), cross_entropy_by([0, 1, 2])]
)
def test_what_needs_a_loss_for_each_pixel_is_refused_without_one(loss):
    with pytest.raises(ValueError, match=r"ignored labels .* one value for each token or pixel"):
        classifier(segmenter(), loss=loss).fit(X, IGNORING)
    with pytest.raises(ValueError, match=r"class_weight cannot|rows cannot be weighted"):
        classifier(segmenter(), loss=loss, class_weight={1: 3}).fit(X, Y)


def test_a_loss_for_each_class_is_not_taken_for_one_for_each_token():
    model = parse("g (float[N,3,2] x) => (float[N,3,3] y) { y = MatMul(x, w) }", w=normal(2, 3))
    with pytest.raises(ValueError, match="one value for each token"):
        classifier(model, loss=Brier((1,))).fit(normal(6, 3, 2), IGNORING[:, 0])


def test_a_loss_for_each_row_does_not_learn_from_padding():
    tagger = classifier(Head(texts.encoder()), tokenizer=texts.tokenizer(), loss=Brier((1, 2)))
    with pytest.raises(ValueError, match="ignored labels or padding"):
        tagger.fit([["good"], ["the", "bad", "film"]], [["p"], ["o", "n", "o"]])
