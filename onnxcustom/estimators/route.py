"""The one route from an estimator's parameters, X and y to a trainer and its rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_random_state

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.arrays import check_length, read_sample_weight
from onnxcustom.data.batches import Batches, Stream
from onnxcustom.data.class_weights import of_labels
from onnxcustom.data.frames import column_names
from onnxcustom.data.moments import Moments, moments_of
from onnxcustom.data.rows import ORIGINS, WEIGHT, Rows
from onnxcustom.estimators import conflicts
from onnxcustom.estimators.batches import Batch, parts
from onnxcustom.estimators.scoring import scorer_of
from onnxcustom.fitting.run import Run
from onnxcustom.fitting.sessions import SessionCache
from onnxcustom.fitting.trainer import Trainer
from onnxcustom.models.configuring import describe_length
from onnxcustom.models.recipe import Problem
from onnxcustom.processors.reader import Processors, Reader
from onnxcustom.processors.table import as_matrix
from onnxcustom.processors.text.reader import TextProcessor
from onnxcustom.processors.text.tagging import aligned
from onnxcustom.processors.text.tokenizing import with_tokenizer
from onnxcustom.step.lengths import blaming_long_rows
from onnxcustom.step.network import Network
from onnxcustom.step.reducer import ALONE, Reducer
from onnxcustom.step.settings import Settings, check_per_call, model_snapshot, step_snapshot
from onnxcustom.tasks.base import Task

NO_WEIGHT = "every sample weight is zero, so there is nothing to learn from."


class Route:
    """One call that trains, or measures a loss. Making it checks the parameters.

    `circumstances` say how they are about to be used, for the table of conflicts.
    """

    def __init__(
        self,
        estimator: Any,
        params: dict[str, Any],
        *circumstances: str,
        resume: bool = True,
        reducer: Reducer = ALONE,
    ) -> None:
        self.estimator, self.params, self.reducer = estimator, params, reducer
        self.is_new = not (resume and estimator.__sklearn_is_fitted__())
        self._balance: np.ndarray | None = None
        """The weight of each class, by the call's first rows. Those for validation follow it."""
        check_per_call(params)
        if params["scoring"] is not None:
            scorer_of(estimator, params["scoring"])
        self._snapshot = step_snapshot(params)
        self._unfitted: Task = type(estimator).task(params["output"])
        self.task: Task = self._unfitted if self.is_new else self.trainer.run.task
        if not self.is_new and self.trainer.snapshot == self._snapshot:
            self.given = self.trainer.given
        else:
            self.given, self.task = Settings.of(params), self.task.configured(params)
        self.circumstances = list(circumstances)
        if self.task.compares_rows:
            self.circumstances += ["in-batch negatives"]
            self.circumstances += ["in-batch negatives of a stream"] * ("batches" in circumstances)
        conflicts.check(params, self.given, *self.circumstances)

    @property
    def trainer(self) -> Trainer:
        trainer: Trainer = self.estimator._trainer
        return trainer

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Leave the estimator as it was, if the block raises."""
        before = dict(vars(self.estimator))
        try:
            with nullcontext() if self.is_new else self.trainer.all_or_nothing():
                yield
        except BaseException:
            self.estimator.__dict__ = before
            raise

    def begin(self, first: Batch, classes: Any = None, stream: Stream[Any] | None = None) -> Rows:
        """Make the trainer ready, from the model or from the last call. Return the first rows."""
        if self.is_new:
            return self.build(self.params["model"], first, classes, self.seed(), stream)
        if self.trainer.origin != model_snapshot(self.params):
            raise ValueError(
                "the tokenizer, model or output has changed since the last fit, so training cannot "
                "go on from it. Call fit with warm_start=False."
            )
        self.configure()
        return self.rows(*first)

    def seed(self, default: int | None = None) -> int:
        """Draw the seed of a new run. Without a ``random_state`` it is the `default`, if any."""
        if (state := self.params["random_state"]) is not None or default is None:
            default = int(check_random_state(state).randint(2**31 - 1))
        return self.reducer.first(default)

    def configure(self) -> None:
        """Bring the trainer up to date with the parameters."""
        if self.trainer.snapshot != self._snapshot:
            self.trainer.configure(self.given, self._snapshot, self.task)

    def adopt(self, run: Run) -> None:
        """Train this run from now on."""
        self.estimator._adopt(run, model_snapshot(self.params))
        self.task, self._balance = run.task.configured(self.params), None
        self.configure()

    def build(
        self, model: Any, first: Batch, classes: Any, seed: int, stream: Stream[Any] | None = None
    ) -> Rows:
        """Start a run on a model or a recipe, sized from the first rows. Return those."""
        task = self.task = self._unfitted.configured(self.params)
        X, given, sample_weight = first
        y = task.read_target(X, given)
        bundle = self._built(model, (X, y, sample_weight), classes, seed, stream)
        processors = Processors(bundle, type(self.estimator).__name__)
        reader = Reader.of(processors, self.params, self.estimator, is_first=True)
        reader.get(TextProcessor).check_no_labels(X, given)
        rows = task.read(reader, X, y)
        network = Network(bundle, rows.fields, rows)
        with blaming_long_rows(bundle, rows):
            run = Run(bundle, task.fitted(network, y, classes), seed, {})
        self.adopt(run)
        self.trainer.processors, self.trainer.sessions = processors, SessionCache(network)
        self.trainer.check_imputed(reader)
        return self._labelled(rows, y, sample_weight)

    def _built(
        self, model: Any, first: Batch, classes: Any, seed: int, stream: Stream[Any] | None
    ) -> Bundle:
        (X, y, _), task = first, self.task
        problem = Problem(
            table=lambda: as_matrix(task.table_of(X)),
            last_layer=partial(task.last_layer, y, classes),
            rng=np.random.default_rng(seed),
            adapts_output=not task.is_generative,
            standardizes=partial(self._standardizes, X, stream),
            has_positions=partial(task.has_positions, X, y),
            moments=partial(self._moments, first, stream),
        )
        bundle = task.build(model, problem, y, classes)
        bundle = with_tokenizer(bundle, self.params["tokenizer"])
        # An encoder is served at the length that it was trained at, from a checkpoint too.
        return bundle if task.is_generative else describe_length(bundle, self.params["max_length"])

    def _standardizes(self, X: Any, stream: Stream[Any] | None) -> tuple[bool, bool]:
        """Tell whether to standardize X, unless it is sparse; and y, unless a loss has units."""
        X, gather = as_matrix(self.task.table_of(X)), self.reducer.gather
        has_more = stream is not None and stream.reader.is_repeatable and (stream.length or 0) > 1
        suits = all(gather(not sparse.issparse(X))) & (sum(gather(X.shape[0] + has_more)) > 1)
        return suits, isinstance(self.params["loss"], str)

    def _moments(self, first: Batch, stream: Stream[Any] | None) -> tuple[Moments, Moments]:
        """Measure X and y, in all the processes and in all the batches that can be read twice."""
        batches: Iterable[Batch] = [first]
        if stream is not None and stream.reader.is_repeatable:
            batches = ((X, self.task.read_target(X, y), w) for X, y, w in stream.map(parts))
        of_x, of_y, count = Moments(), Moments(), 0
        for X, y, sample_weight in batches:
            columns = column_names(X := self.task.table_of(X))
            weights = read_sample_weight(sample_weight, n_rows := (X := as_matrix(X)).shape[0])
            of_x, count = of_x + moments_of(X, weights, "X", columns), count + n_rows
            if (y := self.task.quantities(y)) is not None:
                check_length(y, n_rows, "y")
                of_y += moments_of(y, weights, "y")
        xs, ys, counts = zip(*self.reducer.gather((of_x, of_y, count)))
        if sum(counts) == 1:
            raise ValueError("standardize cannot tell a spread from 1 sample. Start with more.")
        if not any(x.mass for x in xs):
            raise ValueError(NO_WEIGHT)
        return sum(xs, Moments()), sum(ys, Moments())

    def rows(self, X: Any, y: Any, sample_weight: Any, is_first: bool = False) -> Rows:
        """Read rows with their targets and weights, once the trainer is ready."""
        given, y = y, self.task.read_target(X, y)
        reader = Reader.of(self.trainer.processors, self.params, self.estimator, is_first)
        reader.get(TextProcessor).check_no_labels(X, given)
        rows = self.task.read(reader, X, y)
        self.trainer.check_imputed(reader)
        return self._labelled(rows, y, sample_weight)

    def _labelled(self, rows: Rows, y: Any, sample_weight: Any) -> Rows:
        origins = rows.origins() if ORIGINS in rows.columns else None
        count = len(rows) if origins is None else int(origins[-1]) + 1
        targets, weights = self.task.encode(y, rows), read_sample_weight(sample_weight, count)
        if weights is not None and origins is not None:
            weights = weights[origins]
        for target in targets.values():
            check_length(target, len(rows), "y")
        rule = getattr(self.estimator, "class_weight", None)
        if rule is not None and self._balance is None:
            self._balance = self.task.plain.class_weights(rule, targets, weights, self.reducer)
        if self._balance is not None:
            weights = of_labels(self._balance, next(iter(targets.values())), weights)
        return rows | aligned(rows, targets | ({} if weights is None else {WEIGHT: weights}))

    def batches(self, stream: Batches[Any]) -> Batches[Rows]:
        """Read each batch as rows with their targets and weights, once the trainer is ready."""
        is_weighted = False

        def read(batch: Any) -> Rows:
            nonlocal is_weighted
            rows = self.rows(*parts(batch))
            if is_weighted and WEIGHT not in rows.fields:  # so that one graph serves both kinds
                return rows | {WEIGHT: np.ones(len(rows))}
            is_weighted = WEIGHT in rows.fields
            return rows

        return stream.map(read)
