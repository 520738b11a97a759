"""LSTM, GRU and RNN: the same outputs as the runtime's kernels, and their slopes."""

import numpy as np
import onnx
import pytest
import torch

from onnxcustom import gradient
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.testing import check_gradient

from support import normal, parse, run

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
T, N, FEATURES, HIDDEN = 4, 3, 2, 3
BOTH = 'direction="bidirectional"'


def layer(kind, settings="", given="B", outputs=None):
    """A model of one node, and its inputs. `given` lists the optional operands that it has."""
    d, rows = 2 if BOTH in settings else 1, GATES[kind] * HIDDEN
    shapes = {"W": (rows, FEATURES), "R": (rows, HIDDEN), "B": (2 * rows,), "P": (3 * HIDDEN,)}
    weights = {k: 0.6 * normal(d, *v, seed=1) for k, v in shapes.items() if k in f"WR{given}"}
    optional = {
        "L": ("int32[N] L", np.array([2, T, 0], np.int32)),
        "H": (f"float[{d}, N, {HIDDEN}] H", normal(d, N, HIDDEN, seed=2)),
        "C": (f"float[{d}, N, {HIDDEN}] C", normal(d, N, HIDDEN, seed=3)),
    }
    inputs = {"X": (f"float[T, N, {FEATURES}] X", normal(T, N, FEATURES))}
    inputs |= {k: v for k, v in optional.items() if k in given}
    operands = [k if k in given else '""' for k in ("BLHCP" if kind == "LSTM" else "BLH")]
    outputs = outputs or ["y", "h", "c"][: 3 if kind == "LSTM" else 2]
    text = f"""g ({",".join(text for text, _ in inputs.values())})
        => ({",".join(f"float[] {name}" for name in outputs if name != '""')}) {{
        {",".join(outputs)} = {kind}<hidden_size={HIDDEN}{"," * bool(settings)} {settings}>
            (X, W, R, {",".join(operands)}) }}"""
    return parse(text, **weights), {k: array for k, (_, array) in inputs.items()}


def with_seeds(model, feeds):
    outputs = run(model, feeds)
    return outputs, feeds | {f"{k}_grad": normal(*y.shape, seed=4) for k, y in outputs.items()}


def verify(model, feeds):
    expected, seeded = with_seeds(model, feeds)
    backward = gradient(model)
    onnx.checker.check_model(backward, full_check=True)
    found = run(backward, seeded)
    for name, y in expected.items():
        np.testing.assert_allclose(found[name], y, atol=2e-5)
    check_gradient(model, feeds, step=1e-3, tolerance=3e-3)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize(
    ("settings", "given"),
    [("", ""), ('direction="reverse"', "BH"), (BOTH, "BLHC"), ("clip=0.7", "BL")],
)
def test_directions_lengths_and_initial_states(kind, settings, given):
    verify(*layer(kind, settings, given.replace("C", "C" * (kind == "LSTM"))))


@pytest.mark.parametrize(
    ("kind", "settings", "given"),
    [
        ("LSTM", BOTH, "BHCP"),
        ("LSTM", "clip=0.5", "BCP"),
        ("LSTM", "input_forget=1", "BCP"),
        ("LSTM", 'activations=["Softsign", "Softplus", "Sigmoid"]', "B"),
        (
            "LSTM",
            'activations=["HardSigmoid", "Elu", "ScaledTanh"], '
            "activation_alpha=[0.1, 0.7, 1.5], activation_beta=[0.4, 0.8]",
            "B",
        ),
        ("GRU", f"linear_before_reset=1, {BOTH}", "BLH"),
        ("GRU", "linear_before_reset=1, clip=0.6", "BH"),
        ("GRU", "linear_before_reset=1", ""),
        (
            "GRU",
            f'{BOTH}, activations=["Sigmoid", "Affine", "Sigmoid", "LeakyRelu"], '
            "activation_alpha=[0.5, 0.2], activation_beta=[0.1]",
            "B",
        ),
        ("RNN", 'activations=["Relu"]', "B"),
        (
            "RNN",
            f'{BOTH}, activations=["Tanh", "Elu"], '
            "activation_alpha=[0.3, 0.9], activation_beta=[0.0, 0.0]",
            "B",
        ),
    ],
)
def test_variants(kind, settings, given):
    verify(*layer(kind, settings, given))


def test_only_the_last_state_is_an_output():
    verify(*layer("LSTM", outputs=['""', "h"]))


@pytest.mark.parametrize("kind", GATES)
def test_batch_first_layout_equals_the_transposed_model(kind):
    model, feeds = layer(kind, BOTH, "BLH")
    seeded = with_seeds(model, feeds)[1]
    expected = run(gradient(model), seeded)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("layout", 1))
    for declared in model.graph.input:
        if len(dims := declared.type.tensor_type.shape.dim) == 3:
            dims.insert(0, dims.pop(1))

    def moved(x):
        return np.moveaxis(x, -2, 0).copy() if x.ndim > 2 else x

    found = run(gradient(model), {name: moved(x) for name, x in seeded.items()})
    for name, y in expected.items():
        np.testing.assert_allclose(found[name], y if "grad" in name else moved(y), atol=1e-5)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_a_step_of_the_reverse_neither_recomputes_nor_copies_nor_sums(kind, direction):
    model, _ = layer(kind, f'direction="{direction}"' + ", linear_before_reset=1" * (kind == "GRU"))
    scans = [node for node in gradient(model).graph.node if node.op_type == "Scan"]
    bodies = [a.g for node in scans for a in node.attribute if a.name == "body"]
    forward, backward = ([node.op_type for node in body.node] for body in bodies)
    assert forward.count("Gemm") == backward.count("Gemm") == (2 if kind == "GRU" else 1)
    assert not {"Identity", "ReduceSum", "Sigmoid", "Tanh"} & {*backward}


def test_an_activation_without_its_setting_is_refused():
    with pytest.raises(UnsupportedModelError, match="activation_alpha"):
        gradient(layer("RNN", 'activations=["LeakyRelu"]')[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", GATES)
def test_two_bidirectional_layers_against_pytorch(kind, tmp_path):
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(FEATURES, 5, 2, batch_first=True, bidirectional=True)
    path, axes = tmp_path / "model.onnx", {"x": {0: "N", 1: "T"}}
    example = (torch.zeros(1, 2, FEATURES),)
    torch.onnx.export(module, example, path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    backward = gradient(path, "x", onnx.load(path).graph.output[0].name)
    for shape in ((1, 1), (3, 7)):
        x, g = torch.tensor(normal(*shape, FEATURES), requires_grad=True), normal(*shape, 10)
        module(x)[0].backward(torch.tensor(g))
        found = run(backward, {"x": x.detach().numpy(), backward.graph.input[1].name: g})
        np.testing.assert_allclose(found["x_grad"], x.grad, atol=1e-5)
