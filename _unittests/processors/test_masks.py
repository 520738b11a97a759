"""Masks as arrays and as files."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw

from onnxcustom.processors.masks import Masks

MASK = np.uint8([[0, 1, 2], [2, 255, 0]])


def with_palette(mask, colours):
    image = Image.fromarray(mask).convert("P")
    image.putpalette(colours)
    return image


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.fromarray(MASK), MASK),
        (with_palette(MASK, np.random.default_rng(0).bytes(768)), MASK),
        (Image.fromarray(MASK).convert("RGB"), MASK),
        (Image.fromarray(MASK).convert("RGBA"), MASK),
        (Image.fromarray(MASK * np.uint16(200)), MASK * np.uint16(200)),
        (Image.fromarray(MASK > 0), MASK > 0),
    ],
)
def test_a_file_gives_the_numbers_that_it_stores(image, expected, tmp_path):
    image.save(path := tmp_path / "mask.png")
    for y in ([path], pd.Series([str(path)]), np.array([str(path)]), [image], expected[None]):
        assert np.array_equal(Masks(y)[0], expected)
        assert sorted(Masks(y).survey.places) == np.unique(expected).tolist()


@pytest.mark.parametrize(
    ("name", "pixels", "message"),
    [
        ("a.jpg", MASK, "is a JPEG"),
        ("a.png", np.dstack([MASK, MASK, 0 * MASK]), "has colours"),
        ("a.png", np.dstack([0 * MASK] * 3 + [MASK]), "has transparent pixels"),
        ("a.tif", MASK / np.float32(255), "no whole numbers"),
    ],
)
def test_a_file_with_no_class_numbers_is_named(name, pixels, message, tmp_path):
    Image.fromarray(pixels).save(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}' .*{message}"):
        assert Masks([tmp_path / name]).survey


def test_palettes_that_number_a_colour_differently_are_refused():
    one, other = [0, 0, 0, 255, 255, 255], [255, 255, 255, 0, 0, 0]
    with pytest.raises(ValueError, match="different indices"):
        assert Masks([with_palette(MASK % 2, one), with_palette(MASK % 2, other)]).survey


def test_smoothed_edges_are_told_from_many_classes():
    ImageDraw.Draw(disc := Image.new("L", (200, 200))).ellipse((30, 30, 170, 150), 255)
    assert Masks([disc.resize((40, 40), Image.Resampling.BILINEAR)]).survey.shaded
    noise = np.random.default_rng(0).integers(0, 150, (40, 40))
    assert not Masks([noise, np.pad(noise.repeat(2, 0).repeat(2, 1), 50)]).survey.shaded
