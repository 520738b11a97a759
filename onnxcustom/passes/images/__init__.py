"""Passes for trained convolutional networks on a CPU. They run just before the gradient is taken.

Each gives the same results but for rounding, and leaves alone the layers that it does not suit.
"""
