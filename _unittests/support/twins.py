"""One small network, as an ONNX model and as its twin in PyTorch."""

import numpy as np

from support import normal, parse


def network(outputs=3, ending="", dtype=np.float32, scale=0.5):
    """A 4-5-`outputs` tanh network. `ending` is an operator to put after its logits."""
    kind = "float" if dtype == np.float32 else "double"
    last = f"y = {ending}(z)" if ending else "y = Identity(z)"
    shapes = {"w1": (4, 5), "b1": (5,), "w2": (5, outputs), "b2": (outputs,)}
    return parse(
        f"""g ({kind}[N, 4] x) => ({kind}[N, {outputs}] y) {{
            p = MatMul(x, w1)  a = Add(p, b1)  h = Tanh(a)  z = Gemm(h, w2, b2)  {last}
        }}""",
        **{name: scale * normal(*shape, dtype=dtype) for name, shape in shapes.items()},
    )


def torch_twin(model):
    """The `network` as a module whose parameters have the same names."""
    import torch
    from onnx import numpy_helper

    class Twin(torch.nn.Module):
        def forward(self, x):
            return torch.tanh(torch.as_tensor(x) @ self.w1 + self.b1) @ self.w2 + self.b2

    twin = Twin()
    for tensor in model.graph.initializer:
        setattr(twin, tensor.name, torch.nn.Parameter(torch.tensor(numpy_helper.to_array(tensor))))
    return twin


def assert_close(weights, other, atol=2e-5):
    """Compare `weights_` with another such dict, or with a module's parameters."""
    if not isinstance(other, dict):
        other = {name: p.detach().numpy() for name, p in other.named_parameters()}
    assert weights.keys() == other.keys()
    for name, array in weights.items():
        np.testing.assert_allclose(array, other[name], rtol=0, atol=atol, err_msg=name)
