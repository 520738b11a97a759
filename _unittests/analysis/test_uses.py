"""Weights that are transformed before they meet the data, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from support import normal, parse
from support.fitting import close, regressor, torch_fit

X, Y, W = normal(8, 4, 4, 5), normal(8, 4, 4, 5, seed=1), normal(5, 5)
SIZE = {"size": np.array([1, 5, 4, 4])}


def model(node, table, **settings):
    """As DINOv2 adds its table of positions."""
    text = f"""g (float[N,4,4,5] x) => (float[N,4,4,5] y) {{
        a = Transpose<perm=[0,3,1,2]>(table)  b = {node}  c = Transpose<perm=[0,2,3,1]>(b)
        s = Add(x, c)  y = MatMul(s, w) }}"""
    return parse(text, table=table, w=W, **settings)


def resizing(mode, **how):
    return lambda a: F.interpolate(a, (4, 4), mode=mode, **how)


@pytest.mark.parametrize(
    ("node", "side", "settings", "peer"),
    [
        ('Resize<mode="cubic">(a, "", "", size)', 9, SIZE, resizing("bicubic")),
        ('Resize<mode="cubic">(a, "", "", size)', 3, SIZE, resizing("bicubic")),
        (
            'Resize<mode="linear", antialias=1, exclude_outside=1>(a, "", scales)',
            8,
            {"scales": np.float32([1, 1, 0.5, 0.5])},
            resizing("bilinear", antialias=True),
        ),
        ('Resize(a, "", "", size)', 2, SIZE, resizing("nearest")),
        (
            "Pad(a, pads, fill)",
            3,
            {"pads": [0, 0, 1, 1, 0, 0, 0, 0], "fill": np.float32(2)},
            lambda a: F.pad(a, (1, 0, 1, 0), value=2),
        ),
        ("AveragePool<kernel_shape=[2,2]>(a)", 5, {}, lambda a: F.avg_pool2d(a, 2, 1)),
        ("Clip(a, low)", 4, {"low": np.float32(0.1)}, lambda a: a.clamp(min=0.1)),
        ("LpNormalization<axis=1>(a)", 4, {}, F.normalize),
        ("Trilu(a)", 4, {}, torch.triu),
    ],
)
def test_a_transformed_table_is_trained_and_the_settings_are_not(node, side, settings, peer):
    start = normal(1, side, side, 5)
    learner = regressor(model(node, start, **settings)).fit(X, Y)
    table, w = (torch.tensor(a, requires_grad=True) for a in (start, W))

    def forward(x):
        return (x + peer(table.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)) @ w

    torch_fit(forward, torch.optim.SGD([table, w], 0.1), X, Y, F.mse_loss)
    assert learner.weights_.keys() == {"table", "w"}
    close(learner.weights_["table"], table)
    close(learner.predict(X), forward(torch.tensor(X)), 1e-3)


@pytest.mark.parametrize(
    ("node", "table"), [("Trilu(a)", np.ones((1, 4, 4, 5))), ("Sqrt(a)", normal(1, 4, 4, 5) ** 2)]
)
def test_what_a_mask_or_a_spread_is_made_of_stays_fixed(node, table):
    assert regressor(model(node, np.float32(table))).fit(X, Y).weights_.keys() == {"w"}
