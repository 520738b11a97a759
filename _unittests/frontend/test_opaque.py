"""Nodes that ``onnx`` cannot type get the types that they have when the runtime runs them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.datasets import load_iris
from sklearn.ensemble import GradientBoostingClassifier, RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR

from onnxcustom import Head, OnnxClassifier, OnnxLearner, OnnxRegressor, describe
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.frontend.tracing import trace
from onnxcustom.graph.export import to_model

from support import normal, parse, run

X, Y = load_iris(return_X_y=True)
X = X.astype(np.float32)
QUICK = {"max_iter": 30, "learning_rate": 0.1, "tol": None, "random_state": 0}


def check_types(model, feeds):
    """Every tensor has the element type and rank, and any size that is known, that it runs with."""
    graph = trace(Bundle.load(model))
    tensors = {k: v for k, v in graph.tensors.items() if v.node is not None}
    for name, array in run(to_model(graph.inputs, tensors), feeds, optimize=False).items():
        value = tensors[name]
        assert (value.dtype, value.rank) == (array.dtype, array.ndim), name
        assert all(m == n for m, n in zip(value.shape, array.shape) if isinstance(m, int)), name
    return graph


@pytest.mark.parametrize("opset", [1, 3])
@pytest.mark.parametrize(
    ("source", "y"),
    [
        (GradientBoostingClassifier(n_estimators=2), Y),
        (GradientBoostingClassifier(n_estimators=2), np.array(["a", "b"])[Y % 2]),
        (RandomForestRegressor(2), X[:, :3]),
        (SVC(decision_function_shape="ovo"), np.arange(150) % 4),
        (SVC(), Y % 2),
        (SVR(), Y),
    ],
)
def test_trees_and_kernel_machines(source, y, opset):
    model = to_onnx(source.fit(X, y), X[:1], target_opset={"": 17, "ai.onnx.ml": opset})
    graph = check_types(model, {"X": X[:7]})
    assert all(isinstance(d, int) for value in graph.outputs.values() for d in value.shape[1:])


def test_a_head_on_trees():
    model = to_onnx(GradientBoostingClassifier(n_estimators=9).fit(X, Y), X[:1])
    learner = OnnxClassifier(Head(model), **QUICK).fit(X, Y)
    assert learner.score(X, Y) > 0.9
    exported = run(learner.to_onnx(), {"X": X})["probabilities"]
    assert_allclose(learner.predict_proba(X), exported, atol=1e-5)


def test_a_text_pipeline():
    texts = np.array(["win money now", "team lunch", "free money", "project meeting"] * 5, object)
    y = np.array([1, 0] * 10)
    source = make_pipeline(TfidfVectorizer(lowercase=False), LogisticRegression()).fit(texts, y)
    model = to_onnx(source, initial_types=[("text", StringTensorType([None, 1]))])
    feeds = {"text": texts[:, None]}
    check_types(model, feeds)
    learner = OnnxClassifier(model, **QUICK).fit(feeds, 1 - y)
    assert list(run(learner.to_onnx(), feeds)["output_label"]) == list(1 - y)


def test_a_layer_after_operators_on_integers():
    model = parse(
        """g (float[N, 4] x) => (float[N, 1] y) {
            q = QuantizeLinear(x, s, z)
            a = com.microsoft.QLinearAdd(q, s, z, q, s, z, s, z)
            b = com.microsoft.QLinearSigmoid(a, s, z, s, z)
            h = DequantizeLinear(b, s, z)
            y = MatMul(h, w)
        }""",
        s=np.float32(0.05),
        z=np.uint8(128),
        w=normal(4, 1),
    )
    x = normal(20, 4)
    assert check_types(model, {"x": x}).tensors["b"].dtype == np.uint8
    learner = OnnxRegressor(model, **QUICK).fit(x, x[:, 0])
    assert_allclose(learner.predict(x), run(learner.to_onnx(), {"x": x})["y"][:, 0], atol=1e-5)


def test_distances():
    text = "g (float[N, 4] x) => (float[] y) { y = com.microsoft.CDist<metric='euclidean'>(x, c) }"
    graph = check_types(parse(text.replace("'", '"'), c=normal(3, 4)), {"x": X})
    assert graph.outputs["y"].shape == (graph.inputs["x"].shape[0], 3)


def test_a_gradient_is_not_dropped_at_an_operator_that_nobody_knows():
    text = "g (float[N, 4] x) => (float[] y) { h = MatMul(x, w) k = local.Odd(h) y = Add(h, k) }"
    assert "Odd" in describe(parse(text, w=normal(4, 4))).blockers[0]


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("rows", [1, 2, "mirrored"])
@pytest.mark.parametrize("kind", ["Regressor", "Classifier"])
def test_linear_models_are_what_the_runtime_computes(kind, rows, transform):
    numbers = normal(1 if rows == 1 else 2, 5)
    if rows == "mirrored":
        numbers[0], rows = -numbers[1], 2
    settings = f"targets={rows}" if kind == "Regressor" else "classlabels_ints=[0, 1]"
    model = parse(f"""g (float[N, 4] x) => (float[N, C] y) {{
        {"label, " * (kind == "Classifier")} y = ai.onnx.ml.Linear{kind} <
            coefficients={numbers[:, 1:].ravel().tolist()}, intercepts={numbers[:, 0].tolist()},
            post_transform="{transform}", {settings}> (x)
    }}""")
    x = normal(9, 4)
    learner = OnnxLearner(model, max_iter=2, tol=None).fit(x, run(model, {"x": x})["y"] / 2)
    assert_allclose(learner.predict(x)["y"], run(learner.to_onnx(), {"x": x})["y"], atol=1e-5)


def test_a_lone_score_decides_by_its_sign():
    model = parse("""g (float[N, 1] x) => (int64[N] label, float[N, 2] y) {
        label, y = ai.onnx.ml.LinearClassifier <
            coefficients=[1.0], intercepts=[0.0], classlabels_ints=[0, 1]> (x)
    }""")
    x = np.float32([[-1], [0.2], [0.4], [2]])
    learner = OnnxClassifier(model, max_iter=1, tol=None).fit(x, [0, 1, 1, 1])
    assert list(learner.predict(x)) == list(run(learner.to_onnx(), {"x": x})["label"])
