"""Tensors of the pre- and post-processing stay fixed, and what only resembles them is trained."""

import numpy as np
import pytest
from scipy import fft, signal

from onnxcustom import describe

from support import normal, parse

WAVES = np.fft.fft(np.eye(64))[:33]
STFT = np.vstack([WAVES.real, WAVES.imag]) * signal.get_window("hann", 64)
MEL = np.maximum(0, 1 - abs(np.arange(64)[:, None] - np.geomspace(3, 55, 8)) / np.arange(2, 10))
GRID = np.stack(np.meshgrid(np.arange(4), np.arange(4)), -1).reshape(16, 2)


def constant_q():
    """Shorter waves for higher notes, each somewhere near the middle of its kernel."""
    bank = np.zeros((12, 256))
    for i, row in enumerate(bank):
        n = int(250 / 2 ** (i / 12))
        row[(256 - n) // 3 :][:n] = np.blackman(n) * np.cos(2 * np.pi * 17 * np.arange(n) / n + 1)
    return bank


def filtered(c):
    """A model whose first convolution has these kernels."""
    body = "s = Conv(x, c) p = Abs(s) y = Conv(p, w)"
    return "float[N, 1, 300]", body, (1, len(c), 1), np.array(c)[:, None]


def before(step, c):
    return "float[N, 4]", f"s = {step} y = MatMul(s, w)", (4, 2), c


def after(step, c):
    return "float[N, 16, 3]", f"h = MatMul(x, w) t = Tanh(h) y = {step}", (3, 2), c


def between(step, c):
    return "float[N, 3, 9, 9]", f"h = Conv(x, w) s = {step} y = Conv(s, w)", (3, 3, 1, 1), c


def model_of(x, body, shape, c, dtype=np.float32, w=None):
    w = normal(*shape) if w is None else w
    c = np.asarray(c).astype(dtype).astype(np.float32)
    return parse(f"g ({x} x) => (float[] y) {{ {body} }}", c=c, w=w)


def trained(model, **settings):
    return {name for name, w in describe(model, **settings).weights.items() if w.trainable}


FIXED = {
    "Fourier basis": (filtered(STFT), "waves"),
    "Fourier basis, padded": (filtered(np.pad(STFT, [(0, 0), (0, 9)])), "waves"),
    "cosine transform": (filtered(fft.dct(np.eye(13), norm="ortho", axis=0)), "waves"),
    "constant-Q": (filtered(constant_q()), "waves"),
    "low pass": (filtered([signal.firwin(31, 0.3)]), "filter"),
    "window": (
        ("float[N, 64]", "s = Mul(x, c) y = MatMul(s, w)", (64, 1), np.kaiser(64, 8)),
        "window",
    ),
    "mel": (("float[N, 64]", "s = MatMul(x, c) y = MatMul(s, w)", (8, 1), MEL), "bank of filters"),
    "mel as kernels": (filtered(MEL.T), "bank of filters"),
    "blur": (
        between("Conv<group=3>(h, c)", np.tile(np.outer([1, 2, 1], [1, 2, 1]) / 16, (3, 1, 1, 1))),
        "symmetric",
    ),
    "bins": (
        ("float[N, 3]", "h = MatMul(x, w) p = Softmax(h) y = MatMul(p, c)", (3, 5), np.arange(5)),
        "bins",
    ),
    "grid": (after("Add(t, c)", GRID), "grid|scaling"),
    "anchors": (
        after("Mul(t, c)", np.tile([[1.3221, 1.73145], [1 / 3, 2 / 7]], (8, 1))),
        "anchors",
    ),
    "strides": (after("Mul(t, c)", np.repeat([8, 16, 32], [11, 4, 1])[:, None]), "scaling"),
    "diagonal": (before("MatMul(x, c)", np.diag(abs(normal(4)))), "scaling"),
    "to pixels": (before("Mul(x, c)", np.full(4, 1 / 255)), "scaling"),
    "spread of the data": (before("Mul(x, c)", np.exp(3 * normal(4))), "scaling"),
    "mean of the data": (before("Add(x, c)", -100 + 30 * normal(4)), "scaling"),
    "range of a score": (after("Add(t, c)", 2.5), "scaling"),
    "units of the target": (after("Mul(t, c)", 300 + 50 * normal(2)), "scaling"),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", FIXED)
def test_stays_fixed(name, dtype):
    case, _ = FIXED[name]
    assert trained(model_of(*case, dtype)) == {"w"}
    assert trained(model_of(*case, dtype), trainable=["c", "w"]) == {"c", "w"}


@pytest.mark.parametrize("name", FIXED)
def test_stays_fixed_beside_a_layer_that_starts_at_zero(name):
    case, _ = FIXED[name]
    assert trained(model_of(*case, w=np.zeros(case[2], np.float32))) == {"w"}


LEARNED = {
    "a Fourier basis that went on learning": filtered(STFT + 0.005 * normal(66, 64)),
    "mel filters that went on learning": filtered(MEL.T + 0.005 * normal(8, 64)),
    "positive kernels": filtered(abs(normal(8, 64))),
    "pruned kernels": filtered(normal(8, 64) * (normal(8, 64, seed=1) > 1)),
    "ternary kernels": filtered(np.round(normal(8, 9)).clip(-1, 1)),
    "kernels with an outlier": filtered(normal(8, 33) + 1e4 * (np.arange(33) == 16)),
    "a kernel repeated in time": filtered(np.repeat(normal(8, 1), 32, 1)),
    "zeros": before("MatMul(x, c)", np.zeros((4, 4))),
    "an identity": before("MatMul(x, c)", np.eye(4)),
    "a small identity": between("Conv(h, c)", 0.1 * np.eye(3)[..., None, None]),
    "a Dirac kernel": between(
        "Conv(h, c)", np.pad(np.eye(3)[..., None, None], [(0,), (0,), (1,), (1,)])
    ),
    "ones": before("Mul(x, c)", np.ones(4)),
    "a gain on the input": before("Mul(x, c)", 1 + 0.2 * normal(4)),
    "a gain on the output": after("Mul(t, c)", normal(2)),
    "a gain that has hardly moved": between("Mul(h, c)", 1 + 1e-5 * normal(3, 9, 9)),
    "a layer scale": between("Mul(h, c)", np.full((3, 1, 1), 1e-6)),
    "a bias written by hand": between("Add(h, c)", np.reshape([0.1, 0.2, 0.3], (3, 1, 1))),
    "learned positions": after("Add(t, c)", normal(16, 2)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", LEARNED)
def test_is_trained(name, dtype):
    assert trained(model_of(*LEARNED[name], dtype)) == {"c", "w"}


def test_a_model_written_by_hand_is_trained_whole():
    model = parse(
        "g (float[N, 3] x) => (float[N] y) { a = MatMul(x, u) b = Mul(a, g) y = MatMul(b, v) }",
        u=np.arange(24, dtype=np.float32).reshape(3, 8) / 10,
        g=np.arange(8, dtype=np.float32),
        v=np.linspace(-1, 1, 8, dtype=np.float32),
    )
    assert trained(model) == {"u", "g", "v"}


def test_the_gain_of_a_last_normalization_is_no_scaling():
    model = parse(
        """g (float[N, 3] x) => (float[N, 4] y) {
            h = MatMul(x, w)  s = Mul(h, h)  m = ReduceMean(s, last)  r = Sqrt(m)
            n = Div(h, r)  t = Mul(n, gain)  y = Add(t, shift)
        }""",
        w=normal(3, 4),
        last=[-1],
        gain=np.float32([0.25, 6, 7.5, 9]),
        shift=10 * normal(4),
    )
    assert trained(model) == {"w", "gain", "shift"}


def test_lone_factors_and_shifts_between_layers():
    def model(body, a):
        text = f"g (float[N, 3] x) => (float[N, 3] y) {{ {body} y = MatMul(t, w) }}"
        return parse(text, w=normal(3, 3), a=np.float32([a]), b=normal(1))

    inner = "h = MatMul(x, w) s = Mul(h, a) t = Add(s, b)"
    assert trained(model(inner, 0.9432187)) == {"w", "a", "b"}
    assert trained(model(inner, 0.5)) == {"w"}
    assert trained(model("s = Mul(x, a) t = Add(s, b)", 0.9432187)) == {"w"}


def test_a_pattern_that_only_matches_fixed_tensors():
    model = model_of(*FIXED["mel"][0])
    assert trained(model, frozen="c*") == {"w"}
    with pytest.raises(ValueError, match=r"'c' \(a bank of filters\).*exact name"):
        describe(model, trainable="c*")


EYE = np.eye(4)


@pytest.mark.parametrize(
    ("c", "last", "is_weight"),
    [
        (EYE[:, ::2], "MatMul(h, c)", False),
        (EYE[:, :2], "MatMul(h, c)", False),
        (EYE[::-1], "MatMul(h, c)", False),
        (EYE[[3, 1]], "Gemm<transB=1>(h, c)", False),
        (np.eye(2)[[0, 0, 1, 0]], "MatMul(h, c)", False),
        (EYE, "MatMul(h, c)", True),
        (EYE[:, :2], "Gemm(h, c, b)", True),
        (np.ones((4, 1)), "MatMul(h, c)", True),
    ],
)
def test_a_matrix_that_only_selects_is_fixed_and_a_new_layer_is_not(c, last, is_weight):
    text = f"g (float[N, 3] x) => (float[] y) {{ h = MatMul(x, w)  y = {last} }}"
    model = parse(text, w=normal(3, 4), c=c.astype(np.float32), b=np.zeros(2, np.float32))
    assert ("c" in trained(model)) == is_weight
    assert is_weight or "selects" in describe(model).fixed["c"].reason
