"""Measuring what Python and NumPy allocate."""

import tracemalloc


def traced_peak(function):
    """The most bytes that a call holds at once. The runtime's own memory is not seen."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
