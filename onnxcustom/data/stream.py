"""Batches that come from an iterable, read on a thread while the step runs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from itertools import chain
from typing import Any

from onnxcustom.data.rows import Rows

_AHEAD = 2
_END = object()


def read_ahead(items: Iterable[Any]) -> Generator[Any, None, None]:
    """Copies of the items, since a loader may refill its buffers while they wait their turn.

    One thread runs all of the iterable's code, and it has ended when this generator has.
    """
    copies = (deepcopy(item) for source in [items] for item in source)
    with ThreadPoolExecutor(1, "onnxcustom reader") as thread:
        pending = deque(thread.submit(next, copies, _END) for _ in range(_AHEAD))
        try:
            while (item := pending.popleft().result()) is not _END:
                pending.append(thread.submit(next, copies, _END))
                yield item
        finally:
            for future in pending:
                future.cancel()
            thread.submit(copies.close)


class Stream:
    """An iterable's batches as `Rows`, once for each pass. It has to be closed."""

    def __init__(self, batches: Iterable[Any], read: Callable[[Any], Rows], name: str) -> None:
        self._batches, self.read, self._name = batches, read, name
        self.is_repeatable = not isinstance(batches, Iterator)
        self.length: int | None = None
        """The number of batches, if the iterable tells."""
        with suppress(TypeError, NotImplementedError):
            self.length = len(batches)  # type: ignore[arg-type]
        self._reader: Generator[Any, None, None] | None = None
        self._begun: list[Any] = []

    def peek(self) -> Any:
        """The first batch of the next pass, as it was given."""
        if not self._begun:
            self.close()
            self._reader = read_ahead(self._batches)
            if (first := next(self._reader, _END)) is _END:
                raise ValueError(
                    f"{self._name} gave no batches. It must give them afresh each time it is "
                    "iterated: make __iter__ a generator."
                )
            self._begun = [first]
        return self._begun[0]

    def given(self) -> Iterator[Any]:
        """One pass over the batches, as they were given."""
        first, self._begun = self.peek(), []
        assert self._reader is not None
        return chain([first], self._reader)

    def __iter__(self) -> Iterator[Rows]:
        return map(self.read, self.given())

    def close(self) -> None:
        self._begun = []
        if self._reader is not None:
            self._reader.close()
