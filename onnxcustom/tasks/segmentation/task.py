"""Training a model's scores for each pixel on masks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.pictures import Resizing, read_resizing
from onnxcustom.data.arrays import read_sample_weight, require_target
from onnxcustom.data.batches import Batches
from onnxcustom.data.columns import Deferred, Picks
from onnxcustom.data.rows import Arrays, Rows, target_key
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.pictures import MOVES, resizing_of
from onnxcustom.graph import Value
from onnxcustom.graph.tensors import cast
from onnxcustom.messages import few
from onnxcustom.models.recipe import Problem
from onnxcustom.processors.images import sizes_of
from onnxcustom.processors.masks import WHITE, Masks, Survey
from onnxcustom.processors.reader import Reader
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.step.reducer import Reducer
from onnxcustom.tasks.base import Predictor, Task
from onnxcustom.tasks.segmentation import geometry
from onnxcustom.tasks.segmentation import model as models
from onnxcustom.tasks.segmentation.classes import (
    Channels,
    find_own_channels,
    list_ignored,
    read_classes,
    read_ignore_index,
    with_classes,
)
from onnxcustom.tasks.segmentation.loss import build_losses
from onnxcustom.training.base import check_number

_AT_ONCE = 8
"""Pictures whose logits, or whose masks to be scored, are held together."""
MASK, _LOGITS = "mask", "logits"


@dataclass(frozen=True, eq=False)
class Segmentation(Task):
    classes: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The value in the masks of each channel's class, in the type of the masks."""
    names: list[str] | None = None
    axis: int | None = 1
    """That of the classes in the `output`, which holds logits."""
    shape: tuple[int, ...] = ()
    """The classes, the height and the width of a picture's logits."""
    is_sigmoid: bool = False
    resizing: dict[str, Any] = field(default_factory=dict)
    ignore_index: tuple[int, ...] | None = None
    """The estimator's parameter. None stands for "auto": negative values and `usually_ignored`."""
    usually_ignored: tuple[int, ...] = ()
    dice: float = 1.0

    default_loss = "log_loss"
    moves_targets = True
    job = "segmentation"

    def configured(self, params: Mapping[str, Any]) -> Self:
        check_number("dice", params["dice"], "[0, inf)")
        ignored = read_ignore_index(params["ignore_index"])
        return replace(super().configured(params), ignore_index=ignored, dice=float(params["dice"]))

    def read_target(self, X: Any, y: Any) -> Masks:
        require_target("OnnxSegmenter", y)
        return Masks(y)

    def classes_in(self, first: Any, targets: Iterable[Any], reducer: Reducer) -> Survey:
        own = Survey.of_all(self.read_target(None, y).survey for y in targets)
        return Survey.of_all(reducer.gather(own))

    def build(self, model: Any, problem: Problem, y: Any, classes: Any) -> Bundle:
        declared = None if classes is None or isinstance(classes, Survey) else read_classes(classes)
        survey = _survey(y, classes)
        return models.build(model, problem, self.output, survey, declared, self.ignore_index)

    def fitted(self, network: Network, y: Any, classes: Any) -> Self:
        bundle, survey = network.bundle, _survey(y, classes)
        scores, resizing = (
            models.find_scores(bundle, network.graph, self.output),
            resizing_of(bundle),
        )
        assert resizing is not None and bundle.classes is not None
        values = bundle.classes.astype(survey.dtype)
        task = replace(
            self,
            output=scores.name,
            classes=values if np.array_equal(values, bundle.classes) else bundle.classes,
            names=find_own_channels(bundle, scores.width, is_reduced=False).names,
            axis=scores.axis,
            is_sigmoid=scores.is_sigmoid,
            resizing=asdict(resizing),
            usually_ignored=list_ignored(bundle, bundle.classes.tolist(), survey),
        )
        shape = network.row_shape(task.predictions(network)[_LOGITS])
        if not all(map(_covers, shape[1:], resizing.size)):
            raise UnsupportedModelError(
                f"the model's {scores.name!r} has {shape[1:]} scores for {resizing.size} pixels, "
                "which no stride explains, so it is not clear which pixels they are for. Export "
                "it with padded convolutions, or name the scores with output=."
            )
        return replace(task, shape=shape)

    @property
    def _resizing(self) -> Resizing:
        resizing = read_resizing(self.resizing)
        assert resizing is not None
        return resizing

    def read(self, reader: Reader, X: Any, y: Any = None) -> Rows:
        rows = reader.read(X)
        if y is not None and (resizing := resizing_of(reader.processors.bundle)):
            _check_count(len(rows), len(y))
            for row, size in enumerate(sizes_of(rows, resizing)):
                y.check_size(row, size)
        return rows

    def encode(self, y: Any, rows: Rows) -> dict[str, Any]:
        to_columns, resizing = self._look_up(y.survey), self._resizing

        def read(picks: Picks) -> list[np.ndarray]:
            numbers = np.arange(len(y))[picks]
            return [geometry.place_mask(to_columns(y[row]), resizing) for row in numbers]

        shape = len(y), *resizing.size
        return {target_key(): Deferred(read, shape, np.dtype(np.int32), files=y.files)}

    def _look_up(self, survey: Survey) -> Callable[[np.ndarray], np.ndarray]:
        """Make the function from these masks to their channels. Raise if a value has none."""
        channels = {int(value): i for i, value in enumerate(self.classes)}
        if (ignored := self.ignore_index) is None:
            ignored = (*self.usually_ignored, *(x for x in survey.places if x < 0))
            ignored = tuple(value for value in ignored if value not in channels)
        elif 0 in ignored and 0 in self.usually_ignored and WHITE not in channels:
            ignored = (*ignored, WHITE)  # as do_reduce_labels has it
        channels |= dict.fromkeys(ignored, geometry.NO_CLASS)
        values = sorted(survey.places)
        if strangers := [value for value in values if value not in channels]:
            raise ValueError(
                f"the mask {survey.places[strangers[0]]} has the value {strangers[0]}, but the "
                f"classes are {few(self.classes)}. List them all with classes= in the first call, "
                f"or leave it out with ignore_index={strangers[0]}."
            )
        table = np.array([channels[value] for value in values], np.int32)
        if values[0] < 0 or values[-1] > np.iinfo(np.uint16).max:
            return lambda mask: table[np.searchsorted(values, mask)]
        by_value = np.zeros(values[-1] + 1, np.int32)
        by_value[values] = table
        return lambda mask: by_value[mask.astype(np.uint16)]

    def predictions(self, network: Network) -> dict[str, Value]:
        z = network.by_row(network.tensor(self.output), self.output)
        return {_LOGITS: models.with_classes_first(z, self.axis)}

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        z = self.predictions(network)[_LOGITS]
        masks = cast(data[target_key()], np.float32)
        if network.bundle.augment:
            masks = geometry.move_masks(masks, network.by_row(network.tensor(MOVES), MOVES))
        losses, shares = build_losses(z, masks, self.loss, self.dice, is_sigmoid=self.is_sigmoid)
        return {self.output: Term(z, losses, mask=shares)}

    @property
    def column_classes(self) -> np.ndarray:
        return self.classes

    def described_in(self, bundle: Bundle) -> Bundle:
        channels = Channels(list(map(int, self.classes)), self.names)
        return with_classes(bundle, channels, self.shape[0])

    def in_full(self, bundle: Bundle, params: Mapping[str, Any]) -> Bundle:
        return models.with_mask(bundle, self.output, self.axis, self.shape, self.classes)

    def predict(self, reader: Reader, X: Any, run: Callable[[Rows], Arrays]) -> Arrays:
        """Predict the masks, each at its picture's own size, as an array of objects."""
        rows, resizing = self.read(reader, X), self._resizing
        sizes, masks = (
            sizes_of(rows, resizing).tolist(),
            np.empty(len(rows), object),
        )
        for start in range(0, len(rows), _AT_ONCE):
            numbers = np.arange(start, min(start + _AT_ONCE, len(rows)))
            for row, z in zip(numbers, run(rows.select(numbers))[_LOGITS]):
                masks[row] = self.classes[geometry.decide(z, tuple(sizes[row]), resizing)]
        return {MASK: masks}

    def score(self, model: Predictor, batches: Batches[Any]) -> float:
        """Compute the mean IoU of the classes that are in the masks or are predicted."""
        tally = partial(np.bincount, minlength=len(self.classes))
        order, ordered = np.argsort(self.classes), np.sort(self.classes)
        overlaps, areas = np.zeros((2, len(self.classes)))
        for X, y, sample_weight in batches:
            y = self.read_target(X, y)
            to_columns, weights = self._look_up(y.survey), read_sample_weight(sample_weight, len(y))
            for row, found in enumerate(_predict_in_parts(model, X, len(y))):
                y.check_size(row, found.shape)
                truth, weight = to_columns(y[row]), 1 if weights is None else float(weights[row])
                counts = truth != geometry.NO_CLASS
                truth, found = truth[counts], order[np.searchsorted(ordered, found[counts])]
                overlaps += weight * tally(truth[truth == found])
                areas += weight * (tally(truth) + tally(found))
        if not areas.any():
            raise ValueError("there is nothing to score: no pixel has a class and a weight.")
        return float(np.mean(overlaps[areas > 0] / (areas - overlaps)[areas > 0]))


def _survey(y: Masks, classes: Any) -> Survey:
    """Return what all the masks hold, if the first rows do not show that."""
    return classes if isinstance(classes, Survey) else y.survey


def _check_count(pictures: int, masks: int) -> None:
    if pictures != masks:
        raise ValueError(f"X has {pictures} pictures, but y has {masks} masks.")


def _predict_in_parts(model: Predictor, X: Any, count: int) -> Iterator[np.ndarray]:
    """Yield the `count` predicted masks, of which only a few are in memory at once."""
    if isinstance(X, Mapping) or not isinstance(X, Sized) or isinstance(X, str):
        parts = [X]
    else:
        _check_count(len(X), count)
        parts = [X[start : start + _AT_ONCE] for start in range(0, count, _AT_ONCE)]  # type: ignore[index]
    for part in parts:
        masks = model.outputs(part)[MASK]
        if len(parts) == 1:
            _check_count(len(masks), count)
        yield from masks


def _covers(cells: int, pixels: int) -> bool:
    """Tell whether so many scores span a side, at some stride."""
    strides = range(1, pixels + 1)
    return cells % pixels == 0 or any(cells in (pixels // n, -(-pixels // n)) for n in strides)
