import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from onnxcustom.data.boxes import clipped, read_boxes

CORNERS = [[1.0, 2.0, 30.0, 40.0], [5.0, 6.0, 7.0, 8.0]]
ROW = {"boxes": CORNERS, "labels": ["b", "a"], "iscrowd": [0, 1], "classes": ["b", "c", "a"]}
Y = [ROW, ROW | {"boxes": [], "labels": [], "iscrowd": []}, None]
HOLDERS = {
    "list": list,
    "array": np.array,
    "pandas": pd.Series,
    "pandas from Arrow": lambda y: pl.Series(y).to_pandas(),
    "polars": pl.Series,
    "frame": lambda y: pd.DataFrame([row or {} for row in y]),
    "Dataset": lambda y: datasets.Dataset.from_dict({"y": y})["y"],
    "read before": read_boxes,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_reads_y_as_users_hold_it(holder):
    full, *empty = read_boxes(HOLDERS[holder](Y))
    assert (full.boxes.tolist(), full.labels.tolist()) == (CORNERS, ["b", "a"])
    assert full.crowd.tolist() == [False, True] and full.classes == ("b", "c", "a")
    assert [(x.boxes.shape, x.labels.dtype.kind) for x in empty] == [((0, 4), "U")] * 2
    assert all(x.classes is full.classes for x in empty)


def test_reads_tensors_and_whole_floats():
    y = [{"boxes": torch.tensor(CORNERS), "labels": list(torch.tensor([3.0, 1.0]))}, {}]
    full, empty = read_boxes(y)
    assert full.boxes.dtype == np.float64 and full.labels.tolist() == [3, 1]
    assert full.labels.dtype == empty.labels.dtype == np.int64 and full.classes is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [[0, 0, 1, np.nan]] * 2}, "NaN"),
        ({"boxes": [[50, 50, 10, 10]] * 2}, "x, y, width, height"),
        ({"boxes": [1, 2, 3, 4]}, "four numbers"),
        ({"boxes": [[1, 2, 3, 4], [1]]}, "four numbers"),
        ({"labels": ["a"]}, "2 boxes, but 1 under 'labels'"),
        ({"labels": "ab"}, "only 'ab'"),
        ({"labels": ["a", 1]}, "mixes names with numbers"),
        ({"labels": [0, 1]}, "has numbers"),
        ({"labels": [0.5, None]}, "whole number"),
        ({"labels": ["a", "z"]}, "not among its classes"),
        ({"iscrowd": ["no", "no"]}, "True or False"),
        ({"classes": ["a", "b"]}, "the same 'classes'"),
        ({"classes": ["a", "a"]}, "each class once"),
    ],
)
def test_an_error_names_the_row(change, message):
    with pytest.raises(ValueError, match=f"row 1 .*{message}"):
        read_boxes([ROW, ROW | change])


@pytest.mark.parametrize("y", [None, ROW, [{"bbox": CORNERS}], [CORNERS], np.arange(3)])
def test_another_form_is_shown_the_right_one(y):
    with pytest.raises(ValueError, match="x1, y1, x2, y2"):
        read_boxes(y)


def test_clips_boxes_and_drops_those_with_no_area():
    boxes = [[5, 5, 5, 9], [-3, 10, 104, 55], [101, 0, 110, 9], [0, 0, 1, 1]]
    y = [{"boxes": boxes, "labels": range(4)}, None, {"boxes": [[0] * 4], "labels": [0]}]
    row, *empty = clipped(read_boxes(y), np.array([[50, 100]] * 3))
    assert row.boxes.tolist() == [[0, 10, 100, 50], [0, 0, 1, 1]] and row.labels.tolist() == [1, 3]
    assert [len(x.crowd) for x in (row, *empty)] == [2, 0, 0]


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ([0.1, 0.2, 0.5, 1.01], "other units"),
        ([10, 70, 20, 80], "far outside"),
        ([10, 10, 400, 40], "far outside"),
    ],
)
def test_refuses_boxes_in_other_units(box, message):
    with pytest.raises(ValueError, match=f"box 0 in row 1 of y.*{message}"):
        clipped(read_boxes([None, {"boxes": [box], "labels": [0]}]), [(50, 100)] * 2)
