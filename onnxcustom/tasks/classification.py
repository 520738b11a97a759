"""Training a model's logits on class labels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from onnxcustom.analysis.logits import Scores, find_scores, from_probabilities
from onnxcustom.analysis.outputs import feature_axis
from onnxcustom.analysis.scores import are_distances, layer_width
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data import class_weights, labels
from onnxcustom.data.arrays import require_target
from onnxcustom.data.batches import Batches
from onnxcustom.data.classes import classes_of, named_classes
from onnxcustom.data.deferred import as_type
from onnxcustom.data.nested import as_rows, is_nested, is_uneven
from onnxcustom.data.rows import Arrays, Rows, target_key
from onnxcustom.data.soft import SoftLabels, read_soft, refuse_unsorted
from onnxcustom.data.tag_sets import TagSets, are_sets, read_tag_sets
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import Value, op
from onnxcustom.graph.builder import nodes_of
from onnxcustom.graph.tensors import assume, cast, mask, mean, reshape, softplus, total, transpose
from onnxcustom.graph.types import Symbol, Type
from onnxcustom.models.configuring import MULTILABEL, SINGLE_LABEL, describe_scores, is_served
from onnxcustom.models.recipe import LastLayer
from onnxcustom.processors.reader import Reader
from onnxcustom.processors.text.reader import TextProcessor
from onnxcustom.processors.text.tagging import (
    Tags,
    WordProcessor,
    by_word,
    in_one_column,
    read_tags,
)
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.step.reducer import Reducer
from onnxcustom.tasks.accuracy import hits
from onnxcustom.tasks.base import Predictor, Task
from onnxcustom.training import BaseLearningLoss, LogLoss, Poisson
from onnxcustom.training.losses import one_hot, two_columns

_CANNOT_IGNORE = (
    "y has ignored labels or padding, so the loss must give one value for each token or pixel"
)


@dataclass(frozen=True, eq=False)
class Classification(Task):
    classes: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The class of each of the model's columns."""
    multilabel: bool = False
    per_item: bool = False
    """Whether there is a label for each token or pixel of a row."""
    axis: int = -1
    """The axis of the output along which the classes lie."""
    log: bool = False
    """Whether the output holds probabilities that have no logits behind them."""
    has_tag_sets: bool = False
    """Whether a multilabel y lists the tags of each row, so that `classes` are those."""

    default_loss = "log_loss"
    on_demand = ("log_probabilities",)

    def with_loss(self, loss: Any) -> Self:
        if isinstance((task := super().with_loss(loss)).loss, Poisson):
            raise ValueError("the Poisson loss is for counts. Use it with OnnxRegressor.")
        return task

    def read_target(self, X: Any, y: Any) -> Any:
        require_target("OnnxClassifier", y)
        chooses_one = len(self.classes) > 0 and not (self.per_item or self.multilabel)
        may_be_tags = self.has_tag_sets or not len(self.classes)
        if may_be_tags and (tags := read_tag_sets(X, y, is_expected=self.has_tag_sets)):
            return tags
        return (
            read_soft(y, may_be_certain=chooses_one)
            or read_tags(X, y, is_tagger=self.per_item)
            or labels.read_labels(y)
        )

    def classes_in(self, first: Any, targets: Iterable[Any], reducer: Reducer) -> Any:
        if first is None or read_soft(first):  # soft labels have a column for each class
            return None
        own = labels.union(filter(len, map(_classes_in, targets)))
        return labels.union(reducer.gather(own))

    def has_positions(self, X: Any, y: Any, sizes: tuple[Any, ...]) -> bool:
        return not isinstance(y, SoftLabels | TagSets) and super().has_positions(X, y, sizes)

    def last_layer(self, y: Any, classes: Any, rank: int) -> LastLayer:
        if isinstance(y, TagSets):
            return LastLayer(len(tags := y.classes(classes)), "multilabel", tags)
        if isinstance(y, Tags):
            y, rank = y.labels, 3
        y = y.classes if isinstance(y, SoftLabels) else y
        if rank == 2 and labels.is_multilabel(y):
            return LastLayer(y.shape[-1], "multilabel")
        seen = labels.seen_classes(y.ravel() if rank == 2 else y, classes)
        if len(seen) == 2:
            return LastLayer(1, "sigmoid", seen)
        return LastLayer(len(seen), "softmax", seen)

    def fitted(self, network: Network, y: Any, classes: Any) -> Self:
        output = network.only_output(distinct_scores(network, self.output))
        refuse_distances(network, output)
        task = replace(self, output=output, log=_holds_probabilities(network, output))
        if isinstance(y, SoftLabels):
            return task._for_soft_labels(network, y, classes)
        if isinstance(y, TagSets):
            return task._for_tag_sets(network, y, classes)
        if isinstance(y, Tags):
            task, y = replace(task, per_item=True), y.labels
            if task.scores(network).logits.rank != 3:
                raise ValueError(
                    f"y has a label for each word, but the model's {output!r} has no scores for "
                    f"each token. {_advise_on_tokens(network)}"
                )
        elif (axis := task._axis_of_items(network, y)) is not None:
            task = replace(task, per_item=True, axis=axis)
        scores = task.scores(network)
        row = network.row_shape(scores.logits)
        if len(row) > 1 and not task.per_item:
            raise _unpooled(output, row, y)
        count = row[-1]
        if not task.per_item and labels.is_multilabel(y):
            if scores.link == "softmax":
                raise ValueError(
                    f"y has {y.shape[1]} columns, but the model's classes exclude one another. "
                    "Pass one label for each row, such as y.argmax(axis=1)."
                )
            if y.shape[1] != count:
                task._refuse_positions(network, count, np.arange(y.shape[1]), None)
            return replace(task, multilabel=True, classes=np.arange(count))
        is_column = y.ndim == 2 and y.shape[1] == 1 and not task.per_item
        seen = labels.seen_classes(y[:, 0] if is_column else y, classes)
        task._refuse_positions(network, count, seen, classes)
        if classes is None:
            labels.warn_of_ignored_rows(seen)
        return replace(task, classes=classes_of(network.bundle, max(count, 2), seen, classes))

    def _for_soft_labels(self, network: Network, y: SoftLabels, declared: Any) -> Self:
        row = network.row_shape(self.scores(network).logits)
        if len(row) > 1:
            raise _unpooled(self.output, row, y.probabilities)
        seen = labels.seen_classes(y.classes, declared)
        if y.names is None and declared is not None:
            refuse_unsorted(declared)
        elif y.names is None:
            named = named_classes(network.bundle)
            seen = seen if named is None else np.sort(named)
        self._refuse_positions(network, row[-1], seen, declared)
        return replace(self, classes=classes_of(network.bundle, max(row[-1], 2), seen, declared))

    def _for_tag_sets(self, network: Network, y: TagSets, declared: Any) -> Self:
        scores, bundle, seen = self.scores(network), network.bundle, y.classes(declared)
        if len(row := network.row_shape(scores.logits)) > 1:
            raise _unpooled(self.output, row, y)
        if scores.link == "softmax":
            raise ValueError(
                "y has several tags for a row, but the model's classes exclude one another. Give "
                "it a new last layer with Head."
            )
        self._refuse_positions(network, row[-1], seen, declared)
        if tags := bundle.head.get("labels"):  # which its graph does not list
            bundle = replace(bundle, classes=np.array(tags))
        classes = classes_of(bundle, row[-1], seen, declared)
        return replace(self, multilabel=True, has_tag_sets=True, classes=classes)

    def _refuse_positions(
        self, network: Network, count: int, seen: np.ndarray, declared: Any
    ) -> None:
        """Raise if the `count` columns are positions, at each of which the last layer is applied.

        They may be the classes all the same, as the choices of a question are. But the model has
        to say so with a softmax, or the user with ``classes``, or y by having every one of them.
        """
        scores = find_scores(network.tensor(self.output))
        width = layer_width(scores.logits)
        if width is None or width == count or scores.link == "softmax":
            return
        row = network.row_shape(network.by_row(scores.logits, self.output))
        is_meant = len(seen) == count and (declared is not None or len(row) == 1)
        if (width < count or width in row) and not is_meant:
            raise ValueError(
                f"the model's {self.output!r} has {width} score(s) at each position, in rows of "
                f"shape {row}, and those positions are no classes. Pool them with "
                "Head(pooling=...), or give y a label for each. If y does pick a position, pass "
                f"classes=range({count})."
            )

    def _axis_of_items(self, network: Network, y: np.ndarray) -> int | None:
        """Find the axis of the classes, if y has a label for each position of the output."""
        scores = find_scores(network.tensor(self.output))
        row = network.row_shape(network.by_row(scores.logits, self.output))
        if y.ndim != len(row) or y.ndim == 1:
            return None
        first, last = row[1:] == y.shape[1:], row[:-1] == y.shape[1:]
        if sum(n != 1 for n in row) < 2:  # one logit for each position, or else no positions
            return -1 if last and row[-1] == 1 and math.prod(y.shape[1:]) > 1 else None
        if scores.axis is not None:
            return 1 if scores.axis % (len(row) + 1) == 1 else -1
        return 1 if first and (not last or feature_axis(scores.logits) == 1) else -1

    def read(self, reader: Reader, X: Any, y: Any = None) -> Rows:
        is_tagger = self.per_item or isinstance(y, Tags)
        return reader.read(X, WordProcessor if is_tagger else TextProcessor)

    def encode(self, y: Any, rows: Rows) -> dict[str, Any]:
        if isinstance(y, TagSets):
            return {target_key(): y.indicators(self.classes)}
        if isinstance(y, SoftLabels | Tags):
            is_soft = isinstance(y, SoftLabels)
            if self.multilabel or self.per_item == is_soft:
                kind = "the probability of each class" if is_soft else "a label for each word"
                raise ValueError(f"y has {kind}, but the model was fitted to another kind of y.")
        if isinstance(y, SoftLabels):
            return {target_key(): y.for_columns(self.classes)}
        if isinstance(y, Tags):
            return {target_key(): y.by_row(labels.to_columns(y.labels, self.classes))}
        if not self.multilabel:
            y = labels.dense(y) if self.per_item else labels.one_per_row(y)
            return {target_key(): labels.to_columns(y, self.classes)}
        if y.shape[1:] != self.classes.shape:
            raise ValueError(
                f"y has the shape {y.shape}, but the model scores {len(self.classes)} labels."
            )
        labels.check_indicators(y)
        if self.has_tag_sets:  # a matrix has the columns of predict_proba
            y = y[:, np.argsort(np.argsort(self.classes))]
        return {target_key(): y.astype(np.int64) if sparse.issparse(y) else as_type(y, np.int64)}

    def class_weights(
        self, rule: Any, targets: Arrays, weights: np.ndarray | None, reducer: Reducer
    ) -> np.ndarray:
        if (y := targets.get(target_key())) is None:
            raise ValueError("class_weight cannot be combined with y=None. Use sample_weight.")
        if self.multilabel or y.dtype.kind == "f":
            kind = "multilabel y" if self.multilabel else "soft labels"
            raise ValueError(f"class_weight cannot be combined with {kind}. Use sample_weight.")
        if isinstance(rule, dict):
            return class_weights.from_dict(rule, self.classes)
        own = class_weights.totals(y, weights, len(self.classes))
        return class_weights.from_totals(rule, np.sum(reducer.gather(own), 0), self.classes)

    def strata(self, rows: Rows) -> np.ndarray | None:
        y = rows.columns.get(target_key())
        return y[:] if y is not None and y.ndim == 1 else None

    def baseline(self, bundle: Bundle, sample: Rows) -> tuple[float, float] | None:
        odds = 2 if self.multilabel else max(len(self.classes), 2)
        return (math.log(odds), 1.0) if isinstance(self.loss, LogLoss) else None

    @property
    def column_classes(self) -> np.ndarray:
        return self.classes

    def reordered(self, classes: Any) -> Self:
        ours = self.classes.tolist()
        if not isinstance(classes, list) or sorted(map(repr, ours)) != sorted(map(repr, classes)):
            return self
        return replace(self, classes=np.array(classes, self.classes.dtype))

    def described_in(self, bundle: Bundle) -> Bundle:
        problem = MULTILABEL if self.multilabel else SINGLE_LABEL
        is_named = self.has_tag_sets or not self.multilabel
        bundle = replace(bundle, classes=self.classes if is_named else None)
        if not is_served(bundle, self.output):
            return bundle
        return describe_scores(bundle, problem, self.classes.tolist(), per_item=self.per_item)

    def predict(self, reader: Reader, X: Any, run: Callable[[Rows], Arrays]) -> Arrays:
        if not self.per_item:
            return super().predict(reader, X, run)
        return by_word(reader.get(WordProcessor), X, lambda tokens: run(reader.read(tokens)))

    def score(self, model: Predictor, batches: Batches[Any]) -> float:
        """Compute the accuracy."""
        right, total = np.sum([self._hits(model, *batch) for batch in batches], axis=0)
        if not total:
            raise ValueError("there is nothing to score: no label has any weight.")
        return float(right / total)

    def _hits(self, model: Predictor, X: Any, y: Any, sample_weight: Any) -> tuple[float, float]:
        if isinstance(y := self.read_target(X, y), SoftLabels):
            y = self.classes[y.for_columns(self.classes).argmax(axis=1)]
        elif isinstance(y, TagSets):
            y = y.indicators(np.sort(self.classes))
        return hits(self, model.outputs(X, "decisions")["decisions"], y, sample_weight)

    def converted(self, predictions: Mapping[str, Value]) -> dict[str, Value]:
        label = cast(predictions["decisions"], np.int64)
        if not self.multilabel:
            are_words = self.classes.dtype.kind in "OU"
            label = op.Gather(self.classes.astype(object if are_words else np.int64), label)
        else:
            label = self._sorted(label)
        return {"label": label, "probabilities": predictions["probabilities"]}

    def labels_of(self, decisions: np.ndarray) -> np.ndarray:
        """Turn the prediction called "decisions" into labels, or a 0 or 1 for each sorted class."""
        if self.multilabel:
            return decisions[:, np.argsort(self.classes)].astype(int)
        return self.classes[decisions]

    def scores(self, network: Network) -> Scores:
        """Build the output's scores, with the rows first and the classes last."""
        value = network.tensor(self.output)
        scores = from_probabilities(value) if self.log else find_scores(value)

        def arranged(x: Value) -> Value:
            x = network.by_row(x, self.output)
            if self.axis == 1:
                return transpose(x, [0, *range(2, x.rank), 1])
            sizes = [n for n in x.shape[1:] if n != 1]
            if self.per_item or len(sizes) > 1 or x.rank == 2:
                return x
            if sizes and not isinstance(sizes[0], int):
                raise ValueError(
                    f"the model's {self.output!r} has the shape {x.shape}: a score at each "
                    "position, and none for a whole row. Pool the positions with Head(model, "
                    "pooling='mean'), or give y a label for each."
                )
            return assume(reshape(x, -1, *sizes or [1]), (x.shape[0], *(sizes or [1])))  # type: ignore[arg-type]

        own = None if scores.probabilities is None else arranged(scores.probabilities)
        return replace(scores, logits=arranged(scores.logits), probabilities=own)

    def predictions(self, network: Network) -> dict[str, Value]:
        """Build the logits, the probabilities of the sorted classes, and the chosen column."""
        scores = self.scores(network)
        z, own = scores.logits, scores.probabilities
        if self.multilabel:
            probabilities = op.Sigmoid(z)
        elif z.shape[-1] == 1:
            both = op.Concat(op.Sigmoid(-z), op.Sigmoid(z), axis=-1)
            probabilities = own if own is not None and own.shape[-1] == 2 else both
        elif own is not None and own.shape == z.shape:
            probabilities = own
        else:
            probabilities = op.Softmax(-softplus(-z) if scores.link == "sigmoid" else z)
        probabilities = self._sorted(probabilities)
        if self.multilabel:
            decisions = z > 0
        elif z.shape[-1] == 1:
            decisions = cast(op.Squeeze(z, [-1]) > 0, np.int64)
        else:
            decisions = op.ArgMax(z, axis=-1, keepdims=0)
        return {"logits": z, "probabilities": probabilities, "decisions": decisions}

    def log_probabilities(self, network: Network) -> dict[str, Value]:
        """Build the log probabilities from the logits, where probabilities round to 0 or 1."""
        scores = self.scores(network)
        z, own = scores.logits, scores.probabilities
        if not self.multilabel and own is not None and _is_clipped(network.tensor(self.output)):
            return {"log_probabilities": op.Log(self.predictions(network)["probabilities"])}
        if self.multilabel:
            logs = -softplus(-z)
        elif z.shape[-1] == 1:
            logs = -softplus(op.Concat(z, -z, axis=-1))
        else:
            logs = op.LogSoftmax(-softplus(-z) if scores.link == "sigmoid" else z)
        return {"log_probabilities": self._sorted(logs)}

    def _sorted(self, by_column: Value) -> Value:
        """Put the last axis in the order of the sorted classes."""
        order = np.argsort(self.classes)
        return op.Gather(by_column, order, axis=-1) if (np.diff(order) != 1).any() else by_column

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        scores, target = self.scores(network), data[target_key()]
        z = scores.logits
        if target.type.is_float:
            return {self.output: Term(z, _soft_loss(self.loss, scores, cast(target, z.dtype)))}
        target = network.fitting(
            target, z, z.shape if self.multilabel else z.shape[:-1], self.output
        )

        def losses(z: Value, target: Value) -> Value:
            if scores.link == "sigmoid" and z.shape[-1] != 1 and not self.multilabel:
                target = cast(one_hot(target, z), np.int64)  # one class against the rest, for each
            return label_loss(
                self.loss, op.Unsqueeze(z, [-1]) if target.rank == z.rank else z, target
            )

        term = item_term(losses, z, target) if self.per_item else Term(z, losses(z, target))
        return {self.output: term}


