"""The runtime's fused operators: the same outputs as its kernels, and their slopes."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

from onnxcustom import gradient
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.testing import check_gradient

from support import normal, parse, run

X, ROW, IMAGE = (2, 3, 4), (4,), (1, 2, 4, 4)
CONV = {"x": IMAGE, "w": (2, 2, 3, 3), "b": (2,)}
SKIP = {"x": X, "s": X, "k": ROW, "b": ROW}


def verify(model, feeds, wrt=None):
    expected = run(model, feeds, optimize=False)
    backward = gradient(model, wrt)
    onnx.checker.check_model(backward, full_check=True)
    assert [entry.domain for entry in backward.opset_import] == [""]
    found = run(backward, feeds | {f"{name}_grad": y for name, y in expected.items()})
    for name, y in expected.items():
        np.testing.assert_allclose(found[name], y, atol=2e-5)
    check_gradient(model, feeds, wrt, step=1e-3)


@pytest.mark.parametrize(
    ("node", "shapes"),
    [
        ("FusedMatMul<alpha=0.5, transB=1>", {"a": X, "b": (2, 5, 4)}),
        ("FusedMatMul<transA=1>", {"a": X, "b": (3, 2)}),
        ("FusedMatMul<transBatchA=1, transBatchB=1, transB=1>", {"a": X, "b": (5, 3, 4)}),
        ('FusedGemm<activation="Tanh", transB=1, beta=0.5>', {"a": (3, 2), "b": (4, 2), "c": ROW}),
        ('FusedGemm<activation="LeakyRelu", activation_alpha=0.3>', {"a": (3, 2), "b": (2, 4)}),
        ('FusedConv<activation="Sigmoid", strides=[2, 1]>', CONV),
        ('FusedConv<activation="Clip", activation_params=[-1.0, 2.0]>', CONV),
        ('FusedConv<activation="HardSigmoid", activation_params=[0.1, 0.4]>', CONV),
        ('FusedConv<activation="Tanh", pads=[1, 1, 1, 1]>', CONV | {"z": IMAGE}),
        ("BiasGelu", {"x": X, "b": ROW}),
        ("FastGelu", {"x": X, "b": ROW}),
        ("FastGelu", {"x": X}),
        ("Gelu", {"x": X}),
        ("QuickGelu", {"x": X}),
        ("QuickGelu<alpha=1.0>", {"x": X}),
        ("SkipLayerNormalization<epsilon=0.1>", SKIP | {"c": ROW}),
        ("SkipLayerNormalization", {"x": X, "s": X[1:], "k": ROW}),
        ("SkipSimplifiedLayerNormalization<epsilon=0.1>", SKIP),
        ("SimplifiedLayerNormalization<axis=1, epsilon=0.1>", {"x": X, "k": X[1:]}),
        ("SimplifiedLayerNormalization", {"x": X, "k": ROW}),
    ],
)
def test_operator(node, shapes):
    domain = "" if node.startswith("Simplified") else "com.microsoft."
    inputs = ",".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
    model = parse(f"g ({inputs}) => (float[] y) {{ y = {domain}{node}({','.join(shapes)}) }}")
    feeds = {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    verify(model, feeds, list(feeds))


@pytest.mark.parametrize("kind", ["", "Simplified"])
def test_the_sum_that_a_skip_normalization_hands_on(kind):
    text = f"""g (float[N, 3, 4] x, float[N, 3, 4] s) => (float[N, 3, 4] y, float[N, 3, 4] t) {{
        y, "", "", t = com.microsoft.Skip{kind}LayerNormalization(x, s, k, b) }}"""
    verify(
        parse(text, k=normal(4), b=normal(4, seed=1)), {"x": normal(*X), "s": normal(*X, seed=1)}
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 4, 3), nn.LayerNorm(4)
        self.up, self.down, self.head = nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 3)

    def forward(self, image):
        x = self.conv(image).tanh().flatten(2).transpose(1, 2)
        x = (x @ x.transpose(1, 2) / 2).softmax(-1) @ x
        x = self.norm(x + self.down(nn.functional.gelu(self.up(x))))
        return self.head(nn.functional.silu(x).mean(1)).tanh()


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_the_optimizer_saved(tmp_path):
    torch.manual_seed(0)
    module, plain, saved = Block(), tmp_path / "plain.onnx", tmp_path / "saved.onnx"
    x, g = normal(2, 2, 4, 4), normal(2, 3)
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "N"}}}
    torch.onnx.export(module, (torch.tensor(x),), plain, opset_version=17, dynamo=False, **names)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(saved)
    ort.InferenceSession(plain, options)
    fused = {node.op_type for node in onnx.load(saved).graph.node if node.domain}
    assert fused >= {"FusedConv", "FusedGemm", "FusedMatMul", "BiasGelu", "QuickGelu"}

    found = run(gradient(saved), {"x": x, "y_grad": g})
    module(torch.tensor(x)).backward(torch.tensor(g))
    # The exporter renames and transposes some weights, so they are told apart by their norms.
    norms = sorted(np.linalg.norm(found[name]) for name in found if name != "y")
    expected = sorted(weight.grad.norm().item() for weight in module.parameters())
    np.testing.assert_allclose(norms, expected, rtol=1e-4)
    np.testing.assert_allclose(found["conv.weight_grad"], module.conv.weight.grad, atol=1e-5)


HEADS = {
    "matmul": "m = MatMul(h, w)  y = Add(m, b)",
    "gemm": "f = Flatten<axis=-1>(h)  y = Gemm(f, w, b)",
    "pooled": "m = ReduceMean<keepdims=0>(h, one)  p = MatMul(m, w)  q = Add(p, b)  y = Softmax(q)",
}


def opaque_trunk(head):
    text = f"""g (float[N, 4, 4] x) => (float[] y) <int64[1] one = {{1}}> {{
        [trunk] h = com.microsoft.Inverse(x)  {head} }}"""
    return parse(text, w=normal(4, 2), b=normal(2))


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_a_head_behind_an_unknown_operator(head):
    x = normal(3, 4, 4) + 4 * np.eye(4, dtype=np.float32)
    assert [o.name for o in gradient(opaque_trunk(head)).graph.output] == ["y", "w_grad", "b_grad"]
    check_gradient(opaque_trunk(head), {"x": x}, ["w", "b"])


def test_the_runtime_or_a_declaration_gives_the_rank_behind_an_unknown_operator():
    model = opaque_trunk("m = MatMul(h, w)  n = Add(m, b)  y = Gather<axis=1>(n, one)")
    check_gradient(model, {"x": normal(3, 4, 4) + 4 * np.eye(4, dtype=np.float32)}, ["w", "b"])
    model.graph.node[0].domain = "local"
    with pytest.raises(UnsupportedModelError, match="rank"):
        gradient(model)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("h", 1, ["N", 4, 4]))
    gradient(model)


def test_a_gradient_across_an_unknown_operator_is_refused():
    with pytest.raises(UnsupportedModelError, match=r"Inverse \(node 'trunk'\).*'x'"):
        gradient(opaque_trunk(HEADS["matmul"]), "x")
