"""Gradients through If, Scan and Loop, against finite differences."""

import itertools

import numpy as np
import onnx
import pytest

from onnxcustom import gradient
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.testing import check_gradient

from support import normal, parse, run


def doubles(*shape, seed=0):
    return 0.6 * normal(*shape, dtype=np.float64, seed=seed)


def verify(model, feeds, wrt=None):
    check_gradient(model, feeds, wrt)
    onnx.checker.check_model(gradient(model, wrt or "x"), full_check=True)


BRANCHES = """g (double[N, 3] x, bool c) => (double[N, 3] y, double[N, 3] z) {
    h = Tanh(x)
    y, z = If(c) <
        then_branch = t () => (double[N, 3] a, double[N, 3] b) { a = MatMul(h, w)  b = Mul(h, x) },
        else_branch = e () => (double[N, 3] p, double[N, 3] q) <double[3] v = {1, 2, 3}> {
            p = Mul(x, v)  q = Identity(h) }> }"""


@pytest.mark.parametrize("condition", [True, False])
def test_if_with_captured_and_stored_weights(condition):
    model, feeds = parse(BRANCHES, w=doubles(3, 3)), {"x": doubles(2, 3), "c": np.array(condition)}
    verify(model, feeds, ["x", "w", "v"])
    assert [o.name for o in gradient(model, outputs="y").graph.output][2:] == ["w_grad", "v_grad"]


@pytest.mark.parametrize("columns", [1, 3])
def test_squeeze_inside_if(columns):
    text = """g (double[N, M] x) => (double[] y) <int64[1] one = {1}> {
        h = Mul(x, w)  m = Shape<start=1>(h)  c = Equal(m, one)
        s = If(c) <then_branch = t () => (double[] a) { a = Squeeze(h, one) },
                   else_branch = e () => (double[] b) { b = Identity(h) }>
        y = Tanh(s) }"""
    check_gradient(parse(text, w=doubles(2, 1)), {"x": doubles(2, columns)}, ["x", "w"])


@pytest.mark.parametrize(
    ("read", "write", "axis", "out_axis"),
    [*itertools.product((0, 1), (0, 1), (0, 1), (0, 2)), (1, 0, -2, -1)],
)
def test_scan_in_every_direction_and_axis(read, write, axis, out_axis):
    text = f"""g (double[A, B, 3] x, double[C, 3] h0) => (double[C, 3] h, double[?, ?, ?] y) {{
        h, y = Scan(h0, x) <num_scan_inputs=1, scan_input_axes=[{axis}],
            scan_input_directions=[{read}], scan_output_axes=[{out_axis}],
            scan_output_directions=[{write}],
            body = b (double[C, 3] s, double[C, 3] e) => (double[C, 3] t, double[C, 3] o) {{
                p = MatMul(s, w)  q = Add(p, e)  t = Tanh(q)  o = Mul(t, e) }}> }}"""
    feeds = {"x": doubles(4, 2, 3), "h0": doubles(4 if axis else 2, 3)}
    verify(parse(text, w=doubles(3, 3)), feeds)


def test_scan_whose_states_reach_the_output_only_after_some_steps():
    text = """g (double[T, 2] x, double[2] s) => (double[T, 2] y) <int64 zero = {0}> {
        a, b, c, n, y = Scan(s, s, w, zero, x) <num_scan_inputs=1,
            body = f (double[2] a0, double[2] b0, double[2] c0, int64 n0, double[2] e)
                => (double[2] a1, double[2] b1, double[2] c1, int64 n1, double[2] o) {
                a1 = Sin(b0)  b1 = Mul(c0, c0)  c1 = Add(e, v)
                n1 = Identity(n0)  o = Exp(a0) }> }"""
    model = parse(text, w=doubles(2), v=doubles(2, seed=1))
    for wrt in ("x", "s", "w", "v"):
        verify(model, {"x": doubles(5, 2), "s": doubles(2, seed=2)}, [wrt])


def test_scan_without_states_that_uses_a_weight_twice():
    text = """g (double[T, 2, 3] x) => (double[T, 2, 3] y) {
        y = Scan(x) <num_scan_inputs=1, body = f (double[2, 3] e) => (double[2, 3] o) {
            p = MatMul(e, w)  q = Tanh(p)  o = MatMul(q, w) }> }"""
    verify(parse(text, w=doubles(3, 3)), {"x": doubles(4, 2, 3)})