def _classes_in(y: Any) -> np.ndarray:
    """Return the sorted labels of one batch. One in which no row has a tag has none."""
    if is_uneven(y) or are_sets(y):
        if not any(map(len, rows := as_rows(y))):
            return np.empty(0)
        y = in_one_column(rows)
    elif is_nested(y) and not len(as_rows(y)[0]):
        return np.empty(0)
    return labels.seen_classes(labels.read_labels(y), None)


def distinct_scores(network: Network, chosen: Any = None) -> list[str]:
    """Name the float outputs, with one for all those that have the same logits."""
    return list(
        {find_scores(network.tensor(k)).logits: k for k in network.outputs(chosen)}.values()
    )


def item_term(losses: Callable[[Value, Value], Value], z: Value, target: Value) -> Term:
    """Make the term for a label at each token or pixel, where a negative one is ignored.

    Only a loss for each of those can leave some out. Any other would learn class 0 there.
    """
    found = losses(z, op.Max(target, 0))
    if _is_by_item(found, z) and not _is_by_class(losses, z):
        return Term(z, found, mask=mask(target >= 0, z))
    return Term(z, losses(z, Network.all_labelled(target, _CANNOT_IGNORE)))


def _is_by_item(losses: Value, z: Value) -> bool:
    """Tell whether losses begin with the axes of the rows and positions, as far as is known."""
    items = z.shape[:-1]
    return losses.rank >= len(items) and all(
        found == wanted or not (isinstance(found, int) or found in z.shape)
        for found, wanted in zip(losses.shape, items)
    )


