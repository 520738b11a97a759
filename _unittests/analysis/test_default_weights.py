"""Which stored tensors are trained by default. Whole architectures are tested with autodiff."""

import numpy as np
import pytest
import torch
from skl2onnx import to_onnx
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from torch import nn

from onnxcustom.analysis.weights import find_weights, select
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.frontend.tracing import trace

from support import normal, parse, zoo


def defaults(model):
    graph = trace(Bundle.load(model))
    weights = find_weights(graph, graph.outputs.values(), model.producer_name)
    return {name: weights[name].value.const for name in select(weights, None, None)}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scaler", [StandardScaler, MinMaxScaler, RobustScaler, MaxAbsScaler])
@pytest.mark.parametrize(
    ("last", "count"),
    [
        (Ridge(), 5),
        (LogisticRegression(), 15),
        (MLPRegressor(hidden_layer_sizes=(2,), max_iter=2, random_state=0), 13),
        (MLPClassifier((2,), max_iter=2, random_state=0), 19),
    ],
)
def test_scalers_are_left_out(scaler, last, count, dtype):
    X, y = normal(30, 4, dtype=dtype), np.arange(30) % 3
    model = to_onnx(make_pipeline(scaler(), last).fit(X, y), X[:1])
    assert sum(array.size for array in defaults(model).values()) == count


def test_projection_is_trained_without_its_centre():
    X, y = normal(30, 4), np.arange(30.0)
    model = to_onnx(make_pipeline(PCA(2), Ridge()).fit(X, y), X[:1])
    assert sorted(array.size for array in defaults(model).values()) == [1, 2, 8]


class Settings(nn.Module):
    """Parameters as they are before any training, among tensors that look like them."""

    def __init__(self):
        super().__init__()
        self.norms = nn.Sequential(
            nn.InstanceNorm1d(4), nn.LayerNorm(6, elementwise_affine=False), nn.LayerNorm(6)
        )
        self.register_buffer("running_mean", torch.rand(6))
        self.register_buffer("running_var", torch.rand(6))
        self.head = nn.Linear(24, 1)

    def forward(self, x):
        x = (self.norms(x) - self.running_mean) / (self.running_var + x.var()).sqrt()
        return self.head((x * torch.tensor([1.0, 2, 3, 5, 8, 13]).to(x)).flatten(1)) + 1.5


def test_settings_of_a_new_module():
    model = zoo.to_onnx(Settings().eval(), {"x": normal(2, 4, 6)}, dynamo=False)
    assert set(defaults(model)) == {name for name, _ in Settings().named_parameters()}


def test_trunk_that_computes_in_integers_is_left_out():
    model = parse(
        """g (float[N, 4] x) => (float[N, 2] y) {
            h = LayerNormalization(x, gain)
            q, scale, zero = DynamicQuantizeLinear(h)
            i = MatMulInteger(q, codes, zero)
            f = Cast<to=1>(i)
            branch = Mul(f, scale)
            both = Add(branch, h)
            y = MatMul(both, head)
        }""",
        gain=normal(4),
        codes=np.ones((4, 4), np.int8),
        head=normal(4, 2),
    )
    assert set(defaults(model)) == {"head"}