@pytest.mark.parametrize(("read", "write"), [(0, 0), (1, 1), (0, 1), (1, 0)])
def test_scan_of_a_layer_whose_factors_are_stacked_already(read, write):
    text = f"""g (double[T, 2, 3] x) => (double[T, 2, 3] y) {{
        y = Scan(x) <num_scan_inputs=1, scan_input_directions=[{read}],
            scan_output_directions=[{write}],
            body = f (double[2, 3] e) => (double[2, 3] o) {{ o = Gemm(e, w, b) }}> }}"""
    verify(parse(text, w=doubles(3, 3), b=doubles(3)), {"x": doubles(4, 2, 3)}, ["w", "b"])


def test_the_batched_scan_of_opset_8_is_refused():
    text = """g (float[1, 4, 2] x) => (float[1, 4, 2] y) {
        y = Scan("", x) <num_scan_inputs=1,
            body = f (float[2] e) => (float[2] o) { o = Neg(e) }> }"""
    with pytest.raises(UnsupportedModelError, match="before opset 9"):
        gradient(parse(text, 8), "x")


def loop_model(count, condition):
    return parse(
        f"""g (double[N, 3] x, int64 n, bool c) => (double[N, 3] h, double[?, N, 3] y)
        <int64 last = {{3}}> {{
        h, y = Loop({count}, {condition}, x) <body = b (int64 i, bool go, double[N, 3] s)
            => (bool more, double[N, 3] t, double[N, 3] o) <double[3] v = {{0.1, 0.2, 0.3}}> {{
            more = Less(i, last)  k = Cast<to=11>(i)  u = Mul(v, k)
            p = MatMul(s, w)  q = Add(p, u)  t = Tanh(q)  o = Mul(s, x) }}> }}""",
        w=doubles(3, 3),
    )


@pytest.mark.parametrize(
    ("count", "condition", "n", "c"),
    [
        *(("n", '""', n, True) for n in (0, 1, 3)),
        *(("n", "c", n, c) for n, c in ((2, True), (9, True), (2, False))),
        ('""', "c", 0, True),
    ],
)
def test_loop_by_count_and_by_condition(count, condition, n, c):
    feeds = {"x": doubles(2, 3), "n": np.array(n), "c": np.array(c)}
    verify(loop_model(count, condition), feeds, ["x", "w", "v"])


@pytest.mark.parametrize("n", [0, 3])
def test_loop_whose_state_grows(n):
    text = """g (double[1, 3] x, int64 n) => (double[?, 3] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool go, double[?, 3] s)
            => (bool on, double[?, 3] t) {
            on = Identity(go)  p = MatMul(s, w)  q = Tanh(p)  t = Concat<axis=0>(s, q) }> }"""
    verify(parse(text, w=doubles(3, 3)), {"x": doubles(1, 3), "n": np.array(n)})


@pytest.mark.parametrize("counter", ["int64", "int64[1]"])
def test_loop_without_states_that_indexes_a_captured_tensor(counter):
    text = f"""g (double[T, 3] x, int64 n) => (double[] y) {{
        y = Loop(n, "") <body = b ({counter} i, bool go) => (bool on, double[] o) {{
            on = Identity(go)  e = Gather(x, i)  o = Mul(e, w) }}> }}"""
    model, feeds = parse(text, w=doubles(3)), {"x": doubles(4, 3), "n": np.array(3)}
    check_gradient(model, feeds)


def test_loop_whose_counters_are_vectors():
    text = """g (double[3] x, int64[1] n, bool[1] c) => (double[3] y) <int64[1] one = {1}> {
        y = Loop(n, c, x) <body = b (int64[1] i, bool[1] go, double[3] s)
            => (bool[1] on, double[3] t) { on = Less(i, one)  t = Sin(s) }> }"""
    verify(parse(text), {"x": doubles(3), "n": np.array([5]), "c": np.array([True])})


