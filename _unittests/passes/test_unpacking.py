"""The gradient through a packed matrix is that of the matrix which the runtime's kernel applies."""

import numpy as np
import pytest
import torch

from onnxcustom.passes.memory import unpacking

from support import normal, parse, run, watching
from support.fitting import close, regressor, torch_fit

N = 21
CASES = [(4, 64, 16, None), (4, 96, 32, "packed"), (4, 48, 16, "whole"), (8, 32, 16, "packed")]
CASES += [(2, 64, 32, None)]
LEFT = [(4, 40, 16, None), (4, 32, 16, "fractions")]


@pytest.mark.parametrize("case", CASES + LEFT, ids=str)
@pytest.mark.parametrize("slab", [1 << 20, 500])
def test_what_lies_before_the_matrix_learns_as_in_pytorch(case, slab, monkeypatch):
    (bits, k, block, zeros), rng = case, np.random.default_rng(0)
    blocks = -(-k // block)
    stored = {
        "codes": rng.integers(0, 256, (N, blocks, block * bits // 8), np.uint8),
        "scales": normal(N * blocks) / 2**bits / 2,
    }
    if zeros == "packed":
        stored["zeros"] = rng.integers(0, 256, N * -(-blocks * bits // 8), np.uint8)
    elif zeros:
        stored["zeros"] = rng.integers(0, 15, N * blocks).astype("f") + (zeros == "fractions") / 2
    settings = f"K = {k}, N = {N}, bits = {bits}, block_size = {block}"
    layer = f"y = com.microsoft.MatMulNBits <{settings}> (h, {', '.join(stored)})"
    alone = parse(f"g (float[M,{k}] h) => (float[M,{N}] y) {{ {layer} }}", **stored)
    matrix = torch.tensor(run(alone, {"h": np.eye(k, dtype="f")})["y"])
    text = f"g (float[M,5] x) => (float[M,{N}] y) {{ h = MatMul(x, w)  {layer} }}"
    text = text.replace("<", "<accuracy_level = 4, ")  # training does not take up the offer
    X, Y, w = normal(7, 5), normal(7, N), torch.tensor(normal(5, k) / 9, requires_grad=True)

    monkeypatch.setattr(unpacking, "SLAB", slab)
    ours = regressor(parse(text, w=w.detach().numpy(), **stored), trainable="w")
    with watching.sessions() as made:
        ours.fit(X, Y)
    found = [n.op_type for graph, _ in made for n in watching.nodes_in(graph)]
    assert found.count("DequantizeLinear") == (case in CASES) * -(-N // (slab // k))
    torch_fit(lambda x: x @ w @ matrix, torch.optim.SGD([w], 0.1), X, Y, torch.nn.MSELoss())
    close(ours.weights_["w"], w)
