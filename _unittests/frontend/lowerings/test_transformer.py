"""The runtime's fused transformer layers against its own kernels, on padded batches."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxcustom import OnnxRegressor, gradient
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.decoding import simplify_attention
from onnxcustom.testing import check_gradient

from support import normal, parse, run

INPUTS = {
    "Attention": "x w b mask past bias shared",
    "MultiHeadAttention": "q k v b mask bias past_k past_v shared",
    "GroupQueryAttention": "q k v past_k past_v last total cos sin positions bias sink k_scale",
    "CausalConvWithState": "x w b past",
    "RotaryEmbedding": "x positions cos sin",
    "EmbedLayerNormalization": "ids segment_ids words places segments gamma beta mask positions",
    "SkipLayerNormalization": "x skip gamma beta b",
    "SkipSimplifiedLayerNormalization": "x skip gamma b",
}
STORED = {"w", "b", "cos", "sin", "sink", "words", "places", "segments", "gamma", "beta"}


def ints(*items):
    return np.array(items, np.int32)


def padding(*lengths):
    return (np.arange(max(lengths)) < ints(*lengths)[:, None]).astype(np.int32)


def single(op_type, given, outputs, declare=lambda name, x: x.shape):
    """One node and its feeds. In `given`, a tuple stands for floats of that shape."""
    order = INPUTS[op_type].split()
    arrays = {
        name: 0.5 * normal(*item, seed=i) if isinstance(item, tuple) else item
        for i, (name, item) in enumerate(given.items())
        if name in order and item is not None
    }
    operands = ",".join(name if name in arrays else "" for name in order).rstrip(",").split(",")
    attributes = {name: item for name, item in given.items() if name not in order}
    feeds = {name: x for name, x in arrays.items() if name not in STORED}
    code = helper.np_dtype_to_tensor_dtype
    real = next(code(x.dtype) for x in arrays.values() if x.dtype.kind == "f")
    graph = helper.make_graph(
        [
            helper.make_node(
                op_type, operands, outputs, "layer", None, "com.microsoft", **attributes
            )
        ],
        "g",
        [helper.make_tensor_value_info(k, code(x.dtype), declare(k, x)) for k, x in feeds.items()],
        [helper.make_tensor_value_info(k, 6 if k == "n" else real, None) for k in outputs if k],
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name in STORED],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def symbolic(name, x):
    return [f"{name}{axis}" for axis in range(x.ndim)]


def floats_of(model):
    """What a gradient is taken for. Keys that are past still have one, as a prefix needs."""
    names = [x.name for x in model.graph.input if x.type.tensor_type.elem_type in (1, 10)]
    return names + [tensor.name for tensor in model.graph.initializer]


def verify(op_type, given, outputs, declarations=(lambda name, x: x.shape, symbolic)):
    for declare in declarations:
        model, feeds = single(op_type, given, outputs, declare)
        expected, wrt = run(model, feeds, optimize=False), floats_of(model)
        backward = gradient(model, wrt)
        assert [entry.domain for entry in backward.opset_import] == [""]
        seeds = {f"{name}_grad": y for name, y in expected.items() if y.dtype.kind == "f"}
        found = run(backward, feeds | seeds)
        for name, y in expected.items():
            assert (found[name].shape, found[name].dtype) == (y.shape, y.dtype)
            np.testing.assert_allclose(found[name], y, atol=2e-5, rtol=1e-5)
    check_gradient(model, feeds, [k for k in wrt if k not in feeds or feeds[k].size], step=1e-2)


ATTENTION = {"x": (2, 4, 6), "w": (6, 24), "b": (24,), "num_heads": 2}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"mask": padding(4, 2), "scale": 0.7},
        {"mask": padding(4, 2), "mask_filter_value": -1.5},
        {"mask": ints(3, 1)},
        {"mask": ints(4, 3, 0, 1)},
        {"mask": ints(4, 2, 0, 4, 6, 0, 4, 6)},
        {"mask": padding(4, 1, 2, 3, 2, 2, 4, 1).reshape(2, 4, 4)},
        {"mask": padding(4, 2)[:, ::-1].copy(), "unidirectional": 1, "mask_filter_value": -3.0},
        {"mask": padding(4, 2), "bias": (2, 2, 4, 4)},
        {"mask": padding(7, 5), "past": (2, 2, 2, 3, 4), "unidirectional": 1},
        {"past": (2, 2, 2, 0, 4), "unidirectional": 1},
        {"mask": ints(4, 2), "qkv_hidden_sizes": [6, 6, 12]},
    ],
    ids=lambda changes: ",".join(changes),
)
def test_attention(changes):
    verify("Attention", ATTENTION | changes, ["y", "present"][: 1 + ("past" in changes)])


MULTI_HEAD = {"q": (2, 3, 8), "k": (2, 4, 8), "v": (2, 4, 6), "num_heads": 2}
SELF = {"k": (2, 3, 8), "v": (2, 3, 8), "unidirectional": 1}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"b": (22,), "mask": padding(4, 2), "scale": 0.7},
        {"mask": ints(3, 1), "bias": (1, 2, 3, 4)},
        {"mask": padding(4, 1, 2, 3, 2, 2).reshape(2, 3, 4), "mask_filter_value": -2.0},
        {"unidirectional": 1},
        {"k": (2, 2, 4, 4), "v": (2, 2, 4, 4), "mask": padding(4, 2)},
        SELF | {"mask": padding(3, 2)},
        SELF | {"mask": padding(5, 4), "b": (24,), "past_k": (2, 2, 2, 4), "past_v": (2, 2, 2, 4)},
    ],
    ids=lambda changes: ",".join(changes),
)
def test_multi_head_attention(changes):
    outputs = ["y", "keys", "values"] if "past_k" in changes else ["y"]
    verify("MultiHeadAttention", MULTI_HEAD | changes, outputs)


@pytest.mark.parametrize("packed", ["q", "k"])
def test_packed_heads_give_what_the_kernel_gives_for_separate_ones(packed):
    """No CPU kernel takes them."""
    parts = normal(2, 3, 2, 3, 4)
    separate = {name: parts[:, :, :, i].reshape(2, 3, 8) for i, name in enumerate("qkv")}
    expected = run(*single("MultiHeadAttention", separate | {"num_heads": 2}, ["y"]))["y"]
    given = {"q": parts} if packed == "q" else {"q": separate["q"], "k": parts[:, :, :, 1:].copy()}
    model, feeds = single("MultiHeadAttention", given | {"num_heads": 2}, ["y"])
    found = run(gradient(model, "q"), feeds | {"y_grad": expected})
    np.testing.assert_allclose(found["y"], expected, atol=1e-5)


def grouped(new, lengths, room=None, packed=False, **changes):
    rows = len(lengths)
    given = {"q": (rows, new, 64), "k": (rows, new, 32), "v": (rows, new, 32)}
    given = {"q": (rows, new, 128)} if packed else given
    given |= {} if room is None else dict.fromkeys(("past_k", "past_v"), (rows, 2, room, 16))
    given |= {"last": ints(*lengths) - 1, "total": np.array(max(lengths), np.int32)}
    return given | {"num_heads": 4, "kv_num_heads": 2} | changes


ROTARY = {"do_rotary": 1, "cos": (9, 8), "sin": (9, 8)}
WINDOWED = ROTARY | {"local_window_size": 3, "sliding_window_cache": 1}
GROUPED = {
    "plain": grouped(4, [4, 2]),
    "empty past": grouped(4, [4, 2], 0, scale=0.4, **ROTARY),
    "packed": grouped(4, [3, 4], 0, packed=True, **ROTARY),
    "interleaved": grouped(3, [3, 1], rotary_interleaved=1, **ROTARY),
    "partly rotary": grouped(3, [3, 2], **ROTARY, num_heads=2, kv_num_heads=1),
    "window": grouped(5, [5, 2], local_window_size=2),
    "soft cap": grouped(3, [3, 2], softcap=0.3, bias=(2, 1, 3, 3)),
    "soft cap in a window": grouped(4, [4, 4], softcap=0.3, local_window_size=2),
    "not causal": grouped(3, [3, 2], causal=0),
    "smooth": grouped(3, [3, 2], smooth_softmax=1),
    "sink": grouped(3, [3, 2], sink=(4,)),
    "prompt in a buffer": grouped(3, [3, 2], 5, **ROTARY),
    "next token": grouped(1, [5, 3], 4, packed=True, **ROTARY),
    "next token in a buffer": grouped(1, [4, 2], 6, local_window_size=3, bias=(1, 4, 1, 4)),
    "next prompt": grouped(2, [5], 3, local_window_size=2, **ROTARY),
    "positions": grouped(3, [3, 2], positions=np.array([[2, 7, 1], [2, 3, 4]]), **ROTARY),
    "next position": grouped(1, [3, 2], 2, positions=np.array([[6], [4]]), **ROTARY),
    "next positions": grouped(2, [4], 2, positions=np.array([[6, 3]]), **ROTARY),
    "prompt in a windowed cache": grouped(5, [5], 3, **WINDOWED),
    "next token in a windowed cache": grouped(1, [9, 6], 3, **WINDOWED),
    "next prompt in a windowed cache with slack": grouped(2, [8], 5, **WINDOWED),
}


@pytest.mark.parametrize("given", GROUPED.values(), ids=GROUPED)
def test_group_query_attention(given):
    verify("GroupQueryAttention", given, ["y", "keys", "values"])


@pytest.mark.parametrize("packed", [False, True])
def test_the_norms_of_queries_and_keys_equal_nodes_in_front_of_the_cpus_kernel(packed):
    given = grouped(3, [3, 3], packed=packed, qk_norm_epsilon=0.1, k_norm_epsilon=0.5, **ROTARY)
    model, feeds = single("GroupQueryAttention", given, ["y", "keys", "values"])
    (operands := model.graph.node[0].input).extend([*[""] * (14 - len(operands)), "qg", "kg"])
    gains = {"qg": normal(16), "kg": normal(16, seed=1)}
    model.graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in gains.items())
    found = run(gradient(model, ["qg"], outputs="y"), feeds | {"y_grad": normal(2, 3, 64)})
    simplify_attention(model)
    np.testing.assert_allclose(found["y"], run(model, feeds)["y"], atol=2e-5)


@pytest.mark.parametrize(
    "changes",
    [{}, {"past": (2, 4, 4), "b": (4,), "dilation": 2, "activation": "silu"}],
    ids=["plain", "with a past"],
)
def test_causal_convolution(changes):
    verify("CausalConvWithState", {"x": (2, 4, 3), "w": (4, 1, 3)} | changes, ["y", "present"])


TABLES = {"cos": (9, 2), "sin": (9, 2), "positions": np.array([[0, 1, 2], [5, 3, 0]])}


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    "changes",
    [
        {"x": (2, 3, 8)},
        {"x": (2, 2, 3, 4), "positions": np.array([4])},
        {"x": (2, 3, 12), "num_heads": 2, "rotary_embedding_dim": 4},
        {"x": (2, 2, 3, 6), "num_heads": 2, "rotary_embedding_dim": 4},
    ],
)
def test_rotary_embedding(changes, interleaved):
    verify("RotaryEmbedding", TABLES | changes | {"interleaved": interleaved}, ["y"])


EMBEDDING = {"ids": ints([1, 4, 4], [2, 0, 0]), "words": (5, 6), "places": (4, 6)}
EMBEDDING |= {"gamma": (6,), "beta": (6,)}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"segment_ids": padding(3, 1), "segments": (2, 6), "mask": padding(3, 1), "epsilon": 0.1},
        {"positions": ints([3, 1, 2]), "mask": ints([1, 0, 1], [0, 1, 1])},
        {"positions": ints([3, 1, 2], [0, 0, 1]), "mask_index_type": 1},
    ],
)
def test_embed_layer_normalization(changes):
    verify("EmbedLayerNormalization", EMBEDDING | changes, ["y", "n", "sum"])


SKIP = {"x": (2, 3, 4), "skip": (2, 3, 4), "gamma": (4,), "b": (4,)}


@pytest.mark.parametrize(
    ("op_type", "given", "outputs"),
    [
        ("SkipLayerNormalization", SKIP | {"beta": (4,)}, ["y", "", "", "sum"]),
        ("SkipLayerNormalization", SKIP | {"skip": (3, 4)}, ["y"]),
        ("SkipLayerNormalization", SKIP | {"x": (3, 4), "skip": (3, 4)}, ["y"]),
        ("SkipSimplifiedLayerNormalization", SKIP, ["y", "", "", "sum"]),
        ("Attention", ATTENTION, ["y"]),
        ("GroupQueryAttention", GROUPED["next token"], ["y", "keys", "values"]),
        ("EmbedLayerNormalization", EMBEDDING, ["y", "n"]),
    ],
)
def test_ranks_need_not_be_declared(op_type, given, outputs):
    verify(op_type, given, outputs, [lambda name, x: None])


def test_float16_attention_is_computed_in_float32():
    given = grouped(4, [4, 2], 0, **ROTARY)
    halves = {k: normal(*v, dtype=np.float16) for k, v in given.items() if isinstance(v, tuple)}
    model, feeds = single("GroupQueryAttention", given | halves, ["y", "keys", "values"])
    expected = run(model, feeds)["y"]
    found = run(gradient(model, "q", outputs="y"), feeds | {"y_grad": expected})
    np.testing.assert_allclose(found["y"], expected, atol=1e-2)
    assert found["y"].dtype == np.float16
    assert np.isfinite(found["q_grad"]).all()


@pytest.mark.parametrize(
    ("op_type", "given", "setting"),
    [
        ("Attention", ATTENTION | {"do_rotary": 1}, "do_rotary=1"),
        ("Attention", ATTENTION | {"past_present_share_buffer": 1}, "past_present_share_buffer=1"),
        ("Attention", ATTENTION | {"mask": np.ones((2, 1, 4, 4), np.int32)}, "mask of rank 4"),
        ("MultiHeadAttention", MULTI_HEAD | {"shared": ints(0)}, "input past_sequence_length"),
        ("GroupQueryAttention", grouped(2, [2], k_scale=(1,)), "input k_scale"),
        ("GroupQueryAttention", grouped(2, [2], sliding_window_cache=1), "sliding_window_cache=1"),
        ("GroupQueryAttention", grouped(2, [2], of_tomorrow=3), "of_tomorrow=3"),
        ("GroupQueryAttention", grouped(2, [2], k=(1, 3, 32)), "keys of another length"),
        ("RotaryEmbedding", TABLES | {"x": (2, 3, 8), "scale": 2.0}, "scale=2"),
    ],
)
def test_a_setting_that_is_not_covered_is_refused_by_name(op_type, given, setting):
    model, _ = single(op_type, given, ["y"])
    with pytest.raises(UnsupportedModelError, match=rf"{op_type} \(node 'layer'\).*{setting}"):
        gradient(model, floats_of(model)[0])


@pytest.mark.parametrize(
    ("op_type", "given", "installed", "needed"),
    [
        ("MultiHeadAttention", MULTI_HEAD, "1.20.1", "1.21"),
        ("GroupQueryAttention", GROUPED["plain"], "1.19.2", "1.20"),
    ],
)
def test_a_runtime_whose_kernel_differs_is_refused(op_type, given, installed, needed, monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", installed)
    with pytest.raises(UnsupportedModelError, match=rf"{op_type}.*onnxruntime {needed} or later"):
        gradient(single(op_type, given, ["y"])[0], "q")


def test_a_bias_that_the_oldest_kernel_gets_wrong_is_refused(monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "1.19.2")
    with pytest.raises(UnsupportedModelError, match="SkipSimplifiedLayerNormalization"):
        gradient(single("SkipSimplifiedLayerNormalization", SKIP, ["y"])[0], "x")


def test_tables_of_angles_are_not_trained():
    """These are scaled, as for a longer context, so their numbers do not give them away."""
    model = parse(
        """g (float[N, 3, 4] x) => (float[N, 3, 4] y) <int64[1] first = {0}> {
            h = MatMul(x, w)  y = com.microsoft.RotaryEmbedding(h, first, a, b) }""",
        w=normal(4, 4),
        a=normal(5, 2),
        b=normal(5, 2, seed=1),
    )
    learner = OnnxRegressor(model, max_iter=2, tol=None).fit(normal(6, 3, 4), normal(6, 3, 4))
    assert list(learner.weights_) == ["w"]
    onnx.checker.check_model(learner.to_onnx())
