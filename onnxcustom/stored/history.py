"""The history of a checkpointed run, of which each part is written a bounded number of times.

An epoch's file holds only the latest records. The earlier ones are in files of `BLOCK` epochs,
which are written once, and before any file that counts on them.
"""

from __future__ import annotations

import math
import warnings
from pathlib import Path

from onnxcustom.fitting.run import Record
from onnxcustom.messages import few
from onnxcustom.stored import archive
from onnxcustom.stored.schema import conforms

BLOCK = 50


class History:
    """The files of a folder that hold the earlier records."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.sealed = 0
        """How many records are known to be in those files."""

    def _file(self, start: int) -> Path:
        return self._folder / f"history-{start + BLOCK:06d}.checkpoint"

    def seal(self, records: list[Record]) -> list[Record]:
        """Write whole blocks of the records that follow the sealed ones. Return the rest."""
        count = (len(records) - 1) // BLOCK * BLOCK
        for start in range(0, count, BLOCK):
            archive.write(self._file(self.sealed), records[start : start + BLOCK])
            self.sealed += BLOCK
        return records[count:]

    def read(self, count: int) -> list[Record]:
        """Read the first `count` records. No weights are given up because some are lost."""
        records: list[Record] = []
        lost = []
        for start in range(0, count, BLOCK):
            if (block := self._block(start)) is None:
                block = [{"epoch": start + i + 1, "loss": math.nan} for i in range(BLOCK)]
                lost.append(start)
            records += block
        if lost:
            warnings.warn(
                f"{few(self._file(start).name for start in lost)} in {self._folder} are missing or "
                "damaged, so history_ has NaN for the loss of those epochs. The weights are whole.",
                stacklevel=2,
            )
        self.sealed = min(lost, default=count)
        return records

    def _block(self, start: int) -> list[Record] | None:
        if not (path := self._file(start)).exists():
            return None
        try:
            block: list[Record] = archive.read(path)
        except archive.Damaged:
            return None
        is_whole = conforms(block, list[dict[str, float]]) and len(block) == BLOCK
        return block if is_whole and all("loss" in record for record in block) else None
