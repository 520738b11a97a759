"""The job of finding boxes: y as a column, the predictions, their score, and the full export."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.pictures import Preprocessor, Resizing, make_resizing, read_resizing
from onnxcustom.compiler.pipeline import Target
from onnxcustom.compiler.program import Program
from onnxcustom.data.batches import Batches
from onnxcustom.data.boxes import Boxes, clipped, read_boxes
from onnxcustom.data.columns import Padded
from onnxcustom.data.rows import Arrays, Rows, target_key
from onnxcustom.frontend.pictures import MOVES, resizing_of
from onnxcustom.graph import Function, Value, placeholder
from onnxcustom.messages import few
from onnxcustom.models.images import with_images
from onnxcustom.models.recipe import Problem, bundle_of, with_innermost
from onnxcustom.processors.images import sizes_of
from onnxcustom.processors.reader import Reader
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.step.parameters import is_auto
from onnxcustom.step.reducer import Reducer
from onnxcustom.stored.pickling import NOT_STORED
from onnxcustom.tasks.base import Predictor, Task
from onnxcustom.tasks.detection import loss, selection
from onnxcustom.tasks.detection.average_precision import mean_average_precision
from onnxcustom.tasks.detection.classes import choose_classes
from onnxcustom.tasks.detection.full import with_final_boxes
from onnxcustom.tasks.detection.head import CENTRES, Cells, Layout
from onnxcustom.tasks.detection.preparing import RawHead
from onnxcustom.training.base import check_number

AUGMENT = ("scale", "shift", "colour")
USUAL_SIZE = 640, 640
SCORED_CONFIDENCE = 0.001
DETECTIONS = "detections"
_CHUNK = 16
"""Pictures whose scores for every cell are held at once."""


@dataclass(frozen=True, eq=False)
class Detection(Task):
    classes: Any = None
    """The class of each column."""
    layout: Any = None
    resizing: Any = None
    confidence: float = field(default=0.25, metadata=NOT_STORED)
    iou: float = field(default=0.7, metadata=NOT_STORED)

    moves_targets = True
    job = "detection"

    def configured(self, params: Mapping[str, Any]) -> Self:
        for name in ("confidence", "iou"):
            check_number(name, params[name], "[0, 1]")
        if params["output"] is not None:
            raise ValueError("a detector's head is found in its graph. Leave out output.")
        task = replace(self, confidence=float(params["confidence"]), iou=float(params["iou"]))
        return task.with_loss(params["loss"])

    def with_loss(self, loss: Any) -> Self:
        if not is_auto(loss):
            raise ValueError("a detector has losses of its own. Leave loss at 'auto'.")
        return self

    def read_target(self, X: Any, y: Any) -> Any:
        return None if y is None else read_boxes(y)

    def classes_in(self, first: Any, targets: Iterable[Any], reducer: Reducer) -> Any:
        rows = (row for y in targets if y is not None for row in read_boxes(y))
        seen = {label for row in rows for label in row.labels.tolist()}
        return _Seen(sorted(set().union(*reducer.gather(seen))))

    def build(self, model: Any, problem: Problem, y: Any, classes: Any) -> Bundle:
        if model is None:
            raise ValueError("OnnxDetector needs a model: the ONNX export of a YOLO.")
        choose = partial(choose_classes, *_read_classes(y or [], classes))
        model = with_innermost(with_images(model, AUGMENT), lambda bare: RawHead(bare, choose))
        return bundle_of(model, replace(problem, usual_preprocessing=_usual_preprocessing))

    def fitted(self, network: Network, y: Any, classes: Any) -> Self:
        bundle, resizing = network.bundle, resizing_of(network.bundle)
        if resizing is None or resizing.mode == "free":
            raise ValueError('a detector needs pictures of one size. Pass resize="pad" to Images.')
        return replace(
            self,
            classes=bundle.classes,
            layout=bundle.config.detector,
            resizing=asdict(resizing),
        )

    @property
    def tensors(self) -> list[str]:
        return Layout.of(self.layout).tensors

    @property
    def _resizing(self) -> Resizing:
        resizing = read_resizing(self.resizing)
        assert resizing is not None
        return resizing

    def encode(self, y: Any, rows: Rows) -> dict[str, Any]:
        if y is None:
            return {}
        resizing, columns = self._resizing, {x: i for i, x in enumerate(self.classes.tolist())}
        sizes, encoded = sizes_of(rows, resizing), []
        for number, (row, size) in enumerate(zip(clipped(y, sizes), sizes)):
            if unknown := sorted(set(row.labels.tolist()) - columns.keys()):
                raise ValueError(
                    f"row {number} of y has the labels {few(unknown)}, which are not among the "
                    f"detector's classes {few(self.classes)}. List all in the first classes=."
                )
            scale, offset = (np.tile(pair[::-1], 2) for pair in resizing.locate(*size))
            own = [columns[label] for label in row.labels.tolist()]
            encoded.append(
                np.column_stack([row.boxes * scale + offset, own, row.crowd]).astype(np.float32)
            )
        return {target_key(): Padded(encoded, "boxes", multiple=8)}  # the padding has no area

    def has_loss(self, rows: Rows) -> bool:
        return target_key() in rows.columns

    def check(self, rows: Rows, batch_size: int) -> None:
        if not self.has_loss(rows):
            raise ValueError("fit needs y, with the boxes and the labels of each picture.")

    def _cells(self, network: Network) -> Cells:
        return Cells(Layout.of(self.layout), lambda k: network.by_row(network.tensor(k), k))

    def predictions(self, network: Network) -> dict[str, Value]:
        cells = self._cells(network)
        return {"corners": cells.corners, "scores": cells.scores}

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        moves = network.by_row(network.tensor(MOVES), MOVES) if network.bundle.augment else None
        cells, size = self._cells(network), self._resizing.size
        return loss.build_terms(
            cells, loss.read_truth(data[target_key()], cells.n_classes, moves, size)
        )

    def predict(self, reader: Reader, X: Any, run: Callable[[Rows], Arrays]) -> Arrays:
        """Give a dict for each picture, with its size beside its boxes."""
        rows, program = self.read(reader, X), None
        found, sizes = np.empty(len(rows), object), sizes_of(rows, self._resizing)
        for part in np.split(np.arange(len(rows)), range(_CHUNK, len(rows), _CHUNK)):
            cells = run(rows.select(part))
            program = program or self._compile_selection(cells)
            for row, *chosen in zip(part, *program(cells).values()):
                found[row] = self._in_own_pixels(sizes[row], *chosen)
        return {DETECTIONS: found, "sizes": sizes}

    def _compile_selection(self, cells: Arrays) -> Program:
        inputs = {name: placeholder(x.dtype, ["rows", *x.shape[1:]]) for name, x in cells.items()}
        how = self.confidence, self.iou, self.layout["is_one_to_one"]
        chosen = selection.final(inputs["corners"], inputs["scores"], *how)
        return Program(Function(inputs, chosen._asdict()), Target())

    def _in_own_pixels(
        self, size: np.ndarray, boxes: np.ndarray, scores: np.ndarray, columns: np.ndarray
    ) -> Arrays:
        scale, offset = (np.tile(pair[::-1], 2) for pair in self._resizing.locate(*size))
        boxes = ((boxes - offset) / scale).clip(0, np.tile(size[::-1], 2)).astype(np.float32)
        boxes[:, 2:] = np.maximum(boxes[:, :2], boxes[:, 2:])
        kept = scores > 0
        return {"boxes": boxes[kept], "labels": self.classes[columns[kept]], "scores": scores[kept]}

    def score(self, model: Predictor, batches: Batches[Any]) -> float:
        model.task = replace(model.task, confidence=SCORED_CONFIDENCE)
        truths, predictions = list[Boxes](), list[Any]()
        for X, y, sample_weight in batches:
            if sample_weight is not None:
                raise ValueError("the mAP has no weight for a picture. Leave out sample_weight.")
            found = model.outputs(X)
            truths += clipped(read_boxes(y), found["sizes"])
            predictions += list(found[DETECTIONS])
        return mean_average_precision(truths, predictions)

    def described_in(self, bundle: Bundle) -> Bundle:
        config, labels, numbers = bundle.config, self.classes.tolist(), None
        if not isinstance(labels[0], str):  # numbers of its own classes, which keep their names
            names = dict(zip(config.class_numbers or range(len(config.labels)), config.labels))
            numbers = None if labels == list(range(len(labels))) else labels
            labels = [names.get(number, str(number)) for number in labels]
        facts = {"names": labels, "class_numbers": numbers}
        facts |= {"labels": labels} if config.states("labels") else {}
        return replace(bundle.with_config(**facts, detector=None), classes=None)

    def in_full(self, bundle: Bundle, params: Mapping[str, Any]) -> Bundle:
        task = self.configured(params)
        how = task.classes, task.confidence, task.iou
        bundle = with_final_boxes(bundle, Layout.of(self.layout), self._resizing, *how)
        return bundle.with_config(detector=self.layout)


class _Seen(list[Any]):
    """The labels of all batches and processes, which no one has declared as the classes."""


def _read_classes(y: Sequence[Boxes], classes: Any) -> tuple[list[Any], Sequence[Any] | None]:
    """Return the labels that occur, and the classes if they are stated."""
    stated = y[0].classes if y else None
    if classes is not None and not isinstance(classes, _Seen):
        (row,) = read_boxes([{"boxes": None, "classes": classes}])
        stated, classes = row.classes, None
    return sorted({x for row in y for x in row.labels.tolist()}.union(classes or ())), stated


def _usual_preprocessing(bundle: Bundle) -> Preprocessor:
    """Letterbox as YOLOX does, whose head tells it from the others; or else as YOLOv5 does."""
    pad = partial(make_resizing, "pad", USUAL_SIZE, filter="linear")
    if Layout.of(bundle.config.detector).kind == CENTRES:
        return Preprocessor(pad(placement="corner", rounding="max_height"), 0, 1 / 255, is_bgr=True)
    return Preprocessor(pad(rounding="ultralytics"), 0, 1)
