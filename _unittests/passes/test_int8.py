"""``precision="int8"``: which products are rounded, by how much, and what stays exact."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from onnxcustom.compiler.pipeline import Target
from onnxcustom.compiler.program import Program
from onnxcustom.exceptions import CheckpointError, ConvergenceError
from onnxcustom.fitting.warnings import warnings_for
from onnxcustom.graph import Function, placeholder
from onnxcustom.passes.int8 import frozen, products
from onnxcustom.passes.int8.codes import MatrixCodes, RowCodes
from onnxcustom.runtime import Device

from support import normal, parse, quantized, run, watching
from support.fitting import close, regressor, same_weights, torch_fit

K, N = 48, 80
"""The blocks of the turn divide neither."""
X, Y, FIRST, FROZEN = normal(8, 5), normal(8, N), normal(5, K) / 3, normal(K, N) / 7


@pytest.fixture(autouse=True)
def small_matrices_count(monkeypatch):
    monkeypatch.setattr(products, "LEAST_SIDE", 16)


def network(layer="y = MatMul(h, w)", **stored):
    text = f"g (float[M,5] x) => (float[M,{N}] y) {{ h = MatMul(x, first)  {layer} }}"
    return parse(text, first=FIRST, **stored or {"w": FROZEN})


def learner(model, **params):
    return regressor(model, **{"trainable": "first", "precision": "int8"} | params)


def fitted(estimator, X=X, y=Y):
    """Fit it, and count the integer products in each session that has any."""
    with watching.sessions() as made:
        estimator.fit(X, y)
    kinds = [[node.op_type for node in watching.nodes_in(graph)] for graph, _ in made]
    return [count for own in kinds if (count := own.count("MatMulIntegerToFloat"))]


def product(x, w):
    rows = placeholder(np.float32, ["rows", len(w)])
    matrix = MatrixCodes.of(w)
    y = RowCodes.of(rows, len(w), matrix.gains).times(matrix)
    return Program(Function({"x": rows}, {"y": y}), Target(n_threads=1))({"x": x})["y"]


def error(found, expected, axis=None):
    return np.linalg.norm(found - expected, axis=axis) / np.linalg.norm(expected, axis=axis)


def packed(model, how):
    """Quantize the frozen matrix alone."""
    model.graph.node[0].name, model.graph.node[1].name = "trained", "frozen"
    return how(model, nodes_to_exclude=["trained"])


FORMS = {
    "MatMul": network,
    "Gemm": lambda: network(
        "y = Gemm <transB = 1, alpha = 0.5, beta = 2.0> (h, w, b)", w=FROZEN.T, b=normal(N)
    ),
    "transposed": lambda: network("t = Transpose(w)  y = MatMul(h, t)", w=FROZEN.T),
    "three axes": lambda: network(
        "a = Unsqueeze(h, one)  p = MatMul(a, w)  y = Squeeze(p, one)", w=FROZEN, one=[1]
    ),
    "int8": lambda: network(
        "w = DequantizeLinear(codes, step)  y = MatMul(h, w)",
        codes=np.int8(FROZEN * 200),
        step=np.full(N, 0.005, "f"),
    ),
    "4-bit": lambda: packed(network(), quantized.nbits),
    "int4": lambda: packed(network(), lambda m, **more: quantized.nbits(m, "QDQ", **more)),
}


@pytest.mark.parametrize("form", FORMS)
def test_both_passes_are_rounded_and_learn_nearly_as_in_pytorch(form):
    model = FORMS[form]()
    # The frozen layer is affine, so plain onnxruntime shows it on a basis.
    layer = FORMS[form]()
    del layer.graph.node[0]
    layer.graph.input[0].name, layer.graph.input[0].type.tensor_type.shape.dim[1].dim_value = "h", K
    basis = torch.tensor(run(layer, {"h": np.eye(K + 1, K, dtype="f")}, optimize=False)["y"])
    w, first = basis[:K] - basis[K], torch.tensor(FIRST, requires_grad=True)
    optimizer = torch.optim.SGD([first], 0.1)
    torch_fit(lambda x: x @ first @ w + basis[K], optimizer, X, Y, torch.nn.MSELoss())

    ours = learner(model)
    assert fitted(ours) == [2]
    assert 1e-4 < error(ours.weights_["first"] - FIRST, first.detach().numpy() - FIRST) < 0.02


@pytest.mark.parametrize("share", [0, 1e-3, 1e3])
def test_a_channel_is_rounded_by_what_it_adds_to_the_product(share):
    """A file's column of zeros has the scale 1, which makes such a channel in the gradient."""
    x, w = normal(8, K), FROZEN.copy()
    x[:, :4], w[:4] = x[:, :4] / (share or 1e-3), w[:4] * share
    assert error(product(x, w), x @ w) < 0.02


def test_like_layers_keep_their_own_numbers(monkeypatch):
    layers = "a = MatMul(h, u)  b = MatMul(h, v)  y = Sub(a, b)"
    model = network(layers, u=FROZEN, v=normal(K, N, seed=1) / 7)
    model.graph.node[0].name = "trained"
    model = quantized.nbits(model, nodes_to_exclude=["trained"])
    monkeypatch.setattr(frozen, "_LARGE", 64)
    ours = learner(model)
    assert fitted(ours) == [4]
    exact = learner(model, precision="full").fit(X, Y)
    assert error(ours.weights_["first"] - FIRST, exact.weights_["first"] - FIRST) < 0.02


