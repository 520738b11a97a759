from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from PIL import Image

from onnxcustom import DetectionDisplay

PICTURE = np.zeros((20, 30, 3), np.uint8)
ODD = r"$\no_such$"
FOUND = {"boxes": [[1, 2, 11, 7], [-5, 0, 40, 9]], "labels": ["cat", ODD], "scores": [0.9, 0.314]}
TRUTH = {"boxes": [[2, 2, 12, 8]], "labels": ["cat"]}
NOTHING = {"boxes": np.empty((0, 4)), "labels": np.empty(0), "scores": np.empty(0)}


def test_draws_what_a_detector_finds_over_the_truth():
    detector = SimpleNamespace(predict=lambda X: [FOUND, NOTHING])
    display = DetectionDisplay.from_estimator(detector, [PICTURE, PICTURE[..., 0]], [TRUTH, None])
    display.figure_.canvas.draw()  # mathtext would fail on the odd label
    pyplot.close(display.figure_)
    first, second = display.axes_
    truth, odd, cat = first.patches
    assert [text.get_text() for text in first.texts] == ["cat", f"{ODD} 0.31", "cat 0.90"]
    assert cat.get_bbox().extents.tolist() == [1, 2, 11, 7]
    assert (truth.get_linestyle(), cat.get_linestyle()) == ("--", "-")
    assert truth.get_edgecolor() == cat.get_edgecolor() != odd.get_edgecolor()
    assert (first.get_xlim(), first.get_ylim()) == ((0, 30), (20, 0)) and not second.patches


def test_shows_a_file_upright_on_the_given_axes(tmp_path):
    exif, ax = Image.Exif(), Figure().subplots()
    exif[0x0112] = 6
    Image.fromarray(PICTURE).save(tmp_path / "1.jpg", exif=exif)
    display = DetectionDisplay([tmp_path / "1.jpg"], None, [TRUTH]).plot(ax)
    assert display.axes_ == [ax] and ax.images[0].get_array().shape == (30, 20, 3)


def test_shows_only_the_first_pictures():
    display = DetectionDisplay(np.stack([PICTURE] * 50), [NOTHING] * 50)
    assert len(display.plot(Figure().subplots()).axes_) == 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([PICTURE], [FOUND] * 2), "2 rows of predictions"),
        (([PICTURE], [FOUND], []), "0 rows of truths"),
        (([], []), "no pictures"),
        (("1.jpg", [FOUND]), r"Pass \[picture\]"),
    ],
)
def test_refuses_rows_that_do_not_match(arguments, message):
    with pytest.raises(ValueError, match=message):
        DetectionDisplay(*arguments).plot()
