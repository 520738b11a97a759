"""The losses on embeddings, called alone, against their definitions written out in PyTorch."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from onnxcustom import training as t

from support import normal

VECTORS = normal(6, 3, 5, dtype=float)
DISTINCT = np.arange(18).reshape(6, 3)
# Rows 0 and 1 share an anchor, and 2 and 3 a positive. Row 4 has row 0's positive as its negative,
# and row 5 has row 2's anchor as its positive.
COPIES = np.array([[0, 1, 2], [0, 3, 4], [5, 6, 7], [8, 6, 9], [10, 11, 1], [12, 5, 13]])


def cosine(a, b):
    return cosine_similarity(a, b, dim=0)


def info_nce(x, numbers):
    losses = []
    for i, (anchor, *_) in enumerate(numbers):
        no_negatives = {anchor} | {row[1] for row in numbers if row[0] == anchor}
        places = itertools.product(range(len(x)), range(1, x.shape[1]))
        candidates = [
            x[i, 1],
            *(x[place] for place in places if numbers[place] not in no_negatives),
        ]
        losses.append(
            -torch.stack([cosine(x[i, 0], c) / 0.3 for c in candidates]).log_softmax(0)[0]
        )
    return torch.stack(losses)


def cosent(x, similarities):
    scores = [cosine(*pair) / 0.3 for pair in x]
    pairs = itertools.product(zip(scores, similarities), repeat=2)
    return torch.log(1 + sum(torch.exp(s - r) for (s, less), (r, more) in pairs if less < more))


def triplet(x, _):
    return torch.nn.functional.triplet_margin_loss(*x.unbind(1), margin=0.4, eps=0)


def cosine_triplet(x, _):
    return torch.nn.functional.triplet_margin_with_distance_loss(
        *x.unbind(1), distance_function=lambda a, b: 1 - cosine_similarity(a, b), margin=0.4
    )


def supervised(x, labels):
    total = 0
    for i, label in enumerate(labels):
        others = [j for j in range(len(x)) if j != i]
        chances = torch.stack([cosine(x[i], x[j]) / 0.3 for j in others]).log_softmax(0)
        if (is_positive := labels[others] == label).any():
            total = total - chances[is_positive].mean()
    return total / len(x)


@pytest.mark.parametrize(
    ("loss", "vectors", "target", "definition"),
    [
        (t.InfoNCE(0.3), VECTORS[:, :2], DISTINCT[:, :2], info_nce),
        (t.InfoNCE(0.3), VECTORS, DISTINCT, info_nce),
        (t.InfoNCE(0.3), VECTORS, COPIES, info_nce),
        (t.CoSENT(0.3), VECTORS[:, :2], np.array([1, 4, 2.5, 4, 0, 1]), cosent),
        (t.Triplet(0.4), VECTORS, DISTINCT, triplet),
        (t.Triplet(0.4, "cosine"), VECTORS, DISTINCT, cosine_triplet),
        (t.SupervisedContrastive(0.3), VECTORS[:, 0], np.array([3, 1, 3, 7, 3, 1]), supervised),
    ],
)
def test_the_value_and_the_gradient_are_those_of_the_definition(loss, vectors, target, definition):
    x = torch.tensor(vectors, requires_grad=True)
    expected = definition(x, target).mean()
    expected.backward()
    value, gradient = loss(np.ascontiguousarray(vectors), np.ascontiguousarray(target))
    np.testing.assert_allclose(value.numpy(), expected.item(), 1e-9)
    np.testing.assert_allclose(gradient.numpy(), x.grad, atol=1e-9)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("fill", [0, 1])
@pytest.mark.parametrize(
    ("loss", "items"),
    [
        (t.InfoNCE(1e-4), [3]),
        (t.CoSENT(1e-4), [2]),
        (t.Triplet(), [3]),
        (t.SupervisedContrastive(), []),
    ],
)
def test_equal_or_zero_vectors_and_a_lone_row_give_finite_results(loss, items, fill, rows):
    vectors = np.full((rows, *items, 5), fill, "f")
    target = np.zeros(loss.target_shape(vectors.shape), "f")
    assert all(np.isfinite(result.numpy()).all() for result in loss(vectors, target))


def test_a_low_temperature_does_not_overflow():
    pairs = np.array([[[1, 0], [1, 0]], [[1, 0], [-1, 0]]], "f")
    assert t.CoSENT(1e-3)(pairs, [0, 1])[0].numpy() == pytest.approx(2000)


def test_vectors_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"Triplet needs vectors .* 3 item"):
        t.Triplet()(VECTORS[:, :2], DISTINCT[:, :2])
    with pytest.raises(ValueError, match="'euclidean' or 'cosine'"):
        t.Triplet(distance="manhattan")(VECTORS, DISTINCT)
