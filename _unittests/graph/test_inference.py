"""Inferred sizes, against those that the runtime gives."""

import itertools

import numpy as np
import pytest

from onnxcustom.graph import op, placeholder
from onnxcustom.graph.export import to_model
from onnxcustom.graph.tensors import size, vector

from support import normal, run

MATRICES = [(3,), (2, 3), (3, 3), (1, 3, 2), (4, 3, 3), (5, 3, 3)]


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_beside_a_symbolic_bound(step):
    x = placeholder(np.float32, ["n", 5])
    bounds = itertools.product([-9, -2, 0, 3, 9], repeat=2)
    parts = {
        f"{start}:{end}": op.Slice(x, [0, start], vector(size(x, 0), end), [0, 1], [1, step])
        for start, end in bounds
    }
    found = run(to_model({"x": x}, parts), {"x": normal(2, 5)})
    for name, part in parts.items():
        assert part.shape == (x.shape[0], found[name].shape[1]), name


def test_resize_keeps_symbols_under_whole_scales():
    x = placeholder(np.float32, ["n", 3, "h", "w"])
    n, _, h, w = x.shape
    y = op.Resize(x, None, np.array([1, 1, 2, 1.5], np.float32))
    assert y.shape[:3] == (n, 3, 2 * h)
    assert y.shape[3] != w


def test_like_nodes_keep_their_own_symbols():
    a, b = (placeholder(float, [name, 2]) for name in ("rows", "columns"))
    assert [op.Transpose(x).shape for x in (a, b)] == [a.shape[::-1], b.shape[::-1]]
    assert op.NonZero(a).shape[1] != op.NonZero(a).shape[1]
    # The runtime would take a name that two sequences share for one size.
    held = op.SequenceConstruct(a).type.to_proto().sequence_type.elem_type
    assert [dim.dim_param for dim in held.tensor_type.shape.dim] == ["", ""]


def test_einsum_broadcasts():
    a, b = placeholder(np.float32, [1, "n", 3]), placeholder(np.float32, [4, 3, 2])
    assert op.Einsum(a, b, equation="...ij,...jk").shape == (4, a.shape[1], 2)


def test_table_cut_to_the_length_adds_no_new_size():
    x = placeholder(np.float32, ["n", "length", 2])
    rows = op.Slice(normal(12, 2), [0], size(x, 1), [0])
    assert rows.shape[0] != x.shape[1]
    assert (x + rows).shape == x.shape


@pytest.mark.parametrize(
    ("op_type", "shapes", "rest", "attributes"),
    [
        *[("MatMul", [a, b], [], {}) for a, b in itertools.product(MATRICES, repeat=2)],
        *[("Transpose", [(2, 3, 4)], [], {"perm": p}) for p in ([2, 0, 1], [0, 0, 1], [1, 2, 3])],
        *[("Reshape", [(2, 3, 4)], [to], {}) for to in ([-1, 4], [0, -1], [-1, 5], [-2, -12])],
    ],
)
def test_shapes_that_are_told_without_onnx_are_numpys(op_type, shapes, rest, attributes):
    arrays = [np.zeros(shape) for shape in shapes]
    by_numpy = {
        "MatMul": lambda: np.matmul(*arrays),
        "Transpose": lambda: arrays[0].transpose(attributes["perm"]),
        "Reshape": lambda: arrays[0].reshape([size or 2 for size in rest[0]]),
    }[op_type]
    operands = [*(placeholder(np.float32, shape) for shape in shapes), *rest]
    try:
        expected = by_numpy().shape
    except ValueError:
        with pytest.raises(TypeError, match="cannot take"):
            getattr(op, op_type)(*operands, **attributes)
    else:
        assert getattr(op, op_type)(*operands, **attributes).shape == expected
