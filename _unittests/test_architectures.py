"""Whole models from both of PyTorch's exporters match autograd and then train.

Exporters rename, transpose, reorder and copy parameters, but keep their numbers. So an element of
a weight is known by its value, and gradients are compared as a total for each value.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from onnxcustom import gradient
from onnxcustom.bundle.bundle import Bundle

from support import normal, run, vision, zoo
from support.apart import check_facts
from support.fitting import classifier, close, labels, regressor, torch_fit, torch_run

DATA = Path(__file__).parent / "data"
EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


def weights_of(backward):
    return [output.name.removesuffix("_grad") for output in backward.graph.output[1:]]


def totals(values, gradients):
    values, gradients = (np.concatenate([a.ravel() for a in x]) for x in (values, gradients))
    distinct, which = np.unique(values, return_inverse=True)
    return dict(zip(distinct.tolist(), np.bincount(which, gradients)))


def as_exported(module, arrays):
    """The module with its normalisations folded, to the very numbers that the exporter got."""
    for block in [m for m in module.modules() if isinstance(m, vision.ConvNorm)]:
        block.fold()
        for parameter in block.parameters():
            old = parameter.detach().numpy()
            (new,) = (a for a in arrays if a.shape == old.shape and np.allclose(a, old, atol=1e-5))
            parameter.requires_grad_().data = torch.tensor(new)
    return module


def compare(model, module, feeds):
    arrays = Bundle.load(model).arrays
    module = as_exported(module, arrays.values())
    y = module(*map(torch.from_numpy, feeds.values()))
    seed = normal(*y.shape)
    y.backward(torch.from_numpy(seed))
    parameters = [p for p in module.parameters() if p.grad is not None]
    expected = totals(
        [p.detach().numpy() for p in parameters], [p.grad.numpy() for p in parameters]
    )
    backward = gradient(model)
    weights = weights_of(backward)
    strangers = [name for name in weights if not np.isin(arrays[name], list(expected)).all()]
    assert not strangers, "these are no parameters"
    scale = np.abs(list(expected.values())).max()
    for threads, optimize in ((1, False), (2, True)):
        results = run(backward, feeds | {"y_grad": seed}, threads, optimize)
        np.testing.assert_allclose(results["y"], y.detach(), atol=1e-4, rtol=1e-4)
        found = totals([arrays[w] for w in weights], [results[f"{w}_grad"] for w in weights])
        missed = [
            name
            for name, p in module.named_parameters()
            if p.grad is not None and found.keys().isdisjoint(p.ravel().tolist())
        ]
        assert not missed, "these parameters were not taken for weights"
        actual = [found.get(value, 0) for value in expected]
        np.testing.assert_allclose(actual, list(expected.values()), rtol=1e-3, atol=1e-5 * scale)


@EXPORTERS
@pytest.mark.parametrize("name", zoo.ZOO)
def test_default_weights_are_the_parameters_and_match_autograd(name, dynamo):
    compare(zoo.export(name, dynamo), zoo.module(name), zoo.inputs(name, 5, seed=1))


@pytest.mark.parametrize("name", ["vit", "llama_cached"])
def test_export_with_fused_attention(name):
    feeds = zoo.inputs(name, zoo.EXPORT_BATCH)
    model = zoo.to_onnx(zoo.module(name), feeds, dynamo=True, opset_version=23)
    assert "Attention" in {node.op_type for node in model.graph.node}
    compare(model, zoo.module(name), zoo.inputs(name, 5, seed=1))


def test_export_from_flax_matches_jax():
    recorded = np.load(DATA / "flax.npz")
    arrays = Bundle.load(DATA / "flax.onnx").arrays
    backward = gradient(DATA / "flax.onnx")
    feeds = {i.name: recorded[key] for i, key in zip(backward.graph.input, ("x", "seed"))}
    results, weights = run(backward, feeds), weights_of(backward)
    found = totals([arrays[w] for w in weights], [results[f"{w}_grad"] for w in weights])
    assert found == pytest.approx(totals([recorded["values"]], [recorded["gradients"]]), abs=1e-4)


@pytest.mark.parametrize("name", ["bert", "tied_gpt", "llama_cached", "bilstm"])
@pytest.mark.parametrize("length", [1, 5])
def test_another_sequence_length(name, length):
    feeds = zoo.inputs(name, zoo.EXPORT_BATCH)
    model = zoo.to_onnx(zoo.module(name), feeds, dynamo=False, axes=("batch", "length"))
    compare(model, zoo.module(name), {k: x[:, :length] for k, x in zoo.inputs(name, 3).items()})


@EXPORTERS
@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_error_falls_and_the_export_predicts_the_same(name, dynamo):
    model, feeds = zoo.export(name, dynamo), zoo.inputs(name, 10)
    before = run(model, feeds)["y"]
    y = before + 0.5 * before.std() * normal(1, *before.shape[1:])
    fitted = regressor(model, optimizer="adam", learning_rate=3e-3, max_iter=15).fit(feeds, y)
    after = run(fitted.to_onnx(), feeds)["y"]
    close(fitted.predict(feeds), after, 1e-3)
    assert check_facts(model, zoo.inputs(name, 3)) == ["y"], "its rows are not proved apart"
    assert np.mean((after - y) ** 2) < 0.95 * np.mean((before - y) ** 2)


@EXPORTERS
@pytest.mark.parametrize("name", ["unet", "super_resolution", "factorization_machine", "llama"])
def test_a_regressor_takes_the_steps_of_sgd(name, dynamo):
    module, feeds = zoo.module(name), zoo.inputs(name, 10)
    y = normal(*torch_run(module, feeds).shape)
    fitted = regressor(zoo.export(name, dynamo), learning_rate=1e-3).fit(feeds, y)
    torch_fit(module, torch.optim.SGD(module.parameters(), 1e-3), feeds, y, F.mse_loss)
    close(fitted.predict(feeds), torch_run(module, feeds), 1e-3)


@EXPORTERS
@pytest.mark.parametrize("name", ["convnext", "wavenet", "bilstm", "experts", "vit", "bert"])
def test_a_classifier_takes_the_steps_of_adam(name, dynamo):
    module, feeds, y = zoo.module(name), zoo.inputs(name, 10), labels(10)
    fitted = classifier(zoo.export(name, dynamo), optimizer="adam", learning_rate=0.01)
    torch_fit(module, torch.optim.Adam(module.parameters(), 0.01), feeds, y)
    expected = torch.from_numpy(torch_run(module, feeds)).softmax(1)
    close(fitted.fit(feeds, y).predict_proba(feeds), expected, 1e-3)
