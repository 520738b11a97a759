"""Each optimisation gives the results of the graph that it was given, and does change it."""

from collections import Counter

import numpy as np
import pytest

from onnxcustom.graph import Value, constant, op, placeholder
from onnxcustom.graph.builder import nodes_of, values_of
from onnxcustom.graph.export import to_model
from onnxcustom.graph.tensors import cast, mask, mean, total, zeros_like
from onnxcustom.passes.hoisting import hoisted_scan
from onnxcustom.passes.kernels import with_quick_kernels
from onnxcustom.passes.memory import masks
from onnxcustom.passes.memory.control_dependency import make_control_token, wait_for
from onnxcustom.passes.recognition import recognise_layers
from onnxcustom.passes.simplify import simplify

from support import normal, run

X = placeholder("f", ["N", 5, 6])
SCALE, BIAS, W = (constant(normal(*shape, seed=i)) for i, shape in enumerate([(6,), (6,), (6, 6)]))


def evaluate(outputs, feeds):
    inputs = {f"in{i}": value for i, value in enumerate(feeds)}
    model = to_model(inputs, {f"out{i}": value for i, value in enumerate(outputs)})
    return list(run(model, dict(zip(inputs, feeds.values())), optimize=False).values())


def operators_after(transform, y, feeds=None):
    feeds = feeds or {X: normal(3, 5, 6)}
    (new,) = transform([y])
    np.testing.assert_allclose(*evaluate([new], feeds), *evaluate([y], feeds), atol=1e-5)
    return Counter(node.op_type for node in nodes_of([new]) if node.op_type != "Identity")


def layer_norm(axis=-1, other_axis=-1, power=2):
    centred = X - op.ReduceMean(X, [axis])
    return centred / op.Sqrt(1e-3 + op.ReduceMean(centred**power, [other_axis])) * SCALE + BIAS


@pytest.mark.parametrize(
    ("y", "operator"),
    [
        (layer_norm(), "LayerNormalization"),
        (layer_norm(axis=2), "LayerNormalization"),
        (X * (op.Erf(X / 2**0.5) + 1) * 0.5, "Gelu"),
        ((0.5 * X) * (1 + op.Erf(X * 0.5**0.5)), "Gelu"),
        (BIAS + X @ W, "Gemm"),
        (X @ op.Transpose(W) + BIAS, "Gemm"),
    ],
)
def test_layers_are_recognised(y, operator):
    assert operators_after(recognise_layers, y).keys() - {"Reshape"} == {operator}


@pytest.mark.parametrize(
    "y",
    [
        *(layer_norm(axis=1), layer_norm(other_axis=1), layer_norm(power=4)),
        X * (op.Erf(X / 1.5) + 1) * 0.5,
        -X * (op.Erf(X / 2**0.5) + 1) * 0.5,
        X @ W + normal(5, 6),
    ],
)
def test_lookalikes_are_left_alone(y):
    assert recognise_layers([y]) == [y]


def test_simplify():
    twice = op.Transpose(op.Transpose(X, perm=[1, 2, 0]), perm=[2, 0, 1])
    y = op.Exp(op.Neg(-twice) * 1 + 0) / 1 + op.Exp(op.Cast(X, to=1))
    assert operators_after(simplify, y) == {"Exp": 1, "Add": 1}


@pytest.mark.parametrize("other", [X, SCALE, op.Expand(SCALE, [5, 1])])
def test_expansions_are_put_off_or_dropped(other):
    y = total(-(op.Exp(op.Expand(total(X, [1, 2], keepdims=True) / 9, op.Shape(X))) * other), [0])
    assert ("Expand" in operators_after(simplify, y)) == (other is not X)
    (new,) = simplify([y])
    (exp,) = (node for node in nodes_of([new]) if node.op_type == "Exp")
    assert exp.output.shape[1:] == (1, 1)


def test_a_chain_of_reshapes_is_shortened_unless_it_waits_or_copies_a_size():
    x, event = placeholder("f", ["N", 6]), placeholder("f", [2])
    cube = op.Reshape(x, [-1, 2, 3])
    waiting = wait_for(x, cast(make_control_token(event), np.int64))
    back, once = simplify([op.Flatten(cube), op.Reshape(op.Unsqueeze(cube, [0]), [-1, 3])])
    copied, late = simplify([op.Reshape(cube, [0, 0, 1, 3]), op.Reshape(waiting, [-1, 3])])
    assert back is x and once.node.input is x
    assert copied.node.input.shape == cube.shape and event in values_of([late])


def test_a_clip_is_compared_before_anything_else_reads_it(monkeypatch):
    monkeypatch.setattr(masks, "LARGE", 90)
    x = placeholder("f", [30, 3])
    y = op.Clip(doubled := 2 * x, -1, 1)
    plain = [op.Exp(y), mask(op.Equal(y, doubled), y)]
    later, passed = masks.with_early_masks(plain, 1)
    assert passed.node.input in values_of([later])
    feeds = {"x": normal(30, 3)}
    found = run(to_model({"x": x}, {"later": later, "passed": passed}), feeds)
    np.testing.assert_allclose(found["later"], np.exp((2 * feeds["x"]).clip(-1, 1)), 1e-6)
    np.testing.assert_array_equal(found["passed"], abs(feeds["x"]) <= 0.5)


