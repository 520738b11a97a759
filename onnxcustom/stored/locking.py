"""A lock on a file, which the system releases when its process ends, however it ends."""

from __future__ import annotations

import os
import sys
import weakref
from pathlib import Path
from typing import IO

_held: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def lock(path: Path) -> IO[bytes] | None:
    """Open a file, locked until it is closed. Return None if someone else has it locked."""
    file = path.open("ab", buffering=0)
    _held.add(file)
    try:
        _lock(file.fileno())
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError | PermissionError):
            return None
        raise
    return file


if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _let_go() -> None:
        """Close the locks that a forked child shares, and would keep after its parent's end."""
        for file in _held:
            file.close()

    os.register_at_fork(after_in_child=_let_go)