def _is_by_class(losses: Callable[[Value, Value], Value], z: Value) -> bool:
    """Tell whether an axis of the losses holds the classes, which are as many as the positions."""
    rows, *positions, count = z.shape
    if count not in positions:
        return False
    items = (rows, *(Symbol.fresh() for _ in positions))
    free = Value(z.type.with_shape((*items, count)))
    try:
        return not _is_by_item(losses(free, Value(Type(np.dtype(np.int64), items))), free)
    except (TypeError, ValueError):  # the loss is written for its fixed positions
        return False


def _is_clipped(output: Value) -> bool:
    """Tell whether probabilities are clipped scores, as with the modified Huber loss."""
    scores = find_scores(output)
    return any(node.op_type == "Clip" for node in nodes_of([output], stop={scores.logits}))


def label_loss(loss: BaseLearningLoss, logits: Value, target: Value) -> Value:
    """Apply a loss to class numbers. One that is not made for those gets them one-hot."""
    if loss.takes_labels:
        return loss.loss(logits, target)
    logits = two_columns(logits)
    return loss.loss(logits, one_hot(target, logits))


def _soft_loss(loss: BaseLearningLoss, scores: Scores, shares: Value) -> Value:
    """Build the log loss that is expected if the label is drawn by these probabilities."""
    z = scores.logits
    if not loss.takes_labels:
        return loss.loss(two_columns(z), shares)
    if type(loss) is not LogLoss:
        raise ValueError(f"{loss!r} needs one label for each row. Soft labels take the log loss.")
    if z.shape[-1] == 1:
        return loss.loss(z, op.Gather(shares, 1, axis=-1))
    if scores.link == "sigmoid":
        return loss.loss(op.Unsqueeze(z, [-1]), shares)
    log_p, smoothing = op.LogSoftmax(z), loss.label_smoothing
    return -(1 - smoothing) * total(log_p * shares, [-1]) - smoothing * mean(log_p, [-1])


