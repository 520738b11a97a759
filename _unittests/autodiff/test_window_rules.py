"""Convolutions and pools: one line for each case, against finite differences."""

import numpy as np
import onnx
import pytest

from onnxcustom import gradient
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.testing import check_gradient

from support import check, normal, parse, run


def dims(*shape):
    return ",".join(map(str, shape))


def check_layer(operator, x, w, channels):
    """With stored weights, as models have them, and then with the weights' sizes symbolic too."""
    for shape in (x, ("N", *x[1:]), ("N", x[1], *"DHW"[: len(x) - 2])):
        text = f"g (float[{dims(*shape)}] x) => (float[] y) {{ y = {operator}(x, w, b) }}"
        model = parse(text, w=normal(*w), b=normal(channels))
        check_gradient(model, {"x": normal(*x)}, step=1, tolerance=1e-4)
    check(f"y = {operator}(x, w)", "float", x=x, w=w)


def check_pool(body, *shape, dtype=np.float32):
    """On distinct numbers, spaced so that no step changes a maximum or a sign."""
    count = np.prod(shape)
    x = (np.random.default_rng(0).permutation(count).reshape(shape) - count // 2 + 0.5) / 20
    kind = "float" if dtype == np.float32 else "double"
    for declared in (shape, "NCDHW"[: len(shape)]):
        model = parse(f"g ({kind}[{dims(*declared)}] x) => ({kind}[] y) {{ {body} }}")
        check_gradient(model, {"x": x.astype(dtype)}, step=0.01)


@pytest.mark.parametrize(
    ("attributes", "x", "w"),
    [
        ("group=1", (2, 1, 6, 5), (3, 1, 3, 2)),
        ("pads=[1,1,1,1]", (2, 8, 5, 4), (3, 8, 3, 3)),
        ("pads=[3,1,0,2], dilations=[2,1], strides=[1,2]", (2, 3, 6, 5), (4, 3, 3, 3)),
        ("group=4, pads=[1,1,1,1]", (2, 4, 4, 5), (4, 1, 3, 3)),
        ("group=1", (2, 3, 4, 5), (2, 3, 1, 1)),
        ("pads=[1,1]", (2, 2, 5), (65, 2, 3)),
        ("strides=[2,2]", (2, 8, 6, 5), (3, 8, 1, 1)),
        ("strides=[2,3], pads=[0,2,1,1], dilations=[2,1]", (2, 8, 8, 7), (2, 8, 2, 3)),
        ("pads=[4,0], dilations=[2]", (2, 3, 7), (2, 3, 3)),
        ("pads=[3,3,3,3]", (1, 2, 2, 3), (2, 2, 2, 2)),
        ("group=2, pads=[1,0,0,1]", (2, 4, 5, 5), (6, 2, 2, 3)),
        ("group=4, strides=[2,2], pads=[1,1,1,1]", (2, 4, 6, 5), (4, 1, 3, 3)),
        ("group=3", (2, 3, 6), (6, 1, 4)),
        ("strides=[1,2,1], pads=[1,0,1,0,1,1]", (2, 2, 3, 5, 4), (2, 2, 2, 2, 3)),
        ('auto_pad="SAME_UPPER", strides=[2,3]', (2, 2, 6, 6), (2, 2, 3, 2)),
        ('auto_pad="SAME_LOWER"', (2, 8, 4, 5), (2, 8, 2, 4)),
        ('auto_pad="VALID", strides=[2]', (2, 2, 6), (2, 2, 3)),
    ],
)
def test_conv(attributes, x, w):
    check_layer(f"Conv<{attributes}>", x, w, w[0])


@pytest.mark.parametrize(
    ("attributes", "x", "w", "channels"),
    [
        ("strides=[2,2]", (2, 3, 3, 4), (3, 8, 2, 2), 8),
        ("strides=[2,3], pads=[1,0,1,2], output_padding=[1,2]", (2, 2, 3, 3), (2, 3, 3, 3), 3),
        ("strides=[3], output_padding=[2], dilations=[2]", (2, 2, 4), (2, 8, 2), 8),
        ("group=2, strides=[2,1]", (2, 4, 3, 3), (4, 3, 2, 2), 6),
        ("group=3, pads=[1,0]", (2, 3, 4), (3, 1, 3), 3),
        ("strides=[1,2,2]", (1, 2, 2, 3, 2), (2, 2, 2, 2, 3), 2),
        ("strides=[3,2], output_shape=[10,6]", (2, 1, 3, 3), (1, 2, 3, 3), 2),
        ('auto_pad="SAME_UPPER", strides=[2,2]', (2, 2, 3, 3), (2, 2, 3, 3), 2),
        ('auto_pad="SAME_LOWER", strides=[2,3]', (2, 2, 3, 3), (2, 2, 3, 2), 2),
    ],
)
def test_conv_transpose(attributes, x, w, channels):
    check_layer(f"ConvTranspose<{attributes}>", x, w, channels)


def test_depthwise_gradient_does_not_grow_with_the_groups():
    def nodes(n):
        text = f"g (float[N,{n},8,8] x) => (float[] y) {{ y = Conv<group={n}>(x, w) }}"
        return len(gradient(parse(text, w=normal(n, 1, 3, 3))).graph.node)

    assert nodes(2) == nodes(256)


def test_gradient_of_a_convolution_has_a_gradient():
    text = "g (float[N,2,5,5] x) => (float[] y) { y = Conv<strides=[2,1]>(x, w) }"
    first = gradient(parse(text, w=normal(3, 2, 2, 2)), ["x", "w"])
    check_gradient(first, {"x": normal(2, 2, 5, 5), "y_grad": normal(2, 3, 2, 4)})


def test_col2im():
    image, block = np.array([5, 4]), np.array([2, 3])
    attributes = "strides=[2,1], pads=[1,0,0,1], dilations=[2,1]"
    check(f"y = Col2Im<{attributes}>(x, i, b)", "float", x=(2, 12, 6), i=image, b=block)
    check("y = Col2Im(x, i, b)", "float", x=(2, 4, 4), i=image[:1], b=block[:1])


def test_causal_conv_with_state():
    body = 'z, s = CausalConvWithState<activation="silu">(x, w, b, p) y = Concat<axis=2>(z, s)'
    stored = {"w": normal(3, 1, 3), "b": normal(3)}
    model = parse(f"g (float[N,3,L] x, float[N,3,2] p) => (float[] y) {{ {body} }}", 27, **stored)
    check_gradient(model, {"x": normal(2, 3, 5), "p": normal(2, 3, 2)}, ["x", "p", "w", "b"])


@pytest.mark.parametrize(
    "pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,", "LpPool<"]
)
@pytest.mark.parametrize(
    ("attributes", "image"),
    [
        ("kernel_shape=[2,2], strides=[2,2]", (4, 6)),
        ("kernel_shape=[3,2], strides=[3,2]", (7, 5)),
        ("kernel_shape=[2,2], strides=[2,2], ceil_mode=1", (5, 3)),
        ("kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]", (6, 5)),
        ("kernel_shape=[2,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1", (5, 6)),
        ("kernel_shape=[3], dilations=[2], pads=[2,1]", (7,)),
        ("kernel_shape=[2], strides=[3]", (8,)),
        ("kernel_shape=[2,2,2], strides=[1,2,1]", (3, 4, 2)),
        ("kernel_shape=[1,2,2], strides=[1,2,2]", (2, 4, 2)),
        ('kernel_shape=[3,2], strides=[2,1], auto_pad="SAME_UPPER"', (4, 3)),
        ('kernel_shape=[3,2], strides=[2,2], auto_pad="SAME_LOWER", ceil_mode=1', (4, 3)),
    ],
)
def test_pools(pool, attributes, image):
    check_pool(f"y = {pool}{attributes}>(x)", 2, 2, *image)


