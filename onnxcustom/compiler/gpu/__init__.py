"""The passes for GPUs, which keep a graph in the device's memory and its results right."""
