"""What an exporter merged trains apart, and what was tied stays tied, as they do in PyTorch."""

import numpy as np
import pytest
import torch
from onnx import checker, helper
from torch import nn
from torch.nn import functional as F

from onnxcustom import describe

from support import normal, parse, run, zoo
from support.fitting import close, regressor, torch_fit, torch_run


class Fresh(nn.Module):
    """Equal parameters of every kind, before any training, and some that are truly one."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.twice = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.tied.weight = self.first.weight
        self.norms = nn.ModuleList(nn.LayerNorm(8) for _ in range(3))
        self.norms[2].weight = self.norms[0].weight
        self.plain, self.batch = nn.LayerNorm(8, elementwise_affine=False), nn.BatchNorm1d(8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        layer.self_attn.in_proj_bias.data.normal_()  # an optimizer may drop a bias of zeros
        layer.self_attn.out_proj.bias.data.normal_()
        self.copies = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, x):
        x = self.norms[1](self.tied(self.norms[0](self.first(x)).tanh()))
        x = self.norms[2](self.plain(self.norms[1](self.batch(x).tanh())).tanh())
        return self.twice(self.copies(self.twice(x[:, None].repeat(1, 2, 1))))[:, 0]


@pytest.mark.parametrize(
    "options",
    [{"dynamo": True}, {"dynamo": False}, {"dynamo": False, "do_constant_folding": False}],
    ids=["dynamo", "torchscript", "not folded"],
)
def test_a_new_module_takes_the_steps_of_pytorch(options):
    torch.manual_seed(0)
    module, feeds, y = Fresh().eval(), {"x": normal(10, 8)}, 3 * normal(10, 8, seed=1)
    model = zoo.to_onnx(module, {"x": normal(3, 8)}, **options)
    weights = describe(model).weights
    assert {"norms.1.weight", "norms.2.bias", "batch.bias", "copies.layers.1.norm1.weight"} <= {
        *weights
    }
    fitted = regressor(model).fit(feeds, y)
    torch_fit(module, torch.optim.SGD(module.parameters(), 0.1), feeds, y, F.mse_loss)
    close(fitted.predict(feeds), torch_run(module, feeds), 1e-3)
    close(run(fitted.to_onnx(), feeds)["y"], torch_run(module, feeds), 1e-3)


def optimized(second):
    """Two layers with normalizations, as they are left by a tool that merges equal tensors."""
    return parse(
        f"""g (float[N, 4] x) => (float[N, 4] y) {{
            a = Gemm(x, w, zeros)  b = BatchNormalization(a, ones, zeros, zeros, ones)
            c = Gemm(b, {second}, zeros)  y = BatchNormalization(c, ones, zeros, zeros, ones)
        }}""",
        header=', producer_name: "tf2onnx"',
        w=normal(4, 4),
        v=normal(4, 4, seed=1),
        ones=np.ones(4, np.float32),
        zeros=np.zeros(4, np.float32),
    )


@pytest.mark.parametrize(("second", "layers"), [("v", 2), ("w", 1)], ids=["two", "one twice"])
def test_ones_and_zeros_without_the_exporters_notes(second, layers):
    x = normal(9, 4)
    model = optimized(second)
    model.ir_version = 3  # in which every stored tensor must be listed as an input too
    for tensor in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    fitted = regressor(model, learning_rate=0.01).fit(x, x)
    assert len(fitted.weights_) == 4 * layers
    exported = fitted.to_onnx()
    checker.check_model(exported)
    close(run(exported, {"x": x})["y"], fitted.predict(x))
    statistics = [node.input[3:] for node in exported.graph.node if len(node.input) == 5]
    assert fitted.weights_.keys().isdisjoint(name for pair in statistics for name in pair)


def test_an_alias_of_a_trained_tensor_is_a_tie():
    model = parse(
        """g (float[N, 4] x) => (float[N, 4] y) {
            "head.weight" = Identity("words.weight")
            h = MatMul(x, "words.weight")  y = MatMul(h, "head.weight")
        }""",
        header=', producer_name: "pytorch"',
        **{"words.weight": normal(4, 4)},
    )
    assert list(describe(model).weights) == ["words.weight"]
