"""The kernels that WebGPU lacks or gets wrong, each at sizes that show it."""

import pytest

from support import normal, parse
from support.device_cases import verdict
from support.devices import DEVICE

PARTS = ", ".join(f"p{i}" for i in range(20))
CASES = {
    "six channels": ("y = Conv(x, w, b)", {"x": (2, 6, 4, 4), "w": (4, 6, 3, 3), "b": (4,)}),
    "nine channels on a line": ("y = Conv(x, w)", {"x": (2, 9, 7), "w": (8, 9, 3)}),
    "groups of six outputs": (
        "y = Conv<group=2>(x, w, b)",
        {"x": (2, 4, 5, 5), "w": (12, 2, 3, 3), "b": (12,)},
    ),
    "groups with one output": (
        "y = ConvTranspose<group=3, strides=[2,2]>(x, w, b)",
        {"x": (2, 6, 3, 3), "w": (6, 1, 3, 3), "b": (3,)},
    ),
    "a filter of the image's size, padded at the end": (
        "y = Conv<pads=[0,0,2,1]>(x, w, b)",
        {"x": (2, 6, 3, 3), "w": (4, 6, 3, 3), "b": (4,)},
    ),
    "the same by auto_pad": (
        'y = Conv<auto_pad="SAME_UPPER">(x, w)',
        {"x": (3, 4, 2, 2), "w": (5, 4, 2, 2)},
    ),
    "a filter of one pixel after a Pad": (
        "p = Constant<value_ints=[0,0,0,0,0,2]>()  z = Pad(x, p)  y = Conv(z, w)",
        {"x": (2, 4, 5), "w": (3, 4, 1)},
    ),
    "a long sum with a scalar bias": (
        "y = Gemm(x, w, b)",
        {"x": (32, 768), "w": (768, 64), "b": ()},
    ),
    "slices backwards from the middle": (
        """starts = Constant<value_ints=[5,-2,-9]>()  ends = Constant<value_ints=[-99,-5,-1]>()
        axes = Constant<value_ints=[-1,0,1]>()  steps = Constant<value_ints=[-2,-1,1]>()
        y = Slice(x, starts, ends, axes, steps)""",
        {"x": (6, 3, 8)},
    ),
    "a product of nothing": ("y = MatMul(x, w)", {"x": (2, 3, 0), "w": (0, 7)}),
    "twenty parts": (
        f"{PARTS} = Split<axis=1, num_outputs=20>(x)  y = Concat<axis=1>(p19, p3, p0)",
        {"x": (2, 59)},
    ),
    "truths": (
        "a = Less(x, w)  b = Constant<value=bool[2]{0,1}>()  c = Xor(a, b)  y = Cast<to=1>(c)",
        {"x": (3, 2), "w": (2,)},
    ),
    "a pool's indices": (
        """v, i = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)
        y = Cast<to=1>(i)""",
        {"x": (2, 3, 5, 6)},
    ),
}


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_gives_the_numbers_of_the_cpu(name, symbolic):
    body, shapes = CASES[name]

    def dims(key):
        sizes = ",".join(f"size{n}" if symbolic and n else str(n) for n in shapes[key])
        return sizes and f"[{sizes}]"

    inputs = ", ".join(f"float{dims(key)} {key}" for key in shapes)
    model = parse(f"g ({inputs}) => (float[] y) {{ {body} }}")
    feeds = {key: normal(*shape) for key, shape in shapes.items()}
    assert verdict(DEVICE, model, feeds) == ("right", "")
