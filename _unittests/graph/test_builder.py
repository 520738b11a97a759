"""Building graphs from formulas, rewriting them, and exporting them."""

import gc

import numpy as np
import onnx
import pytest

from onnxcustom.graph import constant, op, placeholder
from onnxcustom.graph.builder import UnknownShapeError, nodes_of, uncollected
from onnxcustom.graph.control import branch, loop, scan
from onnxcustom.graph.export import to_model
from onnxcustom.graph.rewriting import consumers, dependents, rewrite, substitute

from support import normal, run


@pytest.fixture
def x():
    return placeholder("float32", ["N", 3])


def evaluate(y, x, array, **options):
    model = to_model({"x": x}, {"y": y}, **options)
    onnx.checker.check_model(model, full_check=True)
    return run(model, {"x": array})["y"]


def test_a_formula_computes_what_numpy_does(x):
    a, w = normal(2, 3), normal(3, 3)
    y = op.Where((x > 0) & ~(x >= 1), 1 - abs(x) / 2, -(x**2)) @ w + w[0] * x
    expected = np.where((a > 0) & (a < 1), 1 - abs(a) / 2, -(a**2)) @ w + w[0] * a
    np.testing.assert_allclose(evaluate(y, x, a), expected, atol=1e-6)


def test_literals_take_the_type_of_their_neighbour():
    product = placeholder("float64") * 0.1
    assert product.dtype == np.float64
    assert product.node.inputs[1].const == 0.1


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x + placeholder("float64", [3]), "Add cannot take"),
        (lambda x: x + placeholder("float32", [4]), "Add cannot take|do not broadcast"),
        (lambda x: x @ placeholder("float32", [4, 2]), "MatMul cannot take"),
        (lambda x: op.Softmax(x, axes=1), "no attribute 'axes'"),
        (lambda x: 1 if x > 0 else 0, "no truth value"),
    ],
)
def test_mistakes_are_raised_by_the_line_that_builds(x, formula, message):
    with pytest.raises(TypeError, match=message):
        formula(x)


def test_an_operator_that_does_not_exist():
    with pytest.raises(AttributeError, match="no operator 'Softmux'"):
        op.Softmux  # noqa: B018


def test_an_unknown_rank_is_not_guessed():
    with pytest.raises(UnknownShapeError):
        op.Relu(placeholder("float32", None)).rank  # noqa: B018


def test_symbols_survive_a_computed_reshape(x):
    rows = op.Gather(op.Shape(x), [0])
    y = op.Reshape(op.Reshape(x, [-1]), op.Concat(rows, [-1], axis=0))
    assert y.shape == x.shape


def test_arithmetic_on_known_sizes_leaves_no_node(x):
    size = op.Gather(op.Shape(x), 1) * 2
    assert size.node is None
    assert size.const == 6


def test_only_what_an_output_needs_is_exported(x):
    op.Exp(x)
    model = to_model({"x": x}, {"y": op.Identity(op.Tanh(x))})
    assert [node.op_type for node in model.graph.node] == ["Tanh"]


def test_outputs_may_be_inputs_constants_or_repeated(x):
    y, a = -x, normal(2, 3)
    model = to_model({"x": x}, {"same": x, "one": y, "two": y, "fixed": constant(a)})
    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_equal(run(model, {"x": a}), {"same": a, "one": -a, "two": -a, "fixed": a})


def test_generated_names_avoid_given_ones(x):
    names = {f"{stem}_{i}": x * i for stem in ("t", "constant") for i in range(8)}
    found = run(to_model({"x": x}, {k: v + 1 for k, v in names.items()}), {"x": normal(1, 3)})
    np.testing.assert_allclose(found["t_5"], 5 * normal(1, 3) + 1)


def test_a_missing_input_is_an_error(x):
    with pytest.raises(ValueError, match="not among the inputs"):
        to_model({}, {"y": -x})


def test_large_constants_can_stay_outside(x):
    w, external = constant(normal(3, 10_000)), {}
    model = to_model({"x": x}, {"y": x @ w + 1}, names={"w": w}, external=external)
    assert list(external) == ["w"]
    assert external["w"] is w.const
    assert model.ByteSize() < 1000


def test_subgraphs_read_outer_values(x):
    a = normal(4, 3)
    top = op.ReduceMax(x, keepdims=0)
    _, sums = scan(lambda s, row: [s + row, s * top], [constant(np.zeros(3, "f"))], [x])
    (tripled,) = loop(lambda i, go_on, s: [go_on, s + sums], constant(2), None, [sums])
    (y,) = branch(top > 0, lambda: [tripled], lambda: [x])
    assert y.shape == x.shape
    np.testing.assert_allclose(evaluate(y, x, a), 3 * (a.cumsum(0) - a) * a.max(), atol=1e-5)


def test_a_loop_forgets_only_the_sizes_that_change():
    start = placeholder("float32", [1, 3])
    a, b = loop(
        lambda i, go_on, a, b: [go_on, op.Concat(a, a, axis=0), a], constant(3), None, [start] * 2
    )
    assert [isinstance(d, int) for d in (*a.shape, *b.shape)] == [False, True, False, True]


def test_rewriting_reaches_into_subgraphs(x):
    (y,) = branch(op.Size(x) > 0, lambda: [op.Sin(x)], lambda: [x])
    (y,) = rewrite([op.Sin(y)], lambda n: op.Cos(n.input) if n.op_type == "Sin" else None)
    np.testing.assert_allclose(evaluate(y, x, normal(2, 3)), np.cos(np.cos(normal(2, 3))), 1e-5)


def test_substitution_shares_what_it_does_not_touch(x):
    other = placeholder("float32", [3])
    kept = op.Exp(x)
    (y,) = substitute([kept + -other], {other: x})
    assert kept.node in nodes_of([y])
    assert other not in dependents([y], [x])
    assert [node.op_type for node in consumers([y])[x]] == ["Exp", "Neg"]


def test_like_nodes_do_not_share_a_size_that_is_unknown(x):
    first, second = (op.NonZero(x + shift) for shift in (0, 1))
    assert first.shape[0] == second.shape[0] == 2 and first.shape[1] != second.shape[1]


def test_like_nodes_are_typed_by_their_own_attributes_and_constants(x):
    assert [op.Flatten(x, axis=axis).shape[0] for axis in (0, 1, 0)] == [1, x.shape[0], 1]
    assert [op.Range(0.0, n, 1.0).shape for n in (2.0, 3.0)] == [(2,), (3,)]


@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_the_collector_is_left_as_it_was_found(switch):
    switch()
    with pytest.raises(TypeError), uncollected():
        assert not gc.isenabled()
        raise TypeError
    is_enabled = gc.isenabled()
    gc.enable()
    assert is_enabled == (switch is gc.enable)
