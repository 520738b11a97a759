"""What a user is told when memory runs out, be it in the runtime or in NumPy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

_ADVICE = (
    "To train in less, lower batch_size (accumulate keeps the size of an update), set "
    "recompute=True, or train fewer weights with trainable or LoRA. Data that does not fit can be "
    "a memory map, or come in batches."
)


def out_of_memory(cause: str) -> MemoryError:
    return MemoryError(f"out of memory: {cause.rstrip('.') or 'an allocation failed'}. {_ADVICE}")


@contextmanager
def memory_advice() -> Iterator[None]:
    """Add the advice to a MemoryError that lacks it."""
    try:
        yield
    except MemoryError as error:
        if _ADVICE in str(error):
            raise
        raise out_of_memory(str(error)) from error
