"""Writing a file or a folder whole or not at all: it is made under another name, then renamed."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

UNFINISHED = ".unfinished"
"""The suffix of what is still being written. Only a killed process leaves such a thing behind."""
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF)
"""How network and FUSE file systems say that they cannot sync a folder. The rename stands."""


@contextmanager
def writing_file(path: Path) -> Iterator[BinaryIO]:
    """An open file, which takes the place of `path` once the block has ended without an error."""
    draft = _draft(path.parent, path.name)
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _keep_permissions(path, draft)
        draft.replace(path)
        _sync(path.parent)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def writing_folder(path: Path, key: str, remove: Sequence[str] = ()) -> Iterator[Path]:
    """An empty folder, whose files go to `path` once the block has ended without an error.

    A new folder appears at once. One that exists keeps its other files, and after an error it is
    as it was. `key` is the file without which the rest cannot be used. It leaves first and comes
    last, so that even a process killed between two renames leaves no usable mix of old and new.
    The files to `remove` leave with those that are replaced.
    """
    is_new = not path.exists()
    if is_new:
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not path.is_dir():
        raise NotADirectoryError(f"'{path}' is a file, so no folder can be written there.")
    draft = _draft(path.parent if is_new else path, path.name)
    draft.mkdir()
    try:
        yield draft
        written = sorted(draft.rglob("*"))
        for item in (*written, draft):
            _sync(item)
        if is_new:
            draft.rename(path)
            _sync(path.parent)
        else:
            names = [item.relative_to(draft) for item in written if item.is_file()]
            _move_in(draft, path, sorted(names, key=lambda name: name == Path(key)), remove)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def not_ours(path: Path, what: str) -> FileExistsError:
    """Make the error for a file that a write would replace, though it is `what`."""
    return FileExistsError(
        f"'{path}' would be overwritten, but it is {what}. Nothing was written. Choose another "
        "folder, or move that file away."
    )


def _move_in(draft: Path, folder: Path, names: list[Path], remove: Sequence[str]) -> None:
    """Set the old files aside from the last to the first, then bring in the new ones in order."""
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"'{folder / name}' is a folder, so no file can replace it.")
        _keep_permissions(folder / name, draft / name)
    aside = _draft(folder, "previous")
    old = [name for name in (*map(Path, remove), *names) if os.path.lexists(folder / name)]
    moves = [(folder / name, aside / name) for name in reversed(old)]
    moves += [(draft / name, folder / name) for name in names]
    if len(names) == 1 and not remove:  # one rename does it all
        del moves[:-1]
    started = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            started.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(started):
            if not os.path.lexists(source):
                target.replace(source)
        shutil.rmtree(aside, ignore_errors=True)  # not reached while it holds the only copy
        raise
    for parent in {(folder / name).parent for name in names} | {folder}:
        _sync(parent)
    shutil.rmtree(aside, ignore_errors=True)
    for parent in {(folder / name).parent for name in remove} - {folder}:
        with suppress(OSError):  # it is not empty
            parent.rmdir()


def _draft(folder: Path, name: str) -> Path:
    return folder / f".{secrets.token_hex(4)}.{name}{UNFINISHED}"


def _keep_permissions(old: Path, new: Path) -> None:
    with suppress(OSError):  # there is no old file, or the file system has no permissions
        shutil.copymode(old, new)


def _sync(path: Path) -> None:
    """Make a file's data, or a folder's renames, outlast a power cut."""
    if os.name != "posix" and path.is_dir():  # Windows cannot open a folder, and has no need to
        return
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (error.errno in _CANNOT_SYNC and path.is_dir()):
            raise
    finally:
        os.close(descriptor)
