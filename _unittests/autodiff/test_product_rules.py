"""Einsum, Det, Fourier transforms, attention and the losses, against finite differences."""

import numpy as np
import pytest

from onnxcustom.exceptions import UnsupportedModelError

from support import check


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk->ik", [(2, 3), (3, 4)]),
        ("kj, ji", [(2, 3), (3, 4)]),
        ("bA,Ac", [(2, 3), (3, 4)]),
        ("ij->", [(2, 3)]),
        ("ij->j", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("iji,j->ij", [(3, 2, 3), (2,)]),
        ("ij,k->i", [(2, 3), (4,)]),
        ("i,j->ij", [(2,), (3,)]),
        (",i->i", [(), (3,)]),
        ("...ij,...jk->...ik", [(2, 1, 2, 3), (1, 3, 3, 2)]),
        ("i...,i...", [(2, 3), (2, 3)]),
        ("ij,ij->i", [(2, 1), (2, 3)]),
        ("ij,ij->ij", [(1, 3), (2, 1)]),
        ("bi,oij,bj->bo", [(2, 3), (2, 3, 4), (2, 4)]),
    ],
)
def test_einsum(equation, shapes):
    operands = dict(zip("abc", shapes))
    check(f'y = Einsum<equation="{equation}">({", ".join(operands)})', **operands)


@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (2, 2, 2)])
def test_determinant(shape):
    check("y = Det(x)", "float", x=shape)


@pytest.mark.parametrize(
    ("attributes", "parts"),
    [("inverse=0", 1), ("inverse=0", 2), ("inverse=1", 1), ("inverse=1", 2), ("onesided=1", 1)],
)
@pytest.mark.parametrize("length", [None, 4, 7, 8])
def test_dft(attributes, parts, length):
    given = {} if length is None else {"n": length}
    node = f"y = DFT<{attributes}>(x, {''.join(given)}, a)"
    check(node, "float", x=(2, 5, 2, parts), a=-3, **given)


@pytest.mark.parametrize("length", [8, 9])
def test_real_signal_from_half_a_spectrum(length):
    check("y = DFT<inverse=1, onesided=1>(x, n)", "float", x=(2, 5, 2), n=length)


@pytest.mark.parametrize("length", [4, 12])
def test_spectrum_of_another_length_is_refused(length):
    with pytest.raises(UnsupportedModelError, match="slice or pad"):
        check("y = DFT<inverse=1, onesided=1>(x, n)", "float", x=(2, 5, 2), n=length)


@pytest.mark.parametrize("onesided", [0, 1])
def test_stft(onesided):
    check(f"y = STFT<onesided={onesided}>(x, s, w)", "float", x=(2, 11, 1), s=3, w=(4,))
    check(f"y = STFT<onesided={onesided}>(x, s, , n)", "float", x=(2, 11), s=2, n=5)


@pytest.mark.parametrize(
    ("node", "operands"),
    [
        ("y = Attention(q, k, v)", {}),
        ("y = Attention<is_causal=1, scale=0.7, softcap=1.5>(q, k, v)", {}),
        ("y = Attention(q, k, v, m)", {"m": (4, 3, 5)}),
        ("y = Attention(q, k, v, m)", {"m": np.tri(3, 5, -1, bool)}),
        ("y = Attention<is_causal=1>(q, k, v, , , , n)", {"n": [2, 4]}),
        (
            "y, a, b = Attention<is_causal=1>(q, k, v, m, c, d)",
            {"m": (3, 7), "c": (2, 2, 2, 3), "d": (2, 2, 2, 2)},
        ),
        (
            "y = Attention<q_num_heads=2, kv_num_heads=1>(q, k, v)",
            {"q": (2, 3, 6), "k": (2, 5, 3), "v": (2, 5, 2)},
        ),
    ],
)
def test_attention(node, operands):
    grouped = {"q": (2, 4, 3, 3), "k": (2, 2, 5, 3), "v": (2, 2, 5, 2)}
    check(node, "float", 24, **grouped | operands)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("shape", [(2, 2, 3, 6), (2, 3, 12)])
def test_rotary_embedding(interleaved, shape):
    node = f"y = RotaryEmbedding<interleaved={interleaved}, num_heads=2, rotary_embedding_dim=4>"
    check(f"{node}(x, c, s)", "float", 23, x=shape, c=(2, 3, 2), s=(2, 3, 2))
    positions = [[0, 1, 1], [4, 0, 2]]
    check(f"{node}(x, c, s, p)", "float", 23, x=shape, c=(5, 2), s=(5, 2), p=positions)


def test_swish():
    check("y = Swish<alpha=1.7>(x)", "float", 24, x=(3, 4))


@pytest.mark.parametrize("name", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_loss(name, reduction):
    node = f'y = {name}<reduction="{reduction}", ignore_index=-100>(x, t, w)'
    check(node, "float", low=0.5, x=(2, 3, 2), t=[[0, -100], [2, 2]], w=(3,))
