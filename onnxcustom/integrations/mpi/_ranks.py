"""Collective operations that end on every rank when one rank fails."""

from __future__ import annotations

import os
import pickle
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from onnxcustom.step.reducer import Reducer

try:
    from mpi4py import MPI
except ModuleNotFoundError as error:
    raise ImportError("DataParallel needs mpi4py and MPI: pip install mpi4py mpich") from error

Item = TypeVar("Item")
_FAILURE, _SUM, _GATHER, _BROADCAST, _VOTE, _END = range(6)
_PIECE = 1 << 30
"""The most elements in one message. Before MPI 4, a count is a 32-bit integer."""


class Ranks(Reducer):
    """The processes of a communicator, for the length of one `together`.

    Each operation starts with a roll call, which is the same whatever follows. So a rank that has
    failed need not know where the others are: it answers the next roll call with its error.
    """

    is_alone = False

    def __init__(self, comm: MPI.Intracomm | None) -> None:
        comm = MPI.COMM_WORLD if comm is None else comm
        self._comm, self.rank, self.size = comm, comm.rank, comm.size
        self._interrupted = False
        self._failure: BaseException | None = None
        """What a roll call has raised. There are none after that, even if it is caught."""

    @contextmanager
    def together(self) -> Iterator[Ranks]:
        """A block that either ends well on every rank, or raises on every rank."""
        # Left to Python, Ctrl-C could land between a roll call and its operation.
        defer = threading.current_thread() is threading.main_thread()
        defer &= signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if defer:
            signal.signal(signal.SIGINT, self._interrupt)
        try:
            yield self
            self._roll_call(_END)
        except BaseException as error:
            self._announce(error)
            raise
        finally:
            if defer:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def add_up(self, array: np.ndarray) -> None:
        """Replace an array by its sum over the ranks. This is where Ctrl-C takes effect."""
        if self._roll_call(_SUM, self._interrupted):
            raise KeyboardInterrupt
        for piece in _pieces(array):
            self._comm.Allreduce(MPI.IN_PLACE, piece)

    def gather(self, item: Item) -> list[Item]:
        data = pickle.dumps(item)  # before the roll call, since it may fail
        self._roll_call(_GATHER)
        return [pickle.loads(part) for part in self._comm.allgather(data)]

    def first(self, item: Item) -> Item:
        data = pickle.dumps(item, protocol=5) if self.rank == 0 else b""
        self._roll_call(_BROADCAST)
        size = self._comm.bcast(len(data))
        buffer = np.frombuffer(data, np.uint8) if self.rank == 0 else np.empty(size, np.uint8)
        self._roll_call(_BROADCAST)  # a rank may have had no memory for it
        for piece in _pieces(buffer):
            self._comm.Bcast(piece)
        return item if self.rank == 0 else pickle.loads(buffer.data)

    def any(self, vote: bool) -> bool:
        return self._roll_call(_VOTE, vote)

    def neighbours(self) -> int:
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        host = MPI.Get_processor_name()
        return sum(h == host and bool(c & cores) for h, c in self.gather((host, cores)))

    def _roll_call(self, operation: int, vote: bool = False) -> bool:
        if self._failure is None:
            lowest, highest, anyone = self._tally(operation, vote)
            if lowest == highest:
                return anyone
            if lowest == _FAILURE:
                self._failure = _rebuilt(*next(filter(None, self._comm.allgather(None))))
            else:
                self._failure = RuntimeError("the ranks are out of step: one has left training.")
        raise self._failure

    def _tally(self, operation: int, vote: bool) -> tuple[int, int, bool]:
        answers = np.array([-operation, operation, vote], np.int32)
        self._comm.Allreduce(MPI.IN_PLACE, answers, MPI.MAX)
        return -answers[0], answers[1], bool(answers[2])

    def _announce(self, error: BaseException) -> None:
        if self._failure is None:
            self._tally(_FAILURE, False)
            self._comm.allgather((self.rank, *_portable(error)))

    def _interrupt(self, *_: Any) -> None:
        self._interrupted = True


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    """Views that together are a contiguous array."""
    if array.size <= _PIECE:
        return [array]
    return np.split(array.reshape(-1), range(_PIECE, array.size, _PIECE))


def _portable(error: BaseException) -> tuple[bytes, str]:
    """An error as a pickle, which is empty if it has none, and as its traceback."""
    text = "".join(traceback.format_exception(error)).rstrip()
    try:
        return pickle.dumps(error), text
    except Exception:
        return b"", text


def _rebuilt(rank: int, pickled: bytes, text: str) -> BaseException:
    try:
        error: BaseException = pickle.loads(pickled)
    except Exception:
        error = RuntimeError(text.rpartition("\n")[2])
    error.add_note(f"Raised on rank {rank}:\n{text}")
    return error
