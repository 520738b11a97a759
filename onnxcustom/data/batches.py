"""Sources of batches: a table that is cut into them, or an iterable that gives them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from itertools import chain
from typing import Any, Generic, TypeVar

_AHEAD = 2
_END = object()

Item = TypeVar("Item")
Mapped = TypeVar("Mapped")


class Batches(Generic[Item]):
    """Gives some items in each epoch: rows, or what `map` has made of them."""

    size: int | None = None
    """The rows of a batch, where an item is to be shuffled and cut. None if each is one batch."""
    length: int | None = None
    """The number of items, if it is known."""

    def first(self) -> Item:
        """Return the item that the next epoch starts with."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Item]:
        raise NotImplementedError

    def map(self, function: Callable[[Item], Mapped]) -> Batches[Mapped]:
        raise NotImplementedError


class InMemory(Batches[Item]):
    """All the rows as one item, which is the same in every epoch. So it is mapped only once."""

    size: int

    def __init__(self, item: Item, size: int) -> None:
        self._item, self.size, self.length = item, size, 1

    def first(self) -> Item:
        return self._item

    def __iter__(self) -> Iterator[Item]:
        yield self._item

    def map(self, function: Callable[[Item], Mapped]) -> InMemory[Mapped]:
        return InMemory(function(self._item), self.size)


class Stream(Batches[Item]):
    """The batches of an iterable, each mapped as it comes."""

    def __init__(self, reader: Prefetcher, convert: Callable[[Any], Item] = lambda x: x) -> None:
        self.reader, self._convert, self.length = reader, convert, reader.length

    def first(self) -> Item:
        return self._convert(self.reader.peek())

    def __iter__(self) -> Iterator[Item]:
        return map(self._convert, self.reader.one_pass())

    def map(self, function: Callable[[Item], Mapped]) -> Stream[Mapped]:
        return Stream(self.reader, lambda batch: function(self._convert(batch)))


def read_ahead(items: Iterable[Any]) -> Generator[Any, None, None]:
    """Yield copies of the items, since a loader may refill its buffers while they wait.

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


class Prefetcher:
    """Reads an iterable on a thread while the step runs, once for each pass. It must be closed."""

    def __init__(self, batches: Iterable[Any], name: str) -> None:
        self._batches, self._name = batches, name
        self.is_repeatable = not isinstance(batches, Iterator)
        self.length: int | None = None
        """The number of batches, if the iterable tells."""
        with suppress(TypeError, NotImplementedError):
            self.length = len(batches)  # type: ignore[arg-type]
        self._reader: Generator[Any, None, None] | None = None
        self._begun: list[Any] = []

    def peek(self) -> Any:
        """Return the first batch of the next pass."""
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

    def one_pass(self) -> Iterator[Any]:
        first, self._begun = self.peek(), []
        assert self._reader is not None
        return chain([first], self._reader)

    def close(self) -> None:
        self._begun = []
        if self._reader is not None:
            self._reader.close()
