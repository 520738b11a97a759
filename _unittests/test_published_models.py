"""Files that others have exported and published: the right tensors are chosen, and they train."""

import re
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxcustom import OnnxRegressor, describe
from onnxcustom.exceptions import UnsupportedModelError

from support import normal, session
from support.published import MODELS, arrays, graphs, stored_tensors


def learned(case, model):
    """The parameters, from a plain reading of the graph and from what is known of the file."""
    settings, biases = set(), set()
    for node in (node for graph in graphs(model.graph) for node in graph.node):
        first = {"BatchNormalization": 3, "Resize": 1}.get(node.op_type, len(node.input))
        settings.update(node.input[first:])
        biases.update(node.input[2:] if node.op_type in ("Conv", "Gemm") else ())
    return {
        name
        for name, array in arrays(model).items()
        if array.size > 1 or name in biases or re.fullmatch(case.lone, name)
        if name not in settings and not re.fullmatch(case.computed, name)
    }


@cache
def described(name):
    return describe(MODELS[name].path)


def trainable(description):
    return {name for name, weight in description.weights.items() if weight.trainable}


@pytest.mark.parametrize("name", MODELS)
def test_the_learned_tensors_are_chosen(name):
    case = MODELS[name]
    assert trainable(described(name)) == learned(case, onnx.load(case.path))


def disturbed(model, names):
    """A copy in which each of these tensors is off by a few per cent."""
    copy, rng = onnx.ModelProto.FromString(model.SerializeToString()), np.random.default_rng(0)
    for name, tensor in stored_tensors(copy).items():
        if name in names:
            array = numpy_helper.to_array(tensor)
            noisy = array * rng.normal(1, 0.03, array.shape).astype(array.dtype)
            tensor.CopyFrom(numpy_helper.from_array(noisy, tensor.name))
    return copy


def outputs(case, model, feeds):
    """From plain onnxruntime: one row at a time, where the file takes no more."""
    native = session(model)
    wanted = [case.output or model.graph.output[0].name]
    if not case.by_row:
        return native.run(wanted, feeds)[0]
    parts = ({name: x[[i]] for name, x in feeds.items()} for i in range(case.count))
    return np.stack([native.run(wanted, part)[0].ravel() for part in parts])


@pytest.mark.parametrize("name", [name for name, case in MODELS.items() if case.feeds])
def test_disturbed_weights_are_learned_back(name):
    case = MODELS[name]
    original, feeds = onnx.load(case.path), case.feeds(case.count)
    constants = {key: x for key, x in feeds.items() if x.ndim == 0}
    description = described(name)
    if case.output:
        description = describe(case.path, output=case.output, constants=constants)
    assert description.blockers == []
    chosen = trainable(description)
    model, y = disturbed(original, chosen), outputs(case, original, feeds)

    learner = OnnxRegressor(
        model, output=case.output, learning_rate=1e-5, max_iter=case.steps, tol=None,
        n_threads=1, random_state=0,
    )  # fmt: skip
    exported = learner.fit(feeds, y).to_onnx()
    assert learner.weights_.keys() == chosen
    before, after = outputs(case, model, feeds), outputs(case, exported, feeds)
    assert np.square(after - y).mean() < 0.25 * np.square(before - y).mean()
    close = 1e-4 * abs(after).max()
    np.testing.assert_allclose(learner.predict(feeds).reshape(y.shape), after, 1e-3, close)
    old, new = arrays(original), arrays(exported)
    assert all(np.array_equal(old[key], new[key]) for key in old.keys() - chosen)


def test_a_file_that_learned_nothing_is_refused_as_describe_says():
    path = MODELS["spectrogram"].path
    with pytest.raises(UnsupportedModelError, match=r"waves.*bank of filters") as refusal:
        OnnxRegressor(path).fit(normal(2, 1280), normal(2, 1, 5, 32))
    assert describe(path).blockers == str(refusal.value).splitlines()
