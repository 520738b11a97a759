"""Each trait is checked on the runtime's own kernels, and passes decline what has none."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import defs, helper

from onnxcustom.analysis.rows import Meeting, RowAnalysis
from onnxcustom.analysis.rows.facts import BATCH
from onnxcustom.compiler import pipeline
from onnxcustom.compiler.pipeline import Stage, Target
from onnxcustom.graph import Function, Next, constant, op, placeholder, traits
from onnxcustom.graph.builder import apply, nodes_of, with_bodies
from onnxcustom.graph.export import to_model
from onnxcustom.graph.schemas import Operator

RNG = np.random.default_rng(0)
X = RNG.permutation(24).reshape(2, 1, 3, 4).astype(np.float32) / 8 - 1.3
SETTINGS = {
    "BitShift": {"direction": "LEFT"},
    "Cast": {"to": 11},
    "Compress": {"axis": 3},
    "Mod": {"fmod": 1},
    "RegexFullMatch": {"pattern": "-.*"},
}
SECOND = {
    "Compress": [np.array([True, False, True])],
    "Expand": [[2, 5, 3, 4]],
    "Gather": [[1, 1, 0]],
    "GatherElements": [np.ones((1, 1, 2, 2), np.int64)],
    "GatherND": [[[1, 0]]],
    "Reshape": [[4, 6]],
    "Slice": [[1], [4], [3], [2]],
    "Split": [[2]],
    "Squeeze": [[1]],
    "Tile": [[1, 2, 1, 1]],
    "TopK": [[1]],
    "Unsqueeze": [[1]],
}


def run(kind, *arrays, count=1, **attributes):
    """Run one node in plain onnxruntime, in the oldest opset from 21 that has its operator."""
    feeds = {f"x{i}": np.array(array) for i, array in enumerate(arrays)}
    outputs = [f"y{i}" for i in range(count)]
    node = helper.make_node(kind, feeds, outputs, **SETTINGS.get(kind, {}) | attributes)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    graph = helper.make_graph(
        [node], "g", inputs, map(helper.make_empty_tensor_value_info, outputs)
    )
    if kind == "Swish" and (not defs.has(kind) or onnxruntime.__version__ < "1.24"):
        pytest.skip("it came with opset 24")
    opsets = [helper.make_opsetid("", 24 if kind == "Swish" else 21)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[-1]


def operands(kind):
    """Make operands of one shape, in the types that an elementwise operator takes."""
    count = 1 if kind in traits.UNARY else 3 if kind == "Where" else 2
    arrays = [RNG.permutation(X.ravel()).reshape(X.shape) for _ in range(count)]
    if kind in ("And", "Not", "Or", "Xor"):
        return [x > 0 for x in arrays]
    if kind.startswith("Bit"):
        return [abs(4 * x).astype(np.uint32) for x in arrays]
    if kind == "RegexFullMatch":
        return [arrays[0].astype(str).astype(object)]
    return [arrays[0] > 0, *arrays[1:]] if kind == "Where" else arrays


def each(trait):
    return pytest.mark.parametrize("kind", sorted(trait))


def test_every_operator_exists():
    sets = [trait for trait in vars(traits).values() if isinstance(trait, frozenset)]
    schemas = onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    known = {f"{schema.domain}.{schema.name}".lstrip(".") for schema in schemas}
    assert frozenset().union(*sets) - known <= {"Swish", "com.microsoft.nchwc.Conv"}


@each(traits.UNARY | traits.BROADCASTING)
def test_an_elementwise_operator_commutes_with_a_shuffle(kind):
    arrays, order = operands(kind), RNG.permutation(X.size)
    shuffled = run(kind, *(x.ravel()[order] for x in arrays))
    assert_allclose(shuffled * 1.0, run(kind, *arrays).ravel()[order] * 1.0, 1e-5, 1e-6)


@each(traits.BROADCASTING)
def test_broadcasting(kind):
    *others, last = operands(kind)
    whole = np.broadcast_to(row := last[0, 0, 0], X.shape)
    assert_allclose(run(kind, *others, row) * 1.0, run(kind, *others, whole) * 1.0, 1e-5)


@each(traits.FUNCTIONS)
def test_a_function_has_no_setting_and_keeps_the_type(kind):
    schema = defs.get_schema(kind, 21)
    assert not schema.attributes
    assert [x.type_str for x in schema.inputs] == [y.type_str for y in schema.outputs]


@each(traits.COMMUTATIVE)
def test_commutative(kind):
    assert_array_equal(run(kind, *(pair := operands(kind))), run(kind, *pair[::-1]))


@each(traits.KEEP_ZERO)
def test_keeping_zero(kind):
    assert not run(kind, *map(np.zeros_like, operands(kind))).any()


@each(traits.KEEP_ORDER)
def test_keeping_order(kind):
    arrays = [abs(x) if kind in ("Log", "Sqrt") else x for x in operands(kind)]
    for i in range(len(arrays)):
        risen = [x + np.float32(0.5 * (i == j)) for j, x in enumerate(arrays)]
        assert (run(kind, *risen) >= run(kind, *arrays)).all()


@each(traits.MOVES)
def test_moving(kind):
    y = run(kind, X, *SECOND.get(kind, ()))
    assert y.size and np.isin(y, X).all()
    assert np.array_equal(np.sort(y, None), np.sort(X, None)) or kind not in traits.PERMUTATIONS
    assert np.array_equal(y.ravel(), X.ravel()) or kind not in traits.RESHAPES


@each(traits.REDUCTIONS | traits.SOFTMAXES)
def test_the_other_axes_are_left_alone(kind):
    def along_the_last(x):
        return run(kind, x, [-1]) if kind in traits.REDUCTIONS else run(kind, x, axis=-1)

    x = abs(X)
    assert along_the_last(x).shape == (*X.shape[:-1], 1 if kind in traits.REDUCTIONS else 4)
    assert_allclose(along_the_last(x)[1:, :, 2:], along_the_last(x[1:, :, 2:]), 1e-5)
    if kind in traits.SUMS:
        assert_allclose(along_the_last(x - 2 * X), along_the_last(x) - 2 * along_the_last(X), 1e-5)


@each(traits.RANKINGS)
def test_ranking(kind):
    places = run(kind, X, *SECOND.get(kind, ()), count=1 + (kind == "TopK"), axis=3)
    assert any(np.array_equal(places[..., 0], found) for found in (X.argmax(3), X.argmin(3)))


@each(traits.SHAPE_READERS)
def test_reading_only_the_shape(kind):
    assert_array_equal(run(kind, X), run(kind, X * np.nan))


def test_what_takes_a_seed_is_random():
    schemas = [s for s in defs.get_all_schemas() if "seed" in s.attributes and not s.domain]
    assert {s.name for s in schemas} == {kind for kind in traits.RANDOM if "." not in kind}


def stranger(op_type, *inputs):
    return apply(Operator(op_type, "org.example", 1), inputs, outputs=[inputs[0].type])[0]


NAMES = ["Unheard", "Identity", "Relu", "Mul", "Reshape", "Cast", "MatMul", "Dropout", "Shape"]


@pytest.mark.parametrize("op_type", NAMES)
@pytest.mark.parametrize("mode", ["inference", "training"])
def test_no_pass_touches_an_unknown_operator_whatever_its_name(op_type, mode):
    x, w = placeholder(np.float32, [BATCH, 3]), placeholder(np.float32, [3])
    spread, one = op.Expand(op.ReduceSum(x, [1]), op.Shape(x)), constant(np.float32(1))
    twins = [stranger(op_type, spread, one) for _ in range(2)]
    loss = op.ReduceSum((twins[0] + twins[1]) * w, keepdims=0)
    step = Function({"x": x, "w": w}, {"loss": loss, Next("w"): w - loss})
    target = Target(mode=mode, batch_size=32, recompute=True, mixed_precision=True)
    for stage in Stage:
        step = pipeline.run_passes(stage, step, target)
    (scan,) = (node for node in nodes_of(step.outputs.values()) if node.bodies)
    kept = [node for node in with_bodies([scan]) if node.operator.domain]
    assert [[v.type.shape for v in node.inputs] for node in kept] == [[(BATCH, 3), ()]] * 2

    model = to_model({"x": x}, {"y": twins[0]})
    assert (model.graph.node[-1].domain, model.graph.node[-1].op_type) == ("org.example", op_type)
    assert isinstance(RowAnalysis([x])[twins[0]], Meeting)
