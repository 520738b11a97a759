"""Readers of data sets on the disk, which give X and y as the estimators take them."""

from onnxcustom.datasets.chats import load_chats
from onnxcustom.datasets.coco import load_coco
from onnxcustom.datasets.image_folder import load_image_folder
from onnxcustom.datasets.yolo import load_yolo

__all__ = ["load_chats", "load_coco", "load_image_folder", "load_yolo"]
