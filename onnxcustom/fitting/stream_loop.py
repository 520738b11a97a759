"""The loop over batches that an iterable has already cut."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np

from onnxcustom.data.rows import Arrays, Rows, generalise
from onnxcustom.data.stream import Stream
from onnxcustom.fitting.loop import Loop
from onnxcustom.fitting.run import Run
from onnxcustom.fitting.sessions import Engine
from onnxcustom.step.graph import APPLY
from onnxcustom.step.settings import Settings


class StreamLoop(Loop):
    """Takes one step on each batch of a stream, in the order that they come."""

    def __init__(
        self,
        run: Run,
        engine: Engine,
        settings: Settings,
        stream: Stream,
        validation: Rows | Stream | None,
    ) -> None:
        self._stream, self._batch = stream, stream.read(stream.peek())
        super().__init__(run, engine, settings, self._batch, validation)
        self.batches_per_epoch = stream.length or 1
        self._worst_loss = -math.inf

    def _stacks(self, *, singly: bool) -> Iterator[Arrays]:
        accumulate = self.settings.accumulate
        for number, (rows, following) in enumerate(pairwise(chain(self._stream, [None])), 1):
            assert rows is not None
            self._suit(rows)
            self._batch = rows
            (stack,) = self.stepper.prepared(rows).batches(len(rows), 1, None)
            if accumulate > 1:
                stack[APPLY] = np.array([number % accumulate == 0 or following is None])
            yield stack
        self.batches_per_epoch = number

    def _suit(self, rows: Rows) -> None:
        """Compile again when a size is first seen to vary. From then on it is symbolic."""
        fields = generalise(self._start.fields, rows.fields)
        if fields != self._start.fields:
            run = replace(self._start, fields=fields)
            stepper = self.engine.stepper(run, self.settings, rows)
            stepper.write(self.stepper.read())
            self._start, self.stepper = run, stepper

    def _step(self, batches: Arrays) -> dict[str, float]:
        summary = super()._step(batches)
        # The stream may not be read again, so divergence is judged on its worst batch.
        if summary["first loss"] > self._worst_loss:
            self._worst_loss, self._given = summary["first loss"], self._batch
        return summary
