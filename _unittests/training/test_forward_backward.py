import collections
import gc
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime import OrtValue
from onnxruntime.capi import onnxruntime_pybind11_state as native

from onnxcustom import ForwardBackward, gradient
from onnxcustom.exceptions import ProviderError, UnsupportedModelError

from support import normal, parse, run, watching

W, V = normal(3, 4), normal(4, 2)


def network():
    text = """g (float[N,3] x) => (float[N,2] y, float[N,4] h, int64[N,1] label) {
        z = MatMul(x, w)  h = Tanh(z)  y = MatMul(h, v)  label = ArgMax<axis=1>(y) }"""
    return parse(text, w=W, v=V)


def by_hand(x, g, w=W):
    h = np.tanh(x @ w)
    return {"w": x.T @ ((g @ V.T) * (1 - h * h)), "v": h.T @ g}


def assert_equal(found, expected):
    assert list(found) == list(expected)
    for name, value in found.items():
        assert isinstance(value, OrtValue)
        assert_allclose(value.numpy(), expected[name], rtol=1e-4, atol=1e-5)


def test_the_example_equals_fit_and_reuses_its_bindings():
    example = runpy.run_path(f"{Path(__file__).parents[2]}/_doc/examples/hand_written_loop.py")
    assert_equal(example["passes"].weights, example["fitted"].weights_)
    assert example["fitted"].score(example["X"], example["y"]) > 0.95
    assert example["binds"][0] == example["binds"][-1] > 0


def test_outputs_and_gradients_at_any_size():
    passes = ForwardBackward(network())
    for rows in (5, 1, 8):
        x, g = normal(rows, 3), normal(rows, 2)
        assert_equal(passes.forward({"x": x}), run(network(), {"x": x}))
        assert_equal(passes.backward({"y": g}), by_hand(x, g))


def test_only_what_backward_needs_is_kept_and_nothing_is_computed_twice():
    text = """g (float[N,3] x) => (float[N] y) {
        z = MatMul(x, w)  e = Exp(z)  s = Add(e, b)  y = ReduceSum<keepdims=0>(s, axes) }"""
    with watching.sessions() as made:
        ForwardBackward(parse(text, w=W, b=normal(4), axes=[1]))
    (forward, _), (backward, _) = made
    made_by = {node.output[0]: node.op_type for node in forward.node}
    assert sorted(made_by[kept.name] for kept in forward.output[1:]) == ["Exp", "Shape"]
    counts = collections.Counter(node.op_type for node in backward.node)
    assert counts["Exp"] == 0 and counts["MatMul"] + counts["Gemm"] == 1


def test_several_passes_may_be_pending():
    passes = ForwardBackward(network())
    xs, gs = ([normal(rows, width) for rows in (2, 3, 4)] for width in (3, 2))
    outputs = [passes.forward({"x": x}) for x in xs]
    gc.collect()
    found = {1: passes.backward({"y": gs[1]}, of=outputs[1])}
    with pytest.raises(RuntimeError, match="`of` is not pending"):
        passes.backward({"y": gs[1]}, of=outputs[1])
    found |= {i: passes.backward({"y": gs[i]}) for i in (2, 0)}
    for i, gradients in found.items():
        assert_equal(gradients, by_hand(xs[i], gs[i]))
    passes.forward({"x": xs[0]})
    passes.discard()
    with pytest.raises(RuntimeError, match="no forward pass is pending"):
        passes.backward({"y": gs[0]})


def test_pending_passes_with_the_same_out_keep_their_own_tensors():
    passes, g = ForwardBackward(network()), normal(5, 2)
    out = {"y": OrtValue.ortvalue_from_numpy(np.empty((5, 2), "f"))}
    for turn in range(3):
        xs = [normal(5, 3, seed=2 * turn + i) for i in range(2)]
        for x in xs:
            assert passes.forward({"x": x}, out=out)["y"] is out["y"]
        for x in reversed(xs):
            assert_equal(passes.backward({"y": g}), by_hand(x, g))


def test_a_pending_pass_is_safe_from_later_changes():
    passes, x, g = ForwardBackward(network()), normal(5, 3), normal(5, 2)
    given = np.asfortranarray(x)
    passes.forward({"x": given})["h"].update_inplace(np.zeros((5, 4), "f"))
    given[:] = 0
    passes.set_weights({"w": 2 * W})
    passes.forward({"x": x})
    assert_equal(passes.backward({"y": g}), by_hand(x, g, 2 * W))
    assert_equal(passes.backward({"y": g}), by_hand(x, g))
    assert_equal(passes.weights, {"w": 2 * W, "v": V})
    assert_equal(passes.predict({"x": x}), run(passes.to_onnx(), {"x": x}))
    assert passes.n_pending == 0


def test_a_pickle_holds_the_weights_and_no_pending_pass():
    passes, x, g = ForwardBackward(network()), normal(5, 3), normal(5, 2)
    passes.set_weights({"w": 2 * W})
    passes.forward({"x": x})
    loaded = pickle.loads(pickle.dumps(passes))
    assert (passes.n_pending, loaded.n_pending) == (1, 0)
    loaded.forward({"x": x})
    assert_equal(loaded.backward({"y": g}), by_hand(x, g, 2 * W))