@pytest.mark.parametrize(
    "pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,", "LpPool<"]
)
@pytest.mark.parametrize(
    "attributes",
    [
        "kernel_shape=[90,90], strides=[90,90], ceil_mode=1",
        "kernel_shape=[90,2], strides=[90,1], pads=[88,0,88,0]",
        "kernel_shape=[91,91], pads=[45,45,45,45]",
        "kernel_shape=[40,91], strides=[30,2], dilations=[2,1], pads=[39,47,39,45], ceil_mode=1",
    ],
)
def test_a_window_larger_than_the_image_costs_no_more_than_the_image(pool, attributes):
    check_pool(body := f"y = {pool}{attributes}>(x)", 1, 2, 4, 3)
    x = normal(1, 2, 4, 3)
    for declared in (x.shape, "NCHW"):
        model = parse(f"g (float[{dims(*declared)}] x) => (float[] y) {{ {body} }}")
        backward, g = gradient(model, "x"), run(model, {"x": x})["y"]
        made = {name for node in backward.graph.node for name in node.output} - {"y", "x_grad"}
        backward.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
        sizes = [a.size for a in run(backward, {"x": x, "y_grad": g}, optimize=False).values()]
        assert max(sizes + [np.prod(t.dims) for t in backward.graph.initializer]) <= 8 * x.size


