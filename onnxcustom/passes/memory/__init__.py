"""Passes that keep large tensors from being whole, or from being kept for long."""
