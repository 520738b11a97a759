"""Operators that pick, place and accumulate elements, against finite differences."""

import numpy as np
import pytest

from onnxcustom import gradient

from support import check, normal, parse, run

X = (3, 4)
REDUCTIONS = ["none", "add", "mul", "max", "min"]


@pytest.mark.parametrize(
    ("body", "operands"),
    [
        ("y = Gather(x, i)", {"i": [[0, -1], [2, 2]]}),
        ("y = Gather(x, i)", {"x": (70, 2), "i": np.array([69, -1, 3, 3], np.int32)}),
        ("y = Gather<axis=-1>(x, i)", {"i": -2}),
        ("y = Gather<axis=1>(x, i)", {"x": (2, 3, 2), "i": [[1, 1], [-3, 2]]}),
        ("y = GatherElements(x, i)", {"i": [[0, -1, 1], [0, 2, 1]]}),
        ("y = GatherElements<axis=-1>(x, i)", {"i": [[3, 3], [0, -4], [1, 2]]}),
        ("y = GatherND(x, i)", {"i": [[0, 1], [0, -3], [-1, 2]]}),
        ("y = GatherND(x, i)", {"i": [[[1]], [[1]]]}),
        ("y = GatherND<batch_dims=1>(x, i)", {"i": [[[1], [1]], [[0], [-1]], [[2], [3]]]}),
        ("y = Compress<axis=1>(x, c)", {"c": [True, False, True]}),
        ("y = Compress(x, c)", {"c": [False, True, False, False, True]}),
        ("y, i = TopK(x, k)", {"k": [2]}),
        ("y, i = TopK<axis=0, largest=0>(x, k)", {"k": [1]}),
        ("y = Trilu(x)", {}),
        ("y = Trilu<upper=0>(x, k)", {"k": -1}),
        ("y = ReverseSequence<batch_axis=0, time_axis=1>(x, n)", {"n": [4, 1, 3]}),
        ("y = Dropout(x)", {}),
    ],
)
def test_picking(body, operands):
    check(body, **{"x": X} | operands)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    ("node", "indices", "updates"),
    [
        ("ScatterElements<axis=-1, {}>", [[1, 1, -3], [0, 2, -1]], (2, 3)),
        ("ScatterND<{}>", [[1], [-2], [0]], (3, 4)),
        ("ScatterND<{}>", [[[1, 2], [1, -2]], [[0, 0], [2, 3]]], (2, 2)),
    ],
)
def test_scatter_with_repeated_indices(node, indices, updates, reduction):
    node = node.format(f'reduction="{reduction}"')
    check(f"y = {node}(x, i, u)", "float", x=X, i=indices, u=updates)


@pytest.mark.parametrize(
    ("attributes", "starts"), [("axis=-2", [0, 2]), ('mode="circular"', [3, 7]), ("axis=1", None)]
)
def test_tensor_scatter(attributes, starts):
    extra = {} if starts is None else {"s": starts}
    node = f"y = TensorScatter<{attributes}>({', '.join(['x', 'u', *extra])})"
    check(node, "float", 24, x=(2, 4, 3), u=(2, 2, 3), **extra)


@pytest.mark.parametrize("name", ["CumSum", "CumProd"])
@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_cumulative(name, exclusive, reverse):
    zeros = np.array([[1.0, 1, 1, 1], [1, 0, 1, 1], [0, 1, 0, 1]])
    for shift in (0, 1):
        # The second time, the point has zeros in it: they are the input less its own value.
        point = np.random.default_rng(0).uniform(-2, 2, X) * shift * (1 - zeros)
        node = f"z = Sub(x, p) y = {name}<exclusive={exclusive}, reverse={reverse}>(z, a)"
        check(node, opset=26, x=X, p=point, a=-1)


def test_one_hot_values():
    check("y = OneHot<axis=1>(i, d, v)", "float", i=[[0, -1], [2, 7]], d=3, v=(2,))


def test_range():
    check("y = Range(a, b, c)", low=0.5, a=(), b=np.array(9.0), c=())


@pytest.mark.parametrize(
    "body", ["y = Gather(w, i)", "j = Unsqueeze(i, a) y = GatherND(w, j)"], ids=["Gather", "ND"]
)
@pytest.mark.parametrize("rows", [5, 100])
def test_large_embedding_loses_no_update_on_two_threads(body, rows):
    ids, g = np.random.default_rng(0).integers(rows, size=20_000), normal(20_000, 32)
    model = parse(f"g (int64[N] i) => (float[N, 32] y) {{ {body} }}", w=normal(rows, 32), a=[1])
    expected = np.zeros((rows, 32))
    np.add.at(expected, ids, g)
    found = run(gradient(model), {"i": ids, "y_grad": g}, threads=2)
    np.testing.assert_allclose(found["w_grad"], expected, atol=2e-3)


def test_embedding_in_float16():
    text = "g (int64[N] i) => (float16[N, 2] y) { y = Gather(w, i) }"
    model = parse(text, w=normal(70, 2, dtype=np.float16))
    ids = np.array([3, 69, 3])
    found = run(gradient(model), {"i": ids, "y_grad": np.ones((3, 2), np.float16)})
    np.testing.assert_array_equal(found["w_grad"][:, 0], np.bincount(ids))


@pytest.mark.parametrize("outputs", ["y", "y, m"])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("is_fed", [False, True])
def test_dropout_uses_the_mask_that_it_drew(outputs, training, is_fed):
    switch = {"t": np.array(training)}
    inputs = "float[N] x, bool t" if is_fed else "float[N] x"
    text = f"g ({inputs}) => (float[N] y) {{ {outputs} = Dropout(x, r, t) }}"
    model = parse(text, r=np.float32(0.25), **({} if is_fed else switch))
    x, g = normal(4000), normal(4000, seed=1)
    found = run(gradient(model, "x"), {"x": x, "y_grad": g} | (switch if is_fed else {}))
    assert np.mean(found["y"] == 0) == pytest.approx(0.25 * training, abs=0.03)
    np.testing.assert_allclose(found["x_grad"], g * found["y"] / x, rtol=1e-5)
