"""The arguments of the public gradient checker."""

import pytest

from onnxcustom import rule
from onnxcustom.testing import check_gradient

from support import parse

MODEL = parse("g (float[N] angle) => (float[N] y) { y = Sin(angle) }")


def test_it_takes_a_list_of_numbers_and_a_single_name():
    check_gradient(MODEL, {"angle": [1, 2]}, "angle")
    rule("Sin")(lambda node, g: g)
    with pytest.raises(AssertionError, match="the gradient of 'angle' is wrong"):
        check_gradient(MODEL, {"angle": [1, 2]}, "angle")


def test_a_missing_input_is_named():
    with pytest.raises(ValueError, match=r"also needs \['angle'\]"):
        check_gradient(MODEL, {"x": [1.0]})
