"""Arrays are taken for one only if all their elements are equal."""

import numpy as np
import pytest

from onnxcustom.bundle.duplicates import Duplicates

from support import normal


@pytest.mark.parametrize("order", "CF")
def test_one_element_tells_two_matrices_apart(order):
    seen, matrix = Duplicates(), normal(300, 520)
    twin = np.array(matrix, order=order)
    assert seen.first(matrix) is seen.first(twin) is matrix
    twin[-1, -2] += 1
    assert seen.first(twin) is twin
