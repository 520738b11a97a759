"""Training a detector of the YOLO kind: on its last convolutions, whatever nodes follow them."""
