"""Images with the batch last give the results of the usual layout."""

import numpy as np
import pytest

from onnxcustom.graph import op, placeholder
from onnxcustom.graph.builder import nodes_of
from onnxcustom.graph.export import to_model
from onnxcustom.graph.tensors import mean, total
from onnxcustom.passes.batch_last import MIN_BATCH, with_batch_last
from onnxcustom.passes.simplify import simplify

from support import normal, run, zoo
from support.fitting import close, regressor, stored
from support.watching import without_pass

X, W = placeholder("f", ["N", 4, "H", 6]), placeholder("f", [4, 4, 3, 3])
FEEDS = {"x": normal(5, 4, 7, 6), "w": normal(4, 4, 3, 3)}
PER_CHANNEL = abs(normal(4))
Y = op.Conv(X, W, pads=[1, 1, 1, 1])


def transpositions_of_images(y):
    """How many are left after the pass, which is checked to change no result."""
    (new,) = simplify(with_batch_last([y]))
    found, expected = (run(to_model({"x": X, "w": W}, {"y": v}), FEEDS)["y"] for v in (new, y))
    close(found, expected, 1e-3)
    moved = [node.output for node in nodes_of([new]) if node.op_type == "Transpose"]
    return sum(X.shape[0] in image.shape for image in moved)


@pytest.mark.parametrize(
    "y",
    [
        op.Conv(X, W, PER_CHANNEL, pads=[2, 0, 1, 3], strides=[2, 3], kernel_shape=[3, 3]),
        op.Conv(X, op.Slice(W, [0], [2], [1]), group=2, dilations=[2, 1]),
        op.Conv(op.Relu(Y) * normal(4, 1, 1) + normal(6), W),
        op.LeakyRelu(op.BatchNormalization(Y, *[PER_CHANNEL] * 4, epsilon=0.1), alpha=0.3),
        op.Where(Y > 0, Y - mean(Y, [0, 2, 3], keepdims=True), X),
    ],
)
def test_only_the_input_and_the_output_are_transposed(y):
    assert transpositions_of_images(y) == 2


@pytest.mark.parametrize(
    "y", [total(Y, [0, 2, 3]), total(Y, [1]), Y * normal(2, 1, 1, 1, 1), op.Softmax(Y)]
)
def test_other_nodes_get_the_layout_that_they_expect(y):
    assert transpositions_of_images(y) in (1, 2)


@pytest.mark.parametrize("y", [op.Conv(X, FEEDS["w"]), op.Conv(X, W, auto_pad="SAME_LOWER")])
def test_frozen_filters_and_automatic_padding_are_left_alone(y):
    assert transpositions_of_images(y) == 0


@pytest.mark.parametrize("name", [name for name, (_, row) in zoo.ZOO.items() if row == zoo.IMAGE])
def test_a_fit_changes_the_weights_alike_in_both_layouts(name, monkeypatch):
    model, feeds = zoo.export(name, dynamo=False), zoo.inputs(name, MIN_BATCH + 1)
    y, before = normal(*run(model, feeds)["y"].shape), stored(model)
    learner = regressor(model, learning_rate=0.01, batch_size=MIN_BATCH, max_iter=1)
    moved = learner.fit(feeds, y).weights_
    without_pass(monkeypatch, "batch_last")
    for key, weight in learner.fit(feeds, y).weights_.items():
        change = weight - before[key]
        np.testing.assert_allclose(
            moved[key] - before[key], change, 1e-2, 1e-3 * change.std() + 3e-7
        )
