"""A sparse input costs what its non-zeros do, and gives what the dense one does."""

import numpy as np
import onnx.parser
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier

from onnxcustom import MLP, from_sklearn
from onnxcustom.compiler.pipeline import Target
from onnxcustom.compiler.program import Program
from onnxcustom.graph import Function, constant, op, placeholder
from onnxcustom.graph.builder import nodes_of
from onnxcustom.passes.sparse import with_sparse_inputs

from support.fitting import classifier, close, labels, regressor, same_weights
from support.memory import traced_peak

COLUMNS = 2000


def uneven(rows=22, columns=COLUMNS, dtype=np.float32):
    """Short rows, four empty ones in a row, and two full ones."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns)) * (rng.random((rows, columns)) < 0.003)
    X[:, 7] = 1
    X[4:8] = 0
    X[[2, 13]] = rng.normal(size=(2, columns)) / 50
    return sparse.csr_array(X.astype(dtype))


@pytest.fixture
def never_dense(monkeypatch):
    """Gives a function after which making more than a sample of the rows dense is a failure."""
    original = sparse.csr_array.toarray

    def toarray(self, *args, **kwargs):
        assert self.shape[0] <= 5
        return original(self, *args, **kwargs)

    return lambda: monkeypatch.setattr(sparse.csr_array, "toarray", toarray)


@pytest.mark.parametrize("on_left", [True, False])
@pytest.mark.parametrize("flip_x", [0, 1])
@pytest.mark.parametrize("flip_other", [0, 1])
def test_every_gemm_equals_numpy(on_left, flip_x, flip_other):
    X, rng = uneven(dtype=float), np.random.default_rng(1)
    factor = X.toarray().T if flip_x else X.toarray()
    other = rng.normal(size=(factor.shape[1], 3) if on_left else (3, factor.shape[0]))
    expected = factor @ other if on_left else other @ factor
    bias = rng.normal(size=expected.shape[1])
    x, w = placeholder(float, X.shape), constant(other.T if flip_other else other)
    (a, flip_a), (b, flip_b) = [(x, flip_x), (w, flip_other)][:: 1 if on_left else -1]
    y = op.Gemm(a, b, bias, alpha=2.0, beta=0.5, transA=flip_a, transB=flip_b)
    function, packings = with_sparse_inputs(Function({"x": x}, {"y": y}), ["x"])
    assert "ScatterND" not in {node.op_type for node in nodes_of(function.outputs.values())}
    feeds = packings["x"](X, "d")
    assert feeds["long_numbers.x"].tolist() == [2, 13]
    found = Program(function, Target(n_threads=2))(feeds)["y"]
    close(found, 2 * expected + 0.5 * bias, 1e-10)


def test_a_product_with_a_vector_equals_numpy():
    X, w = uneven(dtype=float), np.random.default_rng(1).normal(size=COLUMNS)
    x = placeholder(float, ["batch", COLUMNS])
    function, packings = with_sparse_inputs(Function({"x": x}, {"y": x @ constant(w)}), ["x"])
    close(Program(function, Target())(packings["x"](X, "d"))["y"], X @ w, 1e-10)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"optimizer": "adam", "learning_rate": 0.01, "penalty": "l2", "n_threads": 2},
        {"accumulate": 2, "shuffle": True, "early_stopping": True, "validation_fraction": 0.4},
        {"optimizer": "lbfgs"},
        {"frozen": ["layer0.*"]},
    ],
    ids=lambda params: ",".join(params),
)
def test_an_mlp_trains_as_on_dense_rows(params, never_dense):
    X, y, weights = uneven(), labels(22), np.arange(22) % 3
    dense, params = X.toarray(), {"batch_size": 8} | params
    expected = classifier(MLP((4,), standardize=False), **params).fit(dense, y, weights)
    never_dense()
    found = classifier(MLP((4,), standardize=False), **params).fit(X, y, weights)
    same_weights(found.weights_, expected.weights_)
    close(found.loss_curve_, expected.loss_curve_)
    close(found.predict_proba(X), expected.predict_proba(dense))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("estimator", "classes"),
    [
        (LogisticRegression(), 2),
        (LogisticRegression(), 3),
        (Ridge(), 3),
        (MLPClassifier((3,), max_iter=2, random_state=0), 3),
    ],
)
def test_converted_models_train_as_on_dense_rows(estimator, classes, dtype, never_dense):
    X, y = uneven(dtype=dtype), labels(22, classes=classes)
    dense = X.toarray()
    params = {"optimizer": "sgd", "learning_rate": 0.05, "max_iter": 2, "tol": None}
    learner = from_sklearn(estimator.fit(dense, y), dense, random_state=0, **params)
    expected, score = learner.fit(dense, y).weights_, learner.score(dense, y)
    never_dense()
    same_weights(learner.fit(X, y).weights_, expected)
    assert learner.score(X, y) == pytest.approx(score, rel=1e-4)


def test_batches_without_a_non_zero_and_repeated_entries():
    X = uneven()
    twice = sparse.csr_array((X.data.repeat(2) / 2, X.indices.repeat(2), X.indptr * 2), X.shape)
    y = np.arange(22) / 22
    found, expected = (
        regressor(MLP((), standardize=False)).fit(rows, y) for rows in (twice, X.toarray())
    )
    same_weights(found.weights_, expected.weights_)
    close(found.predict(X[4:8]), np.repeat(found.weights_["layer0.bias"], 4))
    assert twice.nnz == 2 * X.nnz


def test_an_input_that_feeds_something_else_is_made_dense():
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[N,{COLUMNS}] x) => (float[N,1] y)
        <float[{COLUMNS},1] w = {{{",".join("0" * COLUMNS)}}}>
        {{ e = Cos(x)  a = MatMul(e, w)  b = MatMul(x, w)  y = Add(a, b) }}""")
    X, y = uneven(), np.arange(22) / 22
    found, expected = (regressor(model, learning_rate=1e-4).fit(a, y) for a in (X, X.toarray()))
    same_weights(found.weights_, expected.weights_)
    close(found.predict(X), expected.predict(X.toarray()))


def test_partial_fit_may_alternate_between_sparse_and_dense():
    X, y = uneven(), np.arange(22) / 22
    found, expected = (
        regressor(MLP((), standardize=False), optimizer="adam", learning_rate=0.01)
        for _ in range(2)
    )
    for rows in (X, X.toarray(), X.tocsc()):
        found.partial_fit(rows, y)
        expected.partial_fit(X.toarray(), y)
    same_weights(found.weights_, expected.weights_)


def test_a_few_full_rows_do_not_widen_the_others():
    rng = np.random.default_rng(0)
    short = sparse.random_array((4000, 100_000), density=1e-4, dtype="f", rng=rng, format="csr")
    full = sparse.csr_array(rng.random((3, 100_000), "f") / 1000)
    X, y = sparse.vstack([short[:2000], full, short[2000:]], format="csr"), rng.random(4003)
    learner = regressor(
        MLP((2,), standardize=False), batch_size=1000, max_iter=1, early_stopping=True
    )
    one_dense_batch = 1000 * 100_000 * 4
    assert traced_peak(lambda: learner.fit(X, y).predict(X)) < one_dense_batch / 20
    w = learner.weights_
    hidden = np.maximum(X @ w["layer0.weight"] + w["layer0.bias"], 0)
    close(learner.predict(X), (hidden @ w["layer1.weight"] + w["layer1.bias"])[:, 0])
