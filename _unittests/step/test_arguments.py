"""Inputs that are not rows, inputs that are left out, and rows that a model cannot take."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

from onnxcustom import DistilledRegressor, OnnxClassifier, OnnxLearner, OnnxRegressor
from onnxcustom.exceptions import CheckpointError, UnsupportedModelError

from support import normal, parse, run
from support.apart import in_groups

X, Y, W = normal(8, 4), normal(8), normal(4, 1)
SGD = {"optimizer": "sgd", "learning_rate": 0.05, "max_iter": 2, "batch_size": 3}
SGD |= {"shuffle": False, "tol": None}


def close(actual, expected):
    np.testing.assert_allclose(np.ravel(actual), np.ravel(expected), 1e-4, 1e-5)


def model(extra, nodes, rows="N", outputs=""):
    text = f"g (float[{rows},4] x, {extra}) => (float[] y{outputs}) {{ {nodes} y = MatMul(h, w) }}"
    return parse(text, w=W, zero=[0], sixteen=np.int64(16))


def trained_on(features):
    """The weights that the last layer alone gets from these features."""
    alone = parse("g (float[N,4] x) => (float[N,1] y) { y = MatMul(x, w) }", w=W)
    return OnnxRegressor(alone, **SGD).fit(features, Y).weights_["w"]


FLAG = """c = Equal(e, sixteen) h = If(c) <then_branch = p () => (float[] t) { t = Tanh(x) },
                                           else_branch = q () => (float[] u) { u = Abs(x) }>"""
STATE = "s = ReduceMax<keepdims=0>(e, zero) h = Add(x, s)"
SETTINGS = {
    "number": ("float e", "h = Mul(x, e)", 2, 2 * X),
    "flag": ("int64 e", FLAG, 16, np.tanh(X)),
    "vector": ("float[3] e", "s = ReduceSum(e) h = Mul(x, s)", [1, 2, -1], 2 * X),
    "one row": ("float[1,4] e", "h = Add(x, e)", X[:1], X + X[0]),
}


@pytest.mark.parametrize("rows", ["N", 1, 2])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_in_x_or_in_constants(name, rows):
    extra, nodes, value, features = SETTINGS[name]
    made = model(extra, nodes, rows)
    in_x = OnnxRegressor(made, **SGD).fit({"x": X, "e": value}, Y)
    apart = OnnxRegressor(made, constants={"e": value}, **SGD).fit(X, Y)
    for fitted, given in ((in_x, {"x": X, "e": value}), (pickle.loads(pickle.dumps(apart)), X)):
        close(fitted.weights_["w"], weights := trained_on(features))
        close(fitted.predict(given), features @ weights)
    assert [i.name for i in apart.to_onnx().graph.input] == ["x", "e"]


def test_a_setting_may_change_from_call_to_call():
    fitted = OnnxRegressor(model("int64 e", FLAG), **SGD).fit({"x": X, "e": 16}, Y)
    close(fitted.predict({"x": X, "e": 8}), abs(X) @ fitted.weights_["w"])
    close(fitted.set_params(constants={"e": 16}).predict(X), np.tanh(X) @ fitted.weights_["w"])
    fitted.constants["e"] = 8
    close(fitted.predict(X), abs(X) @ fitted.weights_["w"])


def test_a_setting_may_change_from_batch_to_batch():
    parts = [(slice(3), 16), (slice(3, 6), 8), (slice(6, 8), 16)]
    batches = [({"x": X[part], "e": e}, Y[part]) for part, e in parts]
    fitted = OnnxRegressor(model("int64 e", FLAG), **SGD | {"batch_size": "auto"})
    features = np.vstack([np.tanh(X[:3]), abs(X[3:6]), np.tanh(X[6:])])
    close(fitted.fit(Repeated(batches)).weights_["w"], trained_on(features))


class Repeated:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches


def test_constants_go_through_scikit_learn():
    learner = OnnxRegressor(model("float e", "h = Mul(x, e)"), constants={"e": 2}, **SGD)
    assert np.isfinite(cross_val_score(learner, X, Y, cv=2)).all()
    frame = pd.DataFrame(X, columns=list("abcd"))
    close(clone(learner).fit(frame, Y).weights_["w"], trained_on(2 * X))


def test_a_classifier_and_a_teacher_take_constants():
    made, constants = model("float e", "h = Mul(x, e)"), {"e": 2}
    fitted = OnnxClassifier(made, constants=constants, **SGD).fit(X, Y > 0)
    close(fitted.predict_proba(X)[:, 1], 1 / (1 + np.exp(-2 * X @ fitted.weights_["w"])))
    student = OnnxRegressor(made, constants=constants, **SGD)
    close(DistilledRegressor(student, made).fit(X).predict(X), 2 * X @ W)


def test_a_checkpoint_is_not_resumed_with_other_constants(tmp_path):
    learner = OnnxRegressor(model("float e", "h = Mul(x, e)"), checkpoint=tmp_path, **SGD)
    learner.set_params(constants={"e": np.array(2.0)}).fit(X, Y)
    with pytest.raises(CheckpointError, match="constants"):
        clone(learner).set_params(constants={"e": np.array(3.0)}).fit(X, Y)


@pytest.mark.parametrize(("rows", "declared"), [("N", "2,N,4"), ("?", "2,?,4"), (1, "2,1,4")])
def test_a_state_with_the_rows_on_its_second_axis(rows, declared):
    made, state = model(f"float[{declared}] e", STATE, rows), normal(2, 8, 4)
    fitted = OnnxRegressor(made, **SGD).fit({"x": X, "e": state}, Y)
    close(fitted.weights_["w"], weights := trained_on(X + state.max(0)))
    close(fitted.predict({"x": X[:2], "e": state[:, :2]}), (X + state.max(0))[:2] @ weights)
    for same, added in (
        (state[:, :1], state[:, 0].max(0)),
        (state[:, 0], state[:, 0].max(0)),
        (1, 1),
    ):
        fitted = OnnxRegressor(made, constants={"e": same}, **SGD).fit(X, Y)
        close(fitted.weights_["w"], trained_on(X + added))


def test_strings_that_are_passed_through():
    made = model("string[N,1] e", "h = Identity(x) names = Identity(e)", outputs=", string[] names")
    given = {"x": X, "e": np.array(list("abcdefgh"), object)[:, None]}
    close(OnnxRegressor(made, **SGD).fit(given, Y).weights_["w"], trained_on(X))
    learner = OnnxLearner(made, output="y", **SGD).fit(given, Y)
    assert (learner.predict(given)["names"] == given["e"]).all()


@pytest.mark.parametrize("rows", ["N", 1])
def test_an_input_that_the_trained_output_does_not_read_may_be_left_out(rows):
    made = model(f"float[{rows},4] e", "h = Identity(x) z = Add(x, e)", rows, ", float[] z")
    fitted = OnnxRegressor(made, output="y", **SGD).fit({"x": X}, Y)
    close(fitted.predict({"x": X, "e": X}), X @ trained_on(X))
    assert list(OnnxLearner(made, output="y", **SGD).fit({"x": X}, Y).predict({"x": X})) == ["y"]
    with pytest.raises(ValueError, match=r"lacks the model's input\(s\) \['e'\]"):
        OnnxRegressor(made, output="z", trainable="w").fit({"x": X}, X)


@pytest.mark.parametrize(
    ("given", "constants", "message"),
    [
        (X, None, r"lacks the model's input\(s\) \['e'\].*constants="),
        (X, {"f": 1}, "constants: the model has no input 'f'"),
        (X, [1], "constants must be a dict"),
        (X, {"e": "high"}, r"constants\['e'\] is 'high'"),
        (X, {"e": 0.5}, r"constants\['e'\] has fractions"),
        (X, {"e": [1, 2]}, r"constants\['e'\] has the shape \(2,\)"),
        (X, {"e": 1, "x": 0}, "none for X"),
        ({"x": X, "e": np.arange(8)}, None, r"X\['e'\] has the shape \(8,\)"),
        ({"x": X, "e": 1}, {"e": 1}, "in both X and constants"),
        ({"x": [[1, 2, 3, 4], [1, 2]], "e": 1}, None, r"rows of X\['x'\] differ.*row 1 has \(2,\)"),
        ([[1, 2, 3, 4], [1, 2]], {"e": 1}, r"rows of X differ.*row 1 has \(2,\)"),
        (pd.Series([[1] * 4, [1] * 3]), {"e": 1}, r"rows of X differ.*row 1 has \(3,\)"),
    ],
)
def test_errors_name_the_input(given, constants, message):
    with pytest.raises(ValueError, match=message):
        OnnxRegressor(model("int64 e", FLAG), constants=constants).fit(given, Y)


def test_ragged_rows_are_blamed_in_predict_and_without_a_model():
    with pytest.raises(ValueError, match="rows of X differ"):
        OnnxRegressor().fit([[1, 2], [3]], [0, 1])
    with pytest.raises(ValueError, match="rows of X differ"):
        OnnxRegressor(**SGD).fit(X, Y).predict([[1, 2, 3, 4], [3]])


# Transformers.

DECODER = """g (int64[N,T] input_ids, int64[N,L] attention_mask, int64[N,T] position_ids,
    int64[N,T] token_type_ids, float[N,1,P,4] past_key_0) => (float[N,1] y) {
    a = Gather(words, input_ids) b = Gather(places, position_ids) c = Gather(words, token_type_ids)
    e = Sum(a, b, c) k = Unsqueeze(e, one) keys = Concat<axis=2>(past_key_0, k)
    f = Cast<to=1>(attention_mask) m = Unsqueeze(f, odd) kept = Mul(keys, m)
    h = ReduceSum<keepdims=0>(kept, inner) y = MatMul(h, w) }"""
TABLES = {"words": normal(9, 4), "places": normal(7, 4), "w": W, "one": [1]}
IDS = np.arange(40).reshape(8, 5) % 9


@pytest.mark.parametrize("side", ["left", "right"])
def test_positions_token_types_and_an_empty_cache_are_filled_in(side):
    made = parse(DECODER, **TABLES, odd=[1, 3], inner=[1, 2])
    mask = (np.arange(5) <= np.arange(8)[:, None]).astype(np.int64)
    mask = mask[:, ::-1] if side == "left" else mask
    tokens = {"input_ids": IDS, "attention_mask": mask}
    rest = {
        "position_ids": np.maximum(mask.cumsum(1) - 1, 0),
        "token_type_ids": 0 * IDS,
        "past_key_0": np.zeros((8, 1, 0, 4), np.float32),
    }
    settings = SGD | {"learning_rate": 1e-3}
    fitted, told = (OnnxRegressor(made, **settings).fit(x, Y) for x in (tokens, tokens | rest))
    for name, weight in told.weights_.items():
        close(fitted.weights_[name], weight)
    close(fitted.predict(tokens), run(fitted.to_onnx(), tokens | rest)["y"])
    for length in (4, 3):
        short = {name: x[:, :length] for name, x in (tokens | rest).items()}
        close(fitted.predict({k: short[k] for k in tokens}), in_groups(fitted.to_onnx(), short, 8))


def test_positions_go_on_after_a_cache_that_is_given():
    made = parse(DECODER, **TABLES, odd=[1, 3], inner=[1, 2])
    given = {"input_ids": IDS, "attention_mask": np.ones((8, 7), np.int64)}
    given["past_key_0"] = normal(8, 1, 2, 4)
    fitted = OnnxRegressor(made, **SGD | {"learning_rate": 1e-3}).fit(given, Y)
    rest = {"position_ids": np.tile(np.arange(2, 7), (8, 1)), "token_type_ids": 0 * IDS}
    close(fitted.predict(given), run(fitted.to_onnx(), given | rest)["y"])


POSITIONS = {
    "sliced": ("n = Shape<start=1>(ids) p = Slice(places, zero, n, zero)", 7),
    "counted": ("s = Shape(ids) n = Gather(s, s1) i = Range(s0, n, s1) p = Gather(places, i)", 7),
    "summed": (
        "u = Sign(ids) c = CumSum(u, s1) m = Mul(c, u) i = Add(m, s1) p = Gather(places, i)",
        5,
    ),
}


@pytest.mark.parametrize("name", POSITIONS)
def test_a_text_that_is_too_long_is_blamed_and_not_the_model(name):
    nodes, limit = POSITIONS[name]
    text = f"""g (int64[N,T] ids) => (float[N,1] y) {{ {nodes} a = Gather(words, ids) e = Add(a, p)
        h = ReduceMean<keepdims=0>(e, one) y = MatMul(h, w) }}"""
    learner = OnnxRegressor(parse(text, **TABLES, zero=[0], s0=0, s1=1), **SGD)

    def refuses(call, *arguments):
        with pytest.raises(ValueError, match=f"'ids' are too long.* at most {limit}\\.") as error:
            call(np.ones((8, limit + 1), int), *arguments)
        assert not isinstance(error.value, UnsupportedModelError)

    refuses(learner.fit, Y)
    learner.fit(np.ones((8, limit), int), Y).predict(np.ones((8, 2), int))
    refuses(learner.predict)
    refuses(learner.partial_fit, Y)
