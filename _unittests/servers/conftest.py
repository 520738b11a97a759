from support.torchvision_import import import_torchvision

import_torchvision()  # before transformers or Ultralytics does
