"""Readers of data sets on the disk, which give X and y as the estimators take them."""

from onnxcustom.datasets.chats import load_chats
from onnxcustom.datasets.image_folder import load_image_folder

__all__ = ["load_chats", "load_image_folder"]