def test_loop_whose_shapes_and_ranks_differ_between_runs():
    text = """g (double[T] x, int64 n) => (double[] y, double[] z) <int64[1] zero = {0}> {
        y, z = Loop(n, "", w, x) <body = b (int64 i, bool go, double[] s, double[] u)
            => (bool on, double[] t, double[] v) {
            on = Identity(go)  end = Unsqueeze(i, zero)  p = Slice(x, zero, end)
            q = ReduceSumSquare<keepdims=0>(p)  t = Add(s, q)  v = Unsqueeze(u, zero) }> }"""
    check_gradient(parse(text, w=0.5), {"x": doubles(4), "n": np.array(3)}, ["x", "w"])


def test_loop_that_hands_a_weight_on_as_a_state():
    text = """g (double[3] x, int64 n) => (double[3] y) {
        y, same = Loop(n, "", x, w) <body = b (int64 i, bool go, double[3] s, double[3] k)
            => (bool on, double[3] t, double[3] k1) {
            on = Identity(go)  k1 = Identity(k)  p = Mul(s, k)  t = Sin(p) }> }"""
    verify(parse(text, w=doubles(3)), {"x": doubles(3, seed=1), "n": np.array(3)}, ["x", "w"])


NESTED = """g (double[T, 3] x) => (double[3] y) <int64 one = {1}, int64 three = {3}> {
    y = Loop(three, "", h) <body = outer (int64 i, bool go, double[3] s) => (bool on, double[3] t) {
        on = Identity(go)
        t = Scan(s, x) <num_scan_inputs=1, body = f (double[3] a, double[3] e) => (double[3] b) {
            c = Less(i, one)
            b = If(c) <then_branch = yes () => (double[3] p) { m = Mul(a, w)  p = Add(m, e) },
                else_branch = no () => (double[3] q) {
                    q = Loop(i, "", a) <body = inner (int64 j, bool k, double[3] u)
                        => (bool l, double[3] v) {
                        l = Identity(k)  n = Sum(u, w, e)  v = Sin(n) }> }> }> }> }"""


def test_nested_subgraphs():
    model = parse(NESTED, w=doubles(3), h=doubles(3, seed=1))
    verify(model, {"x": doubles(2, 3)}, ["x", "w", "h"])


@pytest.mark.parametrize("kind", ["if", "loop", "nested"])
def test_second_order(kind):
    model, feeds = {
        "if": (parse(BRANCHES, w=doubles(3, 3)), {"c": np.array(True)}),
        "loop": (loop_model("n", "c"), {"n": np.array(2), "c": np.array(True)}),
        "nested": (parse(NESTED, w=doubles(3), h=doubles(3, seed=1)), {}),
    }[kind]
    feeds["x"] = doubles(2, 3)
    feeds |= {f"{name}_grad": doubles(*y.shape, seed=3) for name, y in run(model, feeds).items()}
    check_gradient(gradient(model, ["x", "w"]), feeds, ["x", "w"])


BLOCKED = """g (float[3] x, bool c, int64 n) => (float[3] y) {
    h = Mul(x, w)
    [choice] m = If(c) <
        then_branch = t () => (float[3] a) { [left] a = com.microsoft.Unheard(h) },
        else_branch = e () => (float[3] b) { [right] b = com.microsoft.Unseen(h) }>
    y = Loop(n, "", m) <body = b (int64 i, bool go, float[3] s) => (bool on, float[3] t) {
        on = Identity(go)  [inside] k = com.microsoft.Unknown(v)  t = Mul(s, k) }> }"""


def test_every_blocking_node_in_a_subgraph_is_named():
    with pytest.raises(UnsupportedModelError) as error:
        gradient(parse(BLOCKED, w=normal(3), v=normal(3)), ["w", "v"])
    assert all(name in str(error.value) for name in ("'left'", "'right'", "'inside'", "'choice'"))


def test_a_node_in_a_subgraph_that_no_gradient_crosses_does_not_block():
    with pytest.raises(UnsupportedModelError) as error:
        gradient(parse(BLOCKED, w=normal(3), v=normal(3)), "w")
    assert "'inside'" not in str(error.value)


def test_random_numbers_in_a_subgraph_are_not_drawn_again():
    text = """g (float[3] x, bool c) => (float[3] y) {
        y = If(c) <then_branch = t () => (float[3] a) {
                       [dice] r = RandomUniformLike(x)  a = Mul(x, r) },
                   else_branch = e () => (float[3] b) { b = Neg(x) }> }"""
    with pytest.raises(UnsupportedModelError, match=r"'dice'.*drawn again"):
        gradient(parse(text), "x")
