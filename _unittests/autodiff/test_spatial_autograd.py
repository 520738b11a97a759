"""Spatial and normalisation operators against PyTorch, far more sharply than differences allow."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from onnxcustom import gradient

from support import normal, parse, run

X, C = (5, 16, 12, 11), (16,)
STORED = {
    "scales": np.array([1, 1, 2, 2], np.float32),
    "pads": np.array([0, 0, 2, 1, 0, 0, 1, 3]),
    "zeros": np.zeros(C, np.float32),
    "ones": np.ones(C, np.float32),
}
CASES = {
    "y = Conv<pads=[1,1,1,1]>(x, a, b)": (
        lambda x, a, b: F.conv2d(x, a, b, padding=1), (7, 16, 3, 3), (7,)),
    "y = Conv<strides=[2,2], pads=[3,3,3,3]>(x, a)": (
        lambda x, a: F.conv2d(x, a, stride=2, padding=3), (7, 16, 7, 7)),
    "y = Conv<group=16, dilations=[2,2]>(x, a)": (
        lambda x, a: F.conv2d(x, a, groups=16, dilation=2), (16, 1, 3, 3)),
    "y = ConvTranspose<group=2, strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(x, a)": (
        lambda x, a: F.conv_transpose2d(x, a, None, 2, 1, 1, groups=2), (16, 3, 3, 3)),
    "y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)": (lambda x: F.max_pool2d(x, 2),),
    "y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)": (
        lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True),),
    "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)": (
        lambda x: F.max_pool2d(x, 3, 2, 1),),
    """y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1,
                       count_include_pad=1>(x)""": (lambda x: F.avg_pool2d(x, 3, 2, 1, True),),
    "y = GlobalAveragePool(x)": (lambda x: F.adaptive_avg_pool2d(x, 1),),
    'y = Resize(x, "", scales)': (lambda x: F.interpolate(x, scale_factor=2),),
    'y = Resize<mode="cubic">(x, "", scales)': (
        lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),),
    'y = Pad<mode="reflect">(x, pads)': (lambda x: F.pad(x, (1, 3, 2, 1), "reflect"),),
    'y = DepthToSpace<blocksize=2, mode="CRD">(x)': (lambda x: F.pixel_shuffle(x, 2),),
    'y = GridSample<padding_mode="reflection">(x, a)': (
        lambda x, a: F.grid_sample(x, a, "bilinear", "reflection", False), (5, 4, 3, 2)),
    "y = LayerNormalization(x, a, b)": (lambda x, a, b: F.layer_norm(x, [11], a, b), (11,), (11,)),
    "y = GroupNormalization<num_groups=4>(x, a, b)": (
        lambda x, a, b: F.group_norm(x, 4, a, b), C, C),
    "y = InstanceNormalization(x, a, b)": (
        lambda x, a, b: F.instance_norm(x, None, None, a, b), C, C),
    "y, m, v = BatchNormalization<training_mode=1>(x, a, b, zeros, ones)": (
        lambda x, a, b: F.batch_norm(x, None, None, a, b, training=True), C, C),
    "y = LRN<size=5, alpha=0.5>(x)": (lambda x: F.local_response_norm(x, 5, 0.5),),
}  # fmt: skip


@pytest.mark.parametrize("body", CASES)
@pytest.mark.parametrize("declared", ["N,16,12,11", "N,16,H,W"])
def test_against_autograd(body, declared):
    function, *shapes = CASES[body]
    arrays = {name: normal(*shape, seed=ord(name)) for name, shape in zip("xab", (X, *shapes))}
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays.values()]
    y = function(*leaves)
    g = normal(*y.shape)
    y.backward(torch.tensor(g))
    weights = {name: array for name, array in arrays.items() if name != "x"}
    model = parse(f"g (float[{declared}] x) => (float[] y) {{ {body} }}", **STORED, **weights)
    found = run(gradient(model, list(arrays)), {"x": arrays["x"], "y_grad": g}, threads=2)
    for name, leaf in zip(arrays, leaves):
        bound = 2e-5 * float(leaf.grad.abs().max())
        np.testing.assert_allclose(found[f"{name}_grad"], leaf.grad, atol=bound, err_msg=name)