@pytest.mark.parametrize(
    "body",
    [
        "y = Identity(x)",
        "y = Add(x, x)",
        "n = RandomUniformLike<low=1.0, high=1.0>(x)  y = Mul(x, n)",
        "s = SplitToSequence<axis=1>(x)  a = SequenceAt(s, one)  y = Mul(x, a)",
        """y = Loop(three, , x) <body = b (int64 i, bool c, float[N,3] a) => (bool d, float[N,3] e)
           { d = Identity(c)  p = Mul(a, x)  e = Tanh(p) }>""",
        """s = SequenceConstruct(x, x)
           t = SequenceMap(s) <body = b (float[N,3] a) => (float[N,3] e) { e = Sin(a) }>
           y = SequenceAt(t, one)""",
    ],
    ids=["identity", "linear", "random", "sequence", "loop", "map"],
)
def test_it_equals_the_gradient_in_one_piece(body):
    model = parse(f"g (float[N,3] x, float u) => (float[N,3] y) {{ {body} }}", one=1, three=3)
    feeds, g = {"x": normal(4, 3), "u": np.array(1, "f")}, normal(4, 3, seed=1)
    expected = run(gradient(model, ["x", "u"]), feeds | {"y_grad": g})
    passes = ForwardBackward(model, ["x", "u"])
    out = {"y": OrtValue.ortvalue_from_numpy(np.empty((4, 3), "f"))}
    for buffers in (None, out, out):
        assert_equal(passes.forward(feeds, out=buffers), {"y": expected["y"]})
        assert_equal(passes.backward({"y": g}), {"x": expected["x_grad"], "u": 0})


def test_dropout_does_as_its_node_says():
    text = """g (float[N,50] x, bool on) => (float[N,50] y, float[N,50] off) {
        y = Dropout(x, ratio, on)  off = Dropout(x, ratio) }"""
    passes = ForwardBackward(parse(text, ratio=np.float32(0.5)), "x", random_state=0)
    x = np.ones((20, 50))
    first = passes.forward({"x": x, "on": True})
    assert_array_equal(first["off"].numpy(), x)
    assert (first["y"].numpy() == 0).mean() == pytest.approx(0.5, abs=0.06)
    assert_array_equal(passes.backward({"y": x})["x"].numpy(), first["y"].numpy())
    twins = passes, pickle.loads(pickle.dumps(passes))
    second, again = (twin.forward({"x": x, "on": True})["y"].numpy() for twin in twins)
    assert_array_equal(second, again)
    assert (second != first["y"].numpy()).any()
    assert_array_equal(passes.forward({"x": x, "on": False})["y"].numpy(), x)


def test_running_statistics_follow_forward_and_are_no_weights():
    text = """g (float[N,3] x) => (float[N,3] y) {
        y, m, v = BatchNormalization<training_mode=1, momentum=0.5>(x, scale, bias, mean, var) }"""
    ones, x = np.ones(3, "f"), normal(6, 3)
    passes = ForwardBackward(parse(text, scale=ones, bias=0 * ones, mean=0 * ones, var=ones))
    assert list(passes.weights) == ["scale", "bias"]
    assert_equal(passes.forward({"x": x}), {"y": (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)})
    expected = (x - x.mean(0) / 2) / np.sqrt((1 + x.var(0)) / 2 + 1e-5)
    assert_equal(passes.predict({"x": x}), {"y": expected})
    assert_allclose(run(passes.to_onnx(), {"x": x})["y"], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.forward({"X": normal(5, 3)}), "no 'X'. The nearest names are 'x'"),
        (lambda p: p.forward({}), r"also needs \['x'\]"),
        (lambda p: p.forward({"x": normal(5, 4)}), r"must be float32\[N, 3\]"),
        (lambda p: p.forward({"x": OrtValue.ortvalue_from_numpy(np.ones((5, 3)))}), "not float64"),
        (lambda p: p.backward({"y": normal(1, 2)}), r"must be float32\[5, 2\]"),
        (lambda p: p.backward({"label": normal(5, 1)}), "no 'label'"),
        (lambda p: p.backward({}), "at least one"),
        (lambda p: p.backward({"y": normal(5, 2)}, out={"v": p.weights["v"]}), "also an input"),
        (lambda p: p.set_weights({"v": 0 * V, "w": W.T}), r"'w' must be float32\[3, 4\]"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(call, message):
    passes, x, g = ForwardBackward(network()), normal(5, 3), normal(5, 2)
    passes.forward({"x": x})
    with pytest.raises(ValueError, match=message):
        call(passes)
    assert_equal(passes.weights, {"w": W, "v": V})
    assert_equal(passes.backward({"y": g}), by_hand(x, g))


def test_what_cannot_work_is_refused_at_once():
    with pytest.raises(ProviderError, match="'onnx' or 'ort-training'"):
        ForwardBackward(network(), engine="torch")
    text = "g (float[N,3] x) => (float[N,3] y) { y = com.microsoft.Inverse(x) }"
    with pytest.raises(UnsupportedModelError, match="no gradient for Inverse"):
        ForwardBackward(parse(text), "x")


def test_the_other_engine_says_how_to_install_it(monkeypatch):
    monkeypatch.delattr(native, "OrtModuleGraphBuilder", raising=False)
    with pytest.raises(ProviderError, match="pip install onnxruntime-training-cpu"):
        ForwardBackward(network(), engine="ort-training")


@pytest.mark.parametrize("change", [{"i": [2**32 + 1]}, {"x": [1e300]}], ids=["int32", "float32"])
def test_values_that_overflow_the_input_are_refused(change):
    text = "g (int32[N] i, float[N] x) => (float[N] y) { r = Gather(w, i)  y = Mul(r, x) }"
    passes, inputs = ForwardBackward(parse(text, w=W[0]), "w"), {"i": [1], "x": [2.0]}
    assert passes.forward(inputs)["y"].numpy() == 2 * W[0, 1]
    with pytest.raises(ValueError, match="too large for"):
        passes.forward(inputs | change)