def _unpooled(output: str, row: tuple[int, ...], y: Any) -> ValueError:
    return ValueError(
        f"the model's {output!r} has the shape {(y.shape[0], *row)}, and y has {y.shape}. "
        "Give a label for each position, or pool the positions with Head(pooling=...)."
    )


def refuse_distances(network: Network, output: str) -> None:
    scores = find_scores(network.tensor(output))
    if scores.link is None and are_distances(scores.logits, network.graph.outputs.values()):
        raise UnsupportedModelError(
            f"the model's {output!r} holds distances, of which the least is the best, so they are "
            "no logits. To learn classes from them, use Head(model)."
        )


def _advise_on_tokens(network: Network) -> str:
    """Say how to get scores for each token from a model that gives them for each row."""
    if (head := network.bundle.head) and head["settings"]["pooling"] is not None:
        return "Use Head(model) without pooling."
    types = ((name, x.type) for name, x in network.graph.tensors.items())
    names = [name for name, known in types if known.is_float and len(known.shape or ()) == 3]
    return (
        "The model pools them itself. Put the head on the tokens' vectors, as in "
        f"Head(model, output={repr(names[-1]) if names else '...'})."
    )


def _holds_probabilities(network: Network, output: str) -> bool:
    """Tell whether an output with no known ending is seen to hold rows of probabilities."""
    scores = find_scores(network.tensor(output))
    if scores.link is not None or scores.logits.made_by("Add", "Gemm", "MatMul", "Conv"):
        return False
    seen = network.sample.probe(network.by_row(scores.logits, output))
    return bool(seen.shape[-1] > 1 and seen.min() >= 0 and np.allclose(seen.sum(-1), 1, atol=1e-4))