def test_simplify_keeps_broadcasts_and_draws():
    assert operators_after(simplify, SCALE * np.ones((1, 1), "f") + X)["Mul"] == 1
    (y,) = simplify([op.RandomNormalLike(X) - op.RandomNormalLike(X)])
    assert evaluate([y], {X: normal(3, 5, 6)})[0].any()


def test_the_mask_of_a_relu_is_exact_for_every_normal_number():
    x, tiny = placeholder("f", ["N"]), np.finfo("f").tiny
    feeds = {x: np.array([-np.inf, -1, -tiny, -0.0, 0, tiny, 1e-20, 1, 3e38, np.inf], "f")}
    (y,) = with_quick_kernels([mask(op.Relu(x) > 0, x)])
    assert y.made_by("HardSigmoid") and evaluate([y], feeds)[0].tolist() == [0] * 5 + [1] * 5


@pytest.mark.parametrize("rows", [0, 1, 7])
@pytest.mark.parametrize("keepdims", [False, True])
def test_column_sums_are_a_product(rows, keepdims):
    x = placeholder("f", ["N", 6])
    y = total(x, [0], keepdims=keepdims)
    assert "MatMul" in operators_after(with_quick_kernels, y, {x: normal(rows, 6)})


@pytest.mark.parametrize("shape", [["N", 3, 4, 5], [4, 5, "N", 3]])
def test_pairs_of_axes_are_exchanged_in_a_matrix(shape):
    x = placeholder("f", shape)
    feeds = {x: normal(*(2 if n == "N" else n for n in shape))}
    assert "Reshape" in operators_after(
        with_quick_kernels, op.Transpose(x, perm=[2, 3, 0, 1]), feeds
    )


def test_a_scalar_takes_the_rank_of_pointwise_filters():
    w, rate = placeholder("f", [40, 30, 1, 1]), placeholder("f")
    (y,) = with_quick_kernels([rate / w])
    assert [x.rank for x in y.node.inputs] == [4, 4]
    feeds = {w: normal(40, 30, 1, 1), rate: np.array(0.5, "f")}
    np.testing.assert_array_equal(evaluate([y], feeds)[0], feeds[rate] / feeds[w])


@pytest.mark.parametrize("rows", [0, 3])
def test_large_zeros_are_made_from_the_updates(rows):
    updates = placeholder("f", ["N", 4])
    table = zeros_like(placeholder("f", [1 << 18, 4]))
    y = op.ScatterElements(table, cast(updates > 0, np.int64), updates, reduction="add")
    assert "ConstantOfShape" not in operators_after(
        with_quick_kernels, y, {updates: normal(rows, 4)}
    )


@pytest.mark.parametrize(
    "y", [mask(X > 0, X), mask(op.Relu(X) > 1, X), total(X, [0]), total(op.Flatten(X), [1])]
)
def test_other_nodes_keep_their_kernels(y):
    assert operators_after(with_quick_kernels, y) == operators_after(list, y)


def test_hoisting_leaves_only_the_recurrence_in_the_body():
    w, count, fixed = placeholder("f", [4]), placeholder(np.int64), placeholder("f")
    x, labels = placeholder("f", ["N", 4]), placeholder(np.int64, ["N"])
    hot = cast(op.Equal(op.Unsqueeze(labels, [-1]), np.arange(4)), "f")
    error = op.Tanh(x * w) - hot / cast(op.Size(x * w), "f")
    following = [w - fixed * 0.9 ** cast(count, "f") * total(error, [0]), count + 1, fixed]
    outputs = [mean(error * error), cast(op.Size(x), "f"), cast(count, "f"), total(w)]
    start = {w: normal(4), count: np.array(3), fixed: np.array(0.5, "f")}
    data = {x: normal(6, 2, 4), labels: np.arange(12).reshape(6, 2) % 4}

    state, expected = dict(start), []
    for i in range(6):
        results = evaluate([*following, *outputs], state | {k: v[i] for k, v in data.items()})
        state = dict(zip(state, results))
        expected.append(results[3:])

    first = {value: Value(value.type) for value in start}
    stacks = {value: Value(value.type.with_shape(["steps", *value.shape])) for value in data}
    lasts, stacked = hoisted_scan(first, stacks, following, outputs)
    feeds = {(first | stacks)[value]: array for value, array in (start | data).items()}
    found = evaluate([*lasts, *stacked], feeds)
    for array, wanted in zip(found, [*state.values(), *np.transpose(expected)]):
        np.testing.assert_allclose(array, wanted, rtol=1e-5)
    body = [node.op_type for node in lasts[0].node["body"].nodes if node.op_type != "Identity"]
    assert sorted(body) == ["Mul", "Mul", "ReduceSum", "Sub", "Sub", "Tanh"]
