"""One line for each operator, against finite differences."""

import numpy as np
import pytest

from onnxcustom import gradient

from support import check, normal, parse, run

X = (3, 4)


@pytest.mark.parametrize(
    "name", ["Neg", "Abs", "Exp", "Sin", "Cos", "Relu", "Sigmoid", "Tanh", "Softmax", "LogSoftmax"]
)
def test_unary_in_float64(name):
    check(f"y = {name}(x)", x=X)


@pytest.mark.parametrize(
    "node",
    [
        *("LeakyRelu<alpha=0.25>(x)", "PRelu(x, z)", "Elu<alpha=0.5>(x)", "Selu(x)", "Mish(x)"),
        *("HardSigmoid(x)", "HardSwish(x)", "Softplus(x)", "Softsign(x)", "ThresholdedRelu(x)"),
    ],
)
def test_activation_without_a_float64_kernel(node):
    """The oracle is the gradient of the float32 model, whose rules are checked below."""
    feeds = {"x": 3 * normal(*X), "z": normal(4), "y_grad": normal(*X, seed=1)}
    found = {}
    for kind, dtype in (("float", np.float32), ("double", np.float64)):
        model = parse(f"g ({kind}[N, 4] x, {kind}[4] z) => ({kind}[N, 4] y) {{ y = {node} }}", 18)
        found[kind] = run(
            gradient(model, ["x", "z"]), {k: x.astype(dtype) for k, x in feeds.items()}
        )
    for name, expected in found["float"].items():
        np.testing.assert_allclose(found["double"][name], expected, atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        *("Erf", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh", "Softplus"),
        *("Softsign", "Elu<alpha=0.7>", "Selu", "Celu<alpha=2.0>", "LeakyRelu<alpha=0.2>", "Mish"),
        *("HardSigmoid<alpha=0.9>", "HardSwish", "Gelu", 'Gelu<approximate="tanh">', "Floor"),
        *("ThresholdedRelu<alpha=0.3>", "Shrink<lambd=0.3, bias=0.1>", "Softmax<axis=0>"),
    ],
)
def test_unary_in_float32(name):
    check(f"y = {name}(x)", "float", low=-0.9, high=0.9, x=X)


@pytest.mark.parametrize("name", ["Log", "Sqrt", "Reciprocal", "Acosh", "ReduceLogSum"])
def test_unary_on_positive_numbers(name):
    check(f"y = {name}(x)", "float", low=1.2, high=3, x=X)


@pytest.mark.parametrize("name", ["Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Mod<fmod=1>"])
@pytest.mark.parametrize("shapes", [(X, X), (X, (4,)), ((3, 1), (2, 1, 4)), ((), X), ((1,), (1,))])
def test_broadcasting(name, shapes):
    check(f"y = {name}(a, b)", low=0.5, a=shapes[0], b=shapes[1])


@pytest.mark.parametrize("name", ["Sum", "Mean", "Max"])
def test_variadic(name):
    check(f"y = {name}(a, b, c)", "float", a=X, b=(4,), c=(3, 1))


@pytest.mark.parametrize("exponent", [2.0, 3.0, 0.5, -1.0, 0.0, 2])
def test_constant_exponent(exponent):
    check("y = Pow(x, n)", low=0.5, x=X, n=np.array(exponent))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        *((X, (4, 2)), ((2, 3, 4), (4, 2)), ((4,), (4, 2)), (X, (4,)), ((4,), (4,))),
        *(((4,), (2, 4, 3)), (X, (2, 4, 3)), ((2, 1, 3, 4), (3, 4, 2)), ((2, 3, 4), (4,))),
    ],
)
def test_matmul(a, b):
    check("y = MatMul(a, b)", a=a, b=b)


@pytest.mark.parametrize("flip_a", [0, 1])
@pytest.mark.parametrize("flip_b", [0, 1])
@pytest.mark.parametrize("c", [(2,), (3, 1), ()])
def test_gemm(flip_a, flip_b, c):
    node = f"y = Gemm<transA={flip_a}, transB={flip_b}, alpha=0.5, beta=2.0>(a, b, c)"
    check(node, a=(4, 3) if flip_a else X, b=(2, 4) if flip_b else (4, 2), c=c)


@pytest.mark.parametrize(
    "kind", ["Sum", "Mean", "Max", "Min", "Prod", "SumSquare", "L1", "L2", "LogSumExp"]
)
@pytest.mark.parametrize("keep", [0, 1])
@pytest.mark.parametrize("axes", [[], [-1], [0, 2]])
def test_reduction(kind, keep, axes):
    node = f"y = Reduce{kind}<keepdims={keep}>(x, axes)"
    check(node, x=(2, 3, 2), axes=np.array(axes, np.int64))


@pytest.mark.parametrize(
    ("body", "operands"),
    [
        ("y = Reshape(x, s)", {"s": [0, -1, 2]}),
        ("y = Flatten<axis=0>(x)", {}),
        ("u = Unsqueeze(x, a) y = Squeeze(u, b)", {"a": [0, 2], "b": [0]}),
        ("u = Unsqueeze(x, a) s = Squeeze(u) y = Mul(s, x)", {"a": [0]}),
        ("u = Unsqueeze(x, a) y = Transpose<perm=[1, 2, 0]>(u)", {"a": [0]}),
        ("y = Transpose(x)", {}),
        ("y = Expand(x, s)", {"s": [2, 1, 4]}),
        ("y = Tile(x, r)", {"r": [2, 3]}),
        ("y = Concat<axis=-1>(x, z, x)", {"z": (3, 2)}),
        ("y, z = Split<axis=1>(x, s)", {"s": [1, 3]}),
        ("y = Slice(x, s, e)", {"s": [1, -3], "e": [99, -1]}),
        ("y = Slice(x, s, e, a)", {"s": [-9], "e": [2], "a": [-1]}),
        ("y = Slice(x, s, e, a, t)", {"s": [-1], "e": [-9], "a": [1], "t": [-2]}),
        ("y = Gather<axis=1>(x, i)", {"i": [[0, -1], [0, 2]]}),
        ("y = Gather(x, i)", {"i": 1}),
        ("y = Clip(x, a, b)", {"a": (), "b": ()}),
        ("y = Clip(x, , b)", {"b": ()}),
        ("y = Clip(x, a)", {"a": ()}),
        ("c = Less(x, z) y = Where(c, x, z)", {"z": (4,)}),
        ("y = PRelu(x, z)", {"z": (4,)}),
        ("d = Cast<to=11>(x) e = Mul(d, d) y = CastLike(e, x)", {}),
    ],
)
def test_shapes_and_selection(body, operands):
    check(body, "float", x=X, **operands)
