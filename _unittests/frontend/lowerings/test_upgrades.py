"""A node of an older opset computes the same before and after it is restated."""

import numpy as np
import onnx
import pytest

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.tracing import trace
from onnxcustom.graph.export import to_model

from support import normal, parse, run

X = normal(2, 4, 5, 6)
STORED = {
    "up": np.array([1, 1, 2, 1.7], np.float32),
    "down": np.array([1, 1, 0.6, 0.4], np.float32),
    "mixed": np.array([1, 1, 0.6, 1.7], np.float32),
    "empty": np.zeros(0, np.float32),
    "sizes": np.array([2, 4, 3, 9]),
    "pads": np.array([0, 0, 1, 2, 0, 0, -1, 1]),
    "c": normal(4),
    "positive": normal(4) ** 2,
    "pair": normal(2),
    "grid": normal(2, 3, 3, 2),
    "rois": np.array([[0.5, 1, 4, 3.5]], np.float32),
    "image": np.array([1]),
    "places": np.arange(6).reshape(1, 1, 1, 6) % 5,
    "row": normal(1, 1, 1, 6),
}
ROUNDED_UP = "kernel_shape=[2,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1"


def model_of(body, opset, shape="N,4,H,W"):
    return parse(f"g (float[{shape}] x) => (float[] y) {{ {body} }}", opset, **STORED)


@pytest.mark.parametrize("shape", ["2,4,5,6", "N,C,H,W"])
@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(x)"),
        (9, "y = Upsample(x, up)"),
        (9, 'y = Upsample<mode="linear">(x, up)'),
        (10, "y = Resize(x, up)"),
        (10, "y = Resize(x, down)"),
        (10, "y = Resize(x, mixed)"),
        (10, "s = Abs(down) y = Resize(x, s)"),
        (10, "s = Abs(mixed) y = Resize(x, s)"),
        (10, 'y = Resize<mode="linear">(x, mixed)'),
        (11, 'y = Resize<mode="cubic">(x, empty, mixed)'),
        (11, 'y = Resize<mode="linear">(x, empty, empty, sizes)'),
        (11, 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, empty, mixed)'),
        (9, "y = Pad<pads=[0,0,1,2,0,0,-1,1], value=1.5>(x)"),
        (10, 'y = Pad<pads=[0,0,1,2,0,0,2,1], mode="reflect">(x)'),
        (11, 'y = Pad<mode="edge">(x, pads)'),
        (7, "y = BatchNormalization<spatial=1>(x, c, c, c, positive)"),
        (9, "y = BatchNormalization<epsilon=0.1>(x, c, c, c, positive)"),
        (9, "y, m, v, sm, sv = BatchNormalization(x, positive, positive, c, positive)"),
        (18, "y = GroupNormalization<num_groups=2>(x, pair, pair)"),
        (16, "y = GridSample(x, grid)"),
        (16, 'y = GridSample<mode="bicubic", padding_mode="border">(x, grid)'),
        (16, 'y = GridSample<mode="nearest">(x, grid)'),
        (10, "y = RoiAlign<output_height=2, output_width=2>(x, rois, image)"),
        (12, f"y = MaxPool<{ROUNDED_UP}>(x)"),
        (11, f"y = AveragePool<{ROUNDED_UP}, count_include_pad=1>(x)"),
        (18, f"y = LpPool<{ROUNDED_UP}>(x)"),
        (9, "y = DepthToSpace<blocksize=2>(x)"),
        (9, "y = Clip<max=0.5>(x)"),
        (9, "y = Slice<starts=[1], ends=[-1], axes=[2]>(x)"),
        (9, "y, i = TopK<k=2>(x)"),
        (9, "y = Scatter<axis=2>(x, places, row)"),
        (11, "y = Softmax(x)"),
        (11, "z, y = Split<axis=1>(x)"),
        (11, "z, y = Split<axis=1, split=[1,3]>(x)"),
        (11, "z = Unsqueeze<axes=[0,2]>(x) y = Squeeze<axes=[2]>(z)"),
        (11, "y = ReduceSum<axes=[1], keepdims=0>(x)"),
        (13, "y = ReduceMean<axes=[-1]>(x)"),
    ],
)
def test_same_output(opset, body, shape):
    model = model_of(body, opset, shape)
    graph = trace(Bundle.load(model))
    restated = to_model(graph.inputs, graph.outputs)
    onnx.checker.check_model(restated, full_check=True)
    expected = run(model, {"x": X}, optimize=False)["y"]
    np.testing.assert_allclose(run(restated, {"x": X})["y"], expected, atol=1e-5)
    inferred = graph.outputs["y"].shape
    assert all(n == size for n, size in zip(inferred, expected.shape) if isinstance(n, int))


def test_batch_normalization_by_element_is_refused():
    model = model_of("y = BatchNormalization<spatial=0>(x, c, c, c, positive)", 7)
    with pytest.raises(UnsupportedModelError, match="spatial=0"):
        trace(Bundle.load(model))
