"""Ultralytics' own exports, with random weights, get other classes and are served by it again."""

import contextlib

import numpy as np
import pytest
from servers import folders
from ultralytics import YOLO

from onnxcustom import OnnxDetector
from onnxcustom.datasets import load_yolo

from support.detectors import save_data_set


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("yolov5n", {"opset": 12}),
        ("yolov8n", {"dynamic": True}),
        ("yolo11n", {"nms": True, "conf": 1e-6, "iou": 0.5}),
        ("yolo26n", {"nms": False}),
    ],
)
def test_it_finds_the_boxes_that_predict_does(kind, options, tmp_path):
    with contextlib.chdir(tmp_path):
        folders.yolo("yolo.onnx", kind, 128, **options)
    save_data_set(tmp_path, (8, 1))
    X, y = load_yolo(tmp_path / "data.yaml")
    detector = OnnxDetector(tmp_path / "yolo.onnx", max_iter=1, confidence=1e-6, iou=0.5)
    detector.set_params(random_state=0).fit(X, y).export(
        tmp_path / "tuned.onnx", interface="source"
    )
    how = {"conf": 1e-6, "iou": 0.5, "imgsz": 128, "rect": False, "verbose": False}
    (served,) = YOLO(tmp_path / "tuned.onnx")(X[0], **how)
    (own,), count = detector.predict(X[:1]), 5
    assert served.names == {0: "red", 1: "blue"} and len(own["scores"]) >= count
    np.testing.assert_allclose(served.boxes.conf[:count], own["scores"][:count], 1e-3)
    np.testing.assert_allclose(served.boxes.xyxy[:count], own["boxes"][:count], atol=0.05)
    assert [served.names[int(i)] for i in served.boxes.cls[:count]] == own["labels"][
        :count
    ].tolist()
