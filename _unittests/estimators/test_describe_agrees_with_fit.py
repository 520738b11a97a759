"""What `describe` calls trainable `fit` trains, and what `fit` refuses `describe` says first."""

import pickle
import warnings

import numpy as np
import pytest

from onnxcustom import OnnxLearner, describe
from onnxcustom.exceptions import UnsupportedModelError

from support import normal, parse, run, zoo
from support.fitting import regressor

X = normal(8, 4)
STORED = {
    "w": normal(4, 4),
    "v": normal(4, 1),
    "wide": normal(1, 1, 2, dtype=float),
    "window": np.hanning(64).astype(np.float32),
    "shape": [0, 1, 4],
}


def model_of(body, inputs="float[N, 4] x", outputs="float[] y", opset=21):
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **STORED)


def trainable(description):
    return {name for name, weight in description.weights.items() if weight.trainable}


DOUBLES = "double[N, 4] x", "double[] y"
# The model, and the shapes of a row of X and of y.
REFUSED = {
    "no gradient": (
        model_of("h = MatMul(x, w) y = com.microsoft.Inverse(h)", "float[N, 4, 4] x"),
        (4, 4),
        (4, 4),
    ),
    "only zero slopes": (model_of("h = MatMul(x, v) y = Floor(h)"), (4,), ()),
    "no weights": (model_of("y = Tanh(x)"), (4,), (4,)),
    "only a window": (model_of("y = Mul(x, window)", "float[N, 64] x"), (64,), (64,)),
    "all frozen": (model_of("y = MatMul(x, v)"), (4,), ()),
    "no float output": (model_of("h = MatMul(x, w) y = ArgMax(h)", outputs="int64[] y"), (4,), ()),
    "an unknown operator": (model_of("h = local.Unheard(x) y = MatMul(h, v)"), (4,), ()),
    "no kernel": (model_of("r = Reshape(x, shape) y = Conv(r, wide)", *DOUBLES), (4,), (1, 3)),
    "no rows": (model_of("h = MatMul(x, w) y = Concat<axis=0>(h, w)"), (4,), ()),
    "an old opset": (model_of("y = MatMul(x, v)", opset=6), (4,), ()),
    "only a scalar": (model_of("y = Mul(x, v)", "float x"), (), ()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_comes_in_the_same_words(name):
    model, x, y = REFUSED[name]
    settings = {"frozen": "*"} if name == "all frozen" else {}
    with pytest.raises(ValueError) as refusal:
        regressor(model, **settings).fit(normal(8, *x), normal(8, *y))
    assert describe(model, **settings).blockers == str(refusal.value).splitlines()


@pytest.mark.parametrize(
    "model",
    [
        model_of("y = MatMul(x, v) z = MatMul(x, w)", outputs="float[] y, float[] z"),
        model_of("h = MatMul(x, v) s = Mul(h, h) y = ReduceMean<keepdims=0>(s)"),
    ],
    ids=["two outputs", "a loss"],
)
def test_what_only_a_learner_takes_is_noted(model):
    description = describe(model)
    with pytest.raises(UnsupportedModelError) as refusal:
        regressor(model).fit(X, normal(8))
    assert description.blockers == []
    assert str(refusal.value) in description.notes[0]
    y = {"y": normal(8, 1), "z": X} if len(model.graph.output) > 1 else None
    learner = OnnxLearner(model, max_iter=1, tol=None).fit(X, y)
    assert learner.weights_.keys() == trainable(description)


@pytest.mark.parametrize("name", ["resnet", "experts", "gru", "llama_cached", "wavenet"])
def test_the_zoo(name):
    model, feeds = zoo.export(name, dynamo=False), zoo.inputs(name, 4)
    description = describe(model)
    y = run(model, feeds)["y"]
    assert (description.blockers, description.notes) == ([], [])
    assert regressor(model, max_iter=1).fit(feeds, y + 1).weights_.keys() == trainable(description)


def test_a_constant_chooses_the_branch():
    model = model_of(
        """y = If(flag) <then_branch = a () => (float[] p) { p = MatMul(x, v) },
            else_branch = b () => (float[] q) { h = MatMul(x, w) q = MatMul(h, v) }>""",
        "float[N, 4] x, bool flag",
    )
    assert trainable(describe(model)) == {"w", "v"}
    fitted = regressor(model, constants={"flag": True}).fit(X, normal(8))
    assert trainable(describe(model, constants={"flag": True})) == {"v"} == fitted.weights_.keys()


def test_every_value_is_counted_and_each_fixed_tensor_has_a_reason():
    model = parse(
        """g (float[N, 32] x) => (float[N, 1] y) {
            h = com.microsoft.MatMulNBits<K=32, N=64, bits=4, block_size=32>(x, packed, scales)
            r = Reshape(h, shape)  t = Mul(r, two)  y = MatMul(t, head)
        }""",
        packed=np.random.default_rng(0).integers(256, size=(64, 1, 16), dtype=np.uint8),
        scales=abs(normal(64)),
        shape=[-1, 64],
        two=np.float32(2),
        head=normal(64, 1),
    )
    description = describe(model)
    assert str(description).splitlines()[4:10] == [
        "Weights: 64 of 2,177 values are trainable",
        "  head  64 x 1  64  trainable  y",
        "Left fixed: 2,113 of those values",
        "  packed  64 x 1 x 16  2,048  quantized",
        "  scales  64              64  a quantization scale",
        "  two     scalar           1  a lone number",
    ]
    assert str(pickle.loads(pickle.dumps(description))) == str(description)

    x, y = normal(8, 32), normal(8)
    with pytest.warns(UserWarning, match="Only 64 of the model's 2,177 values") as said:
        fitted = regressor(model, learning_rate=1e-6).partial_fit(x, y)
    assert [str(warning.message) for warning in said] == description.notes
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pickle.loads(pickle.dumps(fitted)).partial_fit(x, y)
        regressor(model, learning_rate=1e-6, trainable="head").partial_fit(x, y)


@pytest.mark.parametrize("optimizer", ["adam", "lbfgs"])
def test_training_does_not_change_the_choice(optimizer):
    """The gain goes from ones to numbers that would be taken for a change of units."""
    model = parse(
        "g (float[N, 4] x) => (float[N, 4] y) { h = MatMul(x, w) t = Tanh(h) y = Mul(t, gain) }",
        w=normal(4, 4),
        gain=np.ones(4, np.float32),
    )
    y = 30 * np.tanh(X @ normal(4, 4))
    fitted = regressor(model, optimizer=optimizer, learning_rate=0.3, max_iter=30, warm_start=True)
    before = fitted.fit(X, y).weights_["gain"]
    assert "gain" in describe(fitted.to_onnx()).fixed
    after = pickle.loads(pickle.dumps(fitted)).fit(X, 2 * y).weights_["gain"]
    assert (after != before).all()
