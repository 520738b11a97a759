"""Picking one of a row's tokens, such as the start or the end of the answer to a question."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from onnxcustom.analysis.logits import find_scores
from onnxcustom.analysis.scores import layer_width
from onnxcustom.data.arrays import as_numbers, check_cast, check_length
from onnxcustom.data.labels import IGNORED
from onnxcustom.data.rows import Rows, input_key, target_key
from onnxcustom.graph import Value, op
from onnxcustom.graph.builder import constant
from onnxcustom.graph.tensors import mask
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.tasks.base import Task
from onnxcustom.training import LogLoss

_OUTPUTS = ("start_logits", "end_logits")
_MASKS = ("attention_mask", "input_mask")
_HIDDEN = -1e9
IN_TEXT = target_key("in_text")
"""The column that marks the rows to learn from. It is there only if some are left out."""


def picks_position(network: Network, name: str) -> bool:
    """Tell whether a tensor has one score for each token, however many a row has."""
    scores = find_scores(network.tensor(name))
    if scores.link is not None or (z := network.by_row(scores.logits, name)).rank != 2:
        return False
    is_by_token = not isinstance(z.shape[1], int) and layer_width(scores.logits) in (1, 2)
    return name in _OUTPUTS or (is_by_token and _mask_of(network) is not None)


def _mask_of(network: Network) -> str | None:
    keys = (key for key in map(input_key, _MASKS) if key in network.data)
    return next((key for key in keys if network.data[key].rank == 2), None)


def read_positions(y: Any) -> np.ndarray:
    positions = np.asarray(as_numbers(y, "y"))
    if positions.shape[1:] not in ((), (1,)):
        raise ValueError(f"y has the shape {positions.shape}, but there is one position in a row.")
    check_cast(positions, np.dtype(np.int64), "y")
    if ((positions < 0) & (positions != IGNORED)).any():
        raise ValueError(f"y has a negative position. To leave a row out, give it {IGNORED}.")
    return positions.ravel().astype(np.int64)


@dataclass(frozen=True, eq=False)
class Positions(Task):
    """A softmax over a row's own tokens. A position beyond them is ignored, as in transformers."""

    attention_mask: str | None = None
    """The key of that column, if the model has one."""

    default_loss = "log_loss"

    def with_loss(self, loss: Any) -> Self:
        task = super().with_loss(loss)
        if type(task.loss) is not LogLoss or task.loss.label_smoothing:
            raise ValueError(f"positions take the plain log loss, not {task.loss!r}.")
        return task

    def fitted(self, network: Network, y: Any, classes: Any) -> Self:
        return replace(self, attention_mask=_mask_of(network))

    def are_tokens(self, rows: Rows) -> np.ndarray:
        """Mark the positions that are no padding. Without a mask, a model sees them all."""
        if self.attention_mask is not None:
            return np.asarray(rows.columns[self.attention_mask][:]) > 0
        inputs = (column for key, column in rows.columns.items() if key.startswith(input_key("")))
        return np.ones(next(column.shape[:2] for column in inputs if column.ndim > 1), bool)

    def encode(self, y: Any, rows: Rows) -> dict[str, Any]:
        check_length(y, len(rows), "y")
        are_tokens = self.are_tokens(rows)
        inside = y.clip(0, are_tokens.shape[1] - 1)
        is_in_text = (inside == y) & are_tokens[np.arange(len(y)), inside]
        if is_in_text.all():
            return {target_key(): y}
        return {target_key(): y * is_in_text, IN_TEXT: is_in_text.astype(np.int64)}

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        z = network.by_row(find_scores(network.tensor(self.output)).logits, self.output)
        scores = z
        if self.attention_mask is not None:
            scores = op.Where(network.data[self.attention_mask] > 0, z, constant(_HIDDEN, z.dtype))
        chosen = op.GatherElements(
            op.LogSoftmax(scores), op.Unsqueeze(data[target_key()], [1]), axis=1
        )
        counted = mask(data[IN_TEXT] > 0, z) if IN_TEXT in data else None
        return {self.output: Term(z, -op.Squeeze(chosen, [1]), mask=counted)}
