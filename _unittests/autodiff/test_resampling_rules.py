"""Resizing, padding and sampling: one line for each case, against finite differences."""

import numpy as np
import pytest

from onnxcustom import gradient
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.testing import check_gradient

from support import check, normal, parse, run

IMAGE = (2, 2, 4, 5)


def floats(*numbers):
    return np.array(numbers, np.float32)


def check_lowered(node, feeds, **stored):
    """A restated node has to give the same output, as well as the right gradient."""
    inputs = ",".join(f"float[{','.join('?' * x.ndim)}] {name}" for name, x in feeds.items())
    model = parse(f"g ({inputs}) => (float[] y) {{ y = {node} }}", **stored)
    y = run(model, feeds)["y"]
    restated = run(gradient(model, list(feeds)), feeds | {"y_grad": y})["y"]
    np.testing.assert_allclose(restated, y, atol=1e-5)
    check_gradient(model, feeds, list(feeds), step=1e-3)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "transform",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
def test_resize(mode, transform):
    resize = f'y = Resize<mode="{mode}", coordinate_transformation_mode="{transform}">'
    check(f'{resize}(x, "", s)', "float", x=IMAGE, s=floats(1, 1, 0.6, 1.7))
    check(f'{resize}(x, "", "", s)', "float", x=IMAGE, s=np.array([2, 2, 8, 15]))


@pytest.mark.parametrize(
    ("attributes", "x", "scales"),
    [
        ('coordinate_transformation_mode="asymmetric", nearest_mode="floor"', IMAGE, (1, 1, 2, 3)),
        ('nearest_mode="round_prefer_ceil"', (2, 2, 3), (1, 1, 4)),
        ('nearest_mode="floor"', IMAGE, (1, 1, 2, 2)),
        ("axes=[3,2]", IMAGE, (2, 1)),
        ("axes=[1]", IMAGE, (2,)),
        ('mode="linear", antialias=1', IMAGE, (1, 1, 0.5, 0.45)),
        ('mode="cubic", antialias=1, axes=[-1]', IMAGE, (0.7,)),
        ('mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5', IMAGE, (1, 1, 2, 0.8)),
        ('mode="linear"', (2, 2, 5), (1, 1, 1.5)),
        ('mode="linear"', (1, 2, 2, 3, 2), (1, 1, 2, 2, 2)),
        ('mode="linear"', IMAGE, (1, 2, 1.5, 1)),
        ('mode="linear"', IMAGE, (1, 1, 1.1, 2)),
        ('mode="linear"', IMAGE, (1, 1, 1.1, 1.1)),
    ],
)
def test_resize_by_scales(attributes, x, scales):
    check(f'y = Resize<{attributes}>(x, "", s)', "float", x=x, s=floats(*scales))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_crop_and_resize(mode):
    transform = 'coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=9.0'
    stored = {"roi": floats(0.2, -0.3, 0.9, 1.2), "s": np.array([4, 6])}
    body = f'y = Resize<mode="{mode}", axes=[2,3], {transform}>(x, roi, "", s)'
    check(body, "float", x=IMAGE, **stored)


def test_resize_to_the_size_of_another_tensor():
    body = 's = Shape(like) z = Resize<mode="linear">(x, "", "", s) y = Mul(z, like)'
    check(body, "float", x=IMAGE, like=(2, 2, 7, 3))


def test_resize_that_keeps_the_aspect_ratio():
    resize = 'y = Resize<mode="{}", axes=[2,3], keep_aspect_ratio_policy="not_larger">(x,"","",s)'
    check(resize.format("nearest"), "float", x=IMAGE, s=np.array([8, 7]))
    with pytest.raises(UnsupportedModelError, match="give the exact sizes"):
        check(resize.format("linear"), "float", x=IMAGE, s=np.array([8, 7]))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode):
    check(f'y = Pad<mode="{mode}">(x, p)', x=(3, 4), p=np.array([2, -1, 1, 2]))
    check(f'y = Pad<mode="{mode}">(x, p, v, a)', x=(3, 4), v=(), p=np.array([1, 3]), a=[-1])


@pytest.mark.parametrize(
    "node",
    [
        "DepthToSpace<blocksize=2>(x)",
        'DepthToSpace<blocksize=2, mode="CRD">(x)',
        "SpaceToDepth<blocksize=2>(x)",
        "CenterCropPad<axes=[1,-1]>(x, s)",
    ],
)
def test_rearranging(node):
    check(f"y = {node}", x=(2, 8, 2, 4), s=np.array([5, 7]))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [0, 1])
def test_grid_sample(mode, padding, corners):
    node = f'GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, grid)'
    check_lowered(node, {"x": normal(*IMAGE), "grid": normal(2, 2, 3, 2)})


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_grid_sample_in_float16_finds_the_pixels_of_a_wide_image(mode):
    arrays = normal(1, 2, 3, 3001), np.tanh(normal(1, 5, 5, 2)), normal(1, 2, 5, 5)
    feeds = {name: x.astype(np.float16) for name, x in zip(("x", "grid", "y_grad"), arrays)}
    found = {}
    for kind, dtype in (("float", np.float32), ("float16", np.float16)):
        inputs = f"{kind}[1, 2, 3, 3001] x, {kind}[1, 5, 5, 2] grid"
        model = parse(f'g ({inputs}) => ({kind}[] y) {{ y = GridSample<mode="{mode}">(x, grid) }}')
        backward = gradient(model, ["x", "grid"])
        found[kind] = run(backward, {name: x.astype(dtype) for name, x in feeds.items()})
    for name, expected in found["float"].items():
        np.testing.assert_allclose(found["float16"][name], expected, rtol=2e-3, atol=1e-4)


def test_grid_sample_in_a_volume():
    check("y = GridSample(x, grid)", low=-1, high=1, x=(2, 2, 3, 2, 4), grid=(2, 1, 2, 2, 3))


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize(("theta", "shape"), [((2, 2, 3), IMAGE), ((2, 3, 4), (*IMAGE, 3))])
def test_affine_grid(corners, theta, shape):
    check(f"y = AffineGrid<align_corners={corners}>(t, s)", "float", t=theta, s=np.array(shape))


REGIONS = floats([0.3, 0.6, 3.9, 2.8], [-1.7, 1.1, 7.4, 5.3], [2.2, 2.1, 2.6, 2.4])


@pytest.mark.parametrize(
    "attributes",
    [
        "sampling_ratio=2",
        "spatial_scale=0.7",
        'coordinate_transformation_mode="output_half_pixel"',
        'mode="max"',
    ],
)
def test_roi_align(attributes):
    node = f"RoiAlign<output_height=2, output_width=3, {attributes}>(x, rois, images)"
    check_lowered(node, {"x": normal(*IMAGE)}, rois=REGIONS, images=np.array([1, 0, 1]))


def test_max_roi_pool():
    rois = np.column_stack([floats(1, 0, 1), REGIONS])
    check_lowered("MaxRoiPool<pooled_shape=[2,3]>(x, rois)", {"x": normal(*IMAGE)}, rois=rois)


def test_deform_conv():
    feeds = {"x": normal(2, 4, 4, 4), "w": normal(2, 2, 2, 2), "b": normal(2)}
    feeds |= {"shift": normal(2, 16, 2, 3).round() + 0.3, "m": normal(2, 8, 2, 3)}
    attributes = "group=2, offset_group=2, strides=[2,1], pads=[1,0,0,1], dilations=[1,2]"
    check_lowered(f"DeformConv<{attributes}>(x, w, shift, b, m)", feeds)