@pytest.mark.parametrize("depth", [20, 64, 2100])
def test_each_row_has_its_own_scale_and_outliers_leave_the_others_their_bits(depth):
    x, w = normal(6, depth), normal(depth, 9)
    x *= np.float32([1, 1e-25, 1e25, 1, 1, 1])[:, None]
    x[3, 5], x[4] = 1e9, x[4] + 100
    assert error(product(x, w).astype(float), x.astype(float) @ w, axis=1).max() < 0.03
    x[:, 7], w[7] = 0, 0
    x[0, 7] = 2 * depth**0.5  # unturned, it would take up nearly the whole range
    assert error(product(x, w)[0], x[0] @ w) < 0.05


def test_zeros_stay_zeros_and_what_is_not_finite_stays_so_in_its_own_row():
    x, w = normal(6, K), FROZEN.copy()
    x[0], x[1, 40], x[2, 0], x[3, 17], w[:, 2] = 0, np.nan, np.inf, -np.inf, 0
    y = product(x, w)
    assert not y[0].any() and not y[4:, 2].any() and not np.isfinite(y[1:4]).any()
    assert np.array_equal(y[4:], product(x[4:], w))
    assert product(x[:0], w).shape == (0, N) and np.isnan(product(x[1:2], w)).all()


def test_no_pair_of_codes_can_saturate_the_kernel_for_avx2():
    """It adds the products of two neighbouring inputs, of up to 255 each, in 16 bits."""
    codes = MatrixCodes.of(normal(256, 500)).codes.const.astype(int).reshape(-1, 2, 500)
    worst = np.maximum(codes.clip(min=0).sum(1), -codes.clip(max=0).sum(1)).max(0)
    assert worst.min() >= 126 and 255 * worst.max() < 2**15


def test_a_diverged_fit_is_noticed():
    for precision in ("full", "int8"):
        with pytest.raises(ConvergenceError, match="diverged"):
            learner(network(), precision=precision, learning_rate=1e20).fit(X, Y)


def test_validation_predictions_and_exports_have_the_numbers_of_the_file():
    ours = learner(network()).fit(X, Y, X_val=X, y_val=Y)
    exact = X @ ours.weights_["first"] @ FROZEN
    close(ours.predict(X), exact)
    close(run(ours.to_onnx(), {"x": X})["y"], exact)
    close(ours.history_[-1]["val_loss"], np.mean((exact - Y) ** 2), 1e-5)
    assert "MatMulIntegerToFloat" not in quantized.operators(ours.training_step(X, Y).model)


def test_a_resumed_or_pickled_run_equals_the_whole_one(tmp_path):
    whole = learner(network(), max_iter=2).fit(X, Y).weights_
    learner(network(), max_iter=1, checkpoint=tmp_path).fit(X, Y)
    same_weights(learner(network(), checkpoint=tmp_path).fit(X, Y).weights_, whole, 1e-7)
    half = pickle.loads(pickle.dumps(learner(network(), max_iter=1).fit(X, Y)))
    same_weights(half.partial_fit(X, Y).weights_, whole, 1e-7)
    with pytest.raises(CheckpointError, match="precision"):
        learner(network(), checkpoint=tmp_path, precision="full").fit(X, Y)


def trunk():
    text = f"g (float[M,{K}] x) => (float[M,{N}] y) {{ h = MatMul(x, w)  y = Mul(h, first) }}"
    return parse(text, w=FROZEN, first=normal(N))


DECLINED = {
    "nothing frozen": (network, {"trainable": ["first", "w"]}, X),
    "a cached trunk": (trunk, {}, normal(8, K)),
    "small": (
        lambda: network("a = MatMul(h, u)  y = MatMul(a, v)", u=normal(K, 8), v=normal(8, N) / 30),
        {},
        X,
    ),
    "a filter bank": (lambda: network(w=abs(FROZEN)), {}, X),
}


@pytest.mark.parametrize("case", DECLINED)
def test_with_nothing_to_round_it_warns_and_trains_as_in_full(case):
    model, params, X = DECLINED[case]
    with pytest.warns(UserWarning, match="changes nothing"):
        ours = learner(model(), **params)
        assert not fitted(ours, X)
    same_weights(ours.weights_, learner(model(), precision="full", **params).fit(X, Y).weights_, 0)


def test_a_vocabulary_is_left_in_floats(monkeypatch):
    monkeypatch.setattr(products, "_LONGEST_SIDE", N - 1)
    with pytest.warns(UserWarning, match="changes nothing"):
        assert not fitted(learner(network()))


def test_lbfgs_is_refused():
    with pytest.raises(ValueError, match="precision='int8': it needs the exact gradient"):
        learner(network(), optimizer="lbfgs", batch_size="auto").fit(X, Y)


def test_on_a_gpu_it_warns():
    settings = SimpleNamespace(precision="int8", device=Device("cuda"), learning_rate={})
    monitor, trained = SimpleNamespace(records=[{}]), SimpleNamespace(start=None)
    (warning,) = warnings_for(monitor, trained, settings, None)
    assert "is for a CPU" in warning
