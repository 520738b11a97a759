from support.vision import import_torchvision

import_torchvision()  # before transformers or Ultralytics does
