"""The state of large embedding tables, divided into the rows that a fit can reach and the rest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from onnxcustom.data.columns import Dense, Ragged
from onnxcustom.data.rows import Rows
from onnxcustom.graph import Value
from onnxcustom.graph.rewriting import consumers
from onnxcustom.passes.live_rows import is_lookup, sources_of, with_live_rows
from onnxcustom.step.buffers import Buffer
from onnxcustom.step.gradient import Gradient
from onnxcustom.step.graph import StepGraph
from onnxcustom.step.state import AVERAGE, START, Key, State

_LEAST_IDLE, _LEAST_SHARE = 1 << 16, 0.25
"""Fewer idle elements, or a smaller share, gain little. No table this large shares a buffer."""
_LIKE_WEIGHTS = ("", AVERAGE, START)
"""The roles in which idle rows may hold anything. In the others they have to be zero."""
_CHUNK = 4096


class Reach(NamedTuple):
    """All the rows that a stepper will be given, and the state that it will start from."""

    rows: Rows
    state: State


class _Table(NamedTuple):
    keys: list[Key]
    """The weight, and all else that the step keeps for it."""
    length: int
    columns: set[str]
    constants: list[np.ndarray]
    """With the columns, all that its rows are looked up by."""

    def live_rows(self, reach: Reach) -> np.ndarray | None:
        """Find the rows that are looked up, or that are still moving. None if unknown."""
        is_live, length = np.zeros(self.length, bool), self.length
        if not all(_can_read(reach.rows, key) for key in self.columns):
            return None
        for ids in (*self.constants, *(a for k in self.columns for a in _values(reach.rows, k))):
            is_live[ids[(-length <= ids) & (ids < length)]] = True  # the others fail in the step
        for key in self.keys:
            if key.role not in _LIKE_WEIGHTS and key in reach.state:
                is_live |= reach.state[key].reshape(length, -1).any(axis=1)
        return np.flatnonzero(is_live)


class Tables:
    """A step in which tables have only their live rows, and its state's way there and back.

    Without a `Reach`, or where the step needs all of a table, the table stays as it is.
    """

    def __init__(self, step: StepGraph, reach: Reach | None) -> None:
        self.function, self.buffers = step.function, dict(step.buffers)
        self._cut: list[tuple[_Table, np.ndarray]] = []
        self._live: dict[Key, np.ndarray] = {}
        self._shapes: dict[Key, tuple[int, ...]] = {}
        self._unchanged: State = {}
        """As they were written: the tensors whose idle rows the step does not touch."""
        if reach is not None:
            for key, sources in _looked_up(step.gradient):
                self._try_to_cut(key, step.gradient.weights[key], sources, reach)

    def suit(self, reach: Reach | None) -> bool:
        """Tell whether the step is right for these rows and this state too."""
        for table, live in self._cut:
            needed = None if reach is None else table.live_rows(reach)
            if needed is None or not np.isin(needed, live).all():
                return False
        return True

    def buffer_keys(self, keys: Iterable[Key]) -> set[Key]:
        """List what `joined` needs, to give these tensors."""
        return {own for key in keys for own in (key, _idle(key))}

    def divided(self, state: State) -> State:
        """Divide some of a run's tensors as `buffers` hold them."""
        found = dict(state)
        for key in self._live.keys() & state.keys():
            found[key] = state[key][self._live[key]]
            if _idle(key) in self.buffers:
                found[_idle(key)] = state[key]
            elif key.role in _LIKE_WEIGHTS:
                self._unchanged[key] = state[key]
        return found

    def joined(self, state: State) -> State:
        """Undo `divided`. It writes into the arrays that it is given."""
        for key in self._live.keys() & state.keys():
            if _idle(key) in state:
                whole = state.pop(_idle(key))
            elif key in self._unchanged:
                whole = self._unchanged[key].copy()
            else:
                whole = np.zeros(self._shapes[key], state[key].dtype)
            whole[self._live[key]] = state[key]
            state[key] = whole
        return state

    def _try_to_cut(self, key: Key, weight: np.ndarray, sources: set[Value], reach: Reach) -> None:
        names = {value: name for name, value in self.function.inputs.items()}
        columns: set[Any] = {names.get(x) for x in sources if x.const is None}
        if not columns <= reach.rows.fields.keys():
            return
        keys = [own for own in self.buffers if own.weight == key.weight]
        constants = [x.const for x in sources if x.const is not None]
        table = _Table(keys, len(weight), columns, constants)
        if (live := table.live_rows(reach)) is None or not len(live):
            return
        share = 1 - len(live) / len(weight)
        if share < _LEAST_SHARE or share * weight.size < _LEAST_IDLE:
            return
        idle = {own: _idle(own) if own.role in _LIKE_WEIGHTS else None for own in keys}
        if (cut := with_live_rows(self.function, idle, live, sources)) is None:
            return
        self.function = cut
        self._cut.append((table, live))
        for own in keys:
            self._live[own], self._shapes[own] = live, weight.shape
            self.buffers[own] = Buffer({own: (len(live), *weight.shape[1:])}, weight.dtype)
            if _idle(own) in cut.inputs:
                self.buffers[_idle(own)] = Buffer({_idle(own): weight.shape}, weight.dtype)


def _idle(key: Key) -> Key:
    return Key(key.weight, f"idle rows.{key.role}")


def _looked_up(gradient: Gradient) -> Iterator[tuple[Key, set[Value]]]:
    """Yield the large weights that are only read by rows, with the integers that pick those."""
    readers = consumers(gradient.function.outputs.values())
    for key, weight in gradient.weights.items():
        table = gradient.function.inputs[key]
        lookups = readers.get(table, [])
        if weight.size >= _LEAST_IDLE and all(is_lookup(node, table) for node in lookups):
            sources = {source for node in lookups for source in sources_of(node.inputs[1])}
            if sources and all(source.dtype.kind in "iu" for source in sources):
                yield key, sources


def _can_read(rows: Rows, key: str) -> bool:
    """Tell whether a column is cheap to read through, and will be the same when read again."""
    return rows.compute is None and isinstance(rows.columns.get(key), Dense | Ragged)


def _values(rows: Rows, key: str) -> Iterator[np.ndarray]:
    """Yield all that a batch can have in a column."""
    column, field = rows.columns[key], rows.fields[key]
    if isinstance(column, Ragged):
        yield np.append(column.values, column.fill).astype(field.dtype).astype(np.int64)
        return
    alone = replace(rows, fields={key: field})
    for chunk in alone.chunks(_CHUNK, None):
        yield alone.take(chunk)[key].astype(np.int64)