@pytest.mark.parametrize(
    "body",
    [
        "y = GlobalAveragePool(x)",
        "y = GlobalMaxPool(x)",
        "y = GlobalLpPool(x)",
        "y = GlobalLpPool<p=3>(x)",
        "y = LpPool<p=1, kernel_shape=[2,2]>(x)",
        "y, i = MaxPool<kernel_shape=[2,3]>(x)",
        "y, i = MaxPool<kernel_shape=[2,3], storage_order=1>(x)",
        "p, i = MaxPool<kernel_shape=[2,2]>(x) y = MaxUnpool<kernel_shape=[2,2]>(p, i)",
        """p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) s = Shape(x)
           y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i, s)""",
    ],
)
def test_other_pools(body):
    check_pool(body, 2, 2, 4, 5)


def test_max_pool_in_float64():
    check_pool("y = MaxPool<kernel_shape=[2], strides=[2]>(x)", 2, 2, 5, dtype=np.float64)


def pool_gradient(pool, x):
    model = parse(f"g (float[N,C,H,W] x) => (float[] y) {{ y = {pool}(x) }}")
    g = normal(*run(model, {"x": x})["y"].shape)
    return g, run(gradient(model, "x"), {"x": x, "y_grad": g})["x_grad"]


MAX_POOLS = [
    "MaxPool<kernel_shape=[2,2], strides=[2,2]>",
    "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>",
    "GlobalMaxPool",
]


@pytest.mark.parametrize("pool", MAX_POOLS)
@pytest.mark.parametrize("level", [0, -1])
def test_tied_shares_add_up_to_the_incoming_gradient(pool, level):
    g, found = pool_gradient(pool, np.full((2, 3, 5, 6), level, np.float32))
    np.testing.assert_allclose(found.sum((2, 3)), g.sum((2, 3)), atol=1e-5)


@pytest.mark.parametrize("pool", MAX_POOLS[:2])
def test_a_masked_plane_leaves_the_others_alone(pool):
    x = normal(2, 2, 4, 4)
    _, expected = pool_gradient(pool, x)
    x[1, 1] = -np.inf
    _, found = pool_gradient(pool, x)
    assert np.isfinite(found).all()
    np.testing.assert_array_equal(found[0], expected[0])


@pytest.mark.parametrize(
    "node",
    [
        'MaxPool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x)',
        'AveragePool<kernel_shape=[1], strides=[3], auto_pad="SAME_UPPER">(x)',
        'ConvTranspose<strides=[2], output_padding=[1], auto_pad="SAME_UPPER">(x, w)',
        "ConvTranspose<output_shape=[3]>(x, w)",
        "Col2Im<dilations=[2]>(x, image, block)",
    ],
)
def test_what_the_runtime_and_onnx_disagree_on_is_refused(node):
    stored = {"w": normal(2, 1, 3), "image": np.array([8]), "block": np.array([2])}
    model = parse(f"g (float[1,2,6] x) => (float[] y) {{ y = {node} }}", **stored)
    with pytest.raises(UnsupportedModelError, match=r"give pads|with dilations"):
        gradient(model, "x")
