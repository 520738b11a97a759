"""From an estimator's parameters and data to a trainer, and to the rows that it trains on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.configurable import is_learner, snapshot_of
from onnxcustom.data.arrays import check_length, read_sample_weight
from onnxcustom.data.batches import Batches, InMemory, Stream
from onnxcustom.data.class_weights import of_labels
from onnxcustom.data.constants import Constants
from onnxcustom.data.frames import column_names, is_by_name
from onnxcustom.data.moments import Moments, moments_of
from onnxcustom.data.nested import check_even
from onnxcustom.data.rows import WEIGHT, Arrays, Rows
from onnxcustom.data.soft import SoftLabels
from onnxcustom.data.splitting import hold_out
from onnxcustom.estimators import conflicts
from onnxcustom.estimators.batches import parts
from onnxcustom.estimators.parameters import Parameters
from onnxcustom.estimators.results import ResultsMixin
from onnxcustom.estimators.scoring import score_of_run, scorer_of
from onnxcustom.fitting.run import Run
from onnxcustom.fitting.sessions import SessionCache
from onnxcustom.fitting.trainer import Trainer
from onnxcustom.fitting.validation import Validation
from onnxcustom.models import MLP
from onnxcustom.models.recipe import LastLayer, Problem, Recipe, bundle_of
from onnxcustom.processors.table import Inputs, as_matrix, matrix_features
from onnxcustom.processors.text.reader import TextReader
from onnxcustom.processors.text.tagging import Tags, aligned
from onnxcustom.processors.text.tokenizing import with_tokenizer
from onnxcustom.step.lengths import blaming_long_rows
from onnxcustom.step.network import Network
from onnxcustom.step.reducer import ALONE, Reducer
from onnxcustom.step.settings import Settings, check_per_call


class Preparation(ResultsMixin, Parameters):
    """The part of an estimator that reads X and y. A subclass says what y is."""

    _adapts_output = True
    """Whether `LoRA` takes the output layer among its default targets."""

    def _read_target(self, y: Any) -> Any:
        """y as arrays, checked as far as that is possible without the model."""
        raise NotImplementedError

    def _last_layer(self, y: Any, classes: Any, rank: int) -> LastLayer:
        """How a recipe's model is to end."""
        raise NotImplementedError

    def _new_task(self, network: Network, y: Any, classes: Any) -> Any:
        """A `Task` that also has ``loss``, and ``encode(y)``, which gives the target columns."""
        raise NotImplementedError

    def _loss(self) -> Any:
        """What the ``loss`` parameter stands for."""
        raise NotImplementedError

    def _quantities(self, X: Any, y: Any) -> tuple[Any, Any]:
        """The X of a model that standardizes its data, and its y if that holds quantities."""
        return X, None

    def _tokenized(self, X: Any, reader: TextReader, y: Any = None) -> Any:
        """X with `Tokens` for its text. There is a y only while there is no task yet."""
        return reader.read(X)

    def _task_settings(self) -> dict[str, Any]:
        """The fields of the task that follow the parameters from call to call."""
        return {"loss": self._loss()}

    def _class_weights(
        self, targets: Arrays, weights: np.ndarray | None, reducer: Reducer
    ) -> np.ndarray | None:
        """The weight of each class, if they differ."""
        return None

    def _strata(self, rows: Rows) -> np.ndarray | None:
        """The groups of rows that a validation split keeps in proportion."""
        return None

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """If the block raises, the estimator is as it was."""
        before = dict(vars(self))
        try:
            with self._trainer.all_or_nothing() if self.__sklearn_is_fitted__() else nullcontext():
                yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise

    def _checked_settings(self, *circumstances: str) -> Settings:
        """The present parameters as settings, seen not to conflict with how they will be used."""
        params = self._params()
        check_per_call(params)
        if params["scoring"] is not None:
            scorer_of(self, params["scoring"])
        is_known = self.__sklearn_is_fitted__() and self._trainer.snapshot == self._snapshot()
        settings = self._trainer.given if is_known else self._settings_of(params)
        conflicts.check(params, settings, *circumstances)
        return settings

    def _settings_of(self, params: Mapping[str, Any]) -> Settings:
        return Settings.of(params)

    def _configure(self, settings: Settings) -> None:
        """Bring the trainer up to date with the parameters, which these settings are from."""
        if (snapshot := self._snapshot()) != self._trainer.snapshot:
            self._trainer.configure(
                settings, snapshot, replace(self._task, **self._task_settings())
            )

    def _prepare(
        self,
        settings: Settings,
        X: Any,
        y: Any,
        sample_weight: Any,
        *,
        resume: bool,
        classes: Any = None,
        seed: int | None = None,
        reducer: Reducer = ALONE,
        stream: Stream[Any] | None = None,
        **facts: Any,
    ) -> tuple[Rows, np.ndarray | None]:
        """Make the trainer ready to train. Gives the rows, and the weight of each class, if any.

        The data may be the first batch of a `stream`. `facts` are more fields of the `Problem`.
        """
        if not resume:
            self.__dict__.pop("_trainer", None)  # so that the last task has no say in what y is
        y = self._target_for(X, y)
        if not self.__sklearn_is_fitted__():
            seed = reducer.first(self._seed(seed))
            moments = partial(self._moments, (X, y, sample_weight), stream, reducer)
            facts["standardizes"] = partial(self._standardizes, X, y, stream, reducer)
            facts["has_positions"] = partial(self._has_positions, X, y)
            bundle = self._bundle_for(X, y, classes, seed, moments=moments, **facts)
            rows = self._start(settings, bundle, X, y, classes, seed)
        elif self._trainer.origin != self._origin():
            raise ValueError(
                "the tokenizer, model or output has changed since the last fit, so training cannot "
                "go on from it. Call fit with warm_start=False."
            )
        else:
            self._configure(settings)
            rows = self._read_beside(X, y)
        return self._weighted(rows, y, sample_weight, reducer)

    def _target_for(self, X: Any, y: Any) -> Any:
        """What the task encodes for these rows."""
        return self._read_target(y)

    def _targets(self, rows: Rows, y: Any) -> Arrays:
        """The columns that such a target gives."""
        targets: Arrays = self._task.encode(y)
        return targets

    def _seed(self, given: int | None) -> int:
        if given is not None:
            return given
        return int(check_random_state(self._options.random_state).randint(2**31 - 1))

    def _bundle_for(self, X: Any, y: Any, classes: Any, seed: int, **facts: Any) -> Bundle:
        """`facts` are more fields of the `Problem`."""
        problem = Problem(
            lambda: matrix_features(X),
            lambda rank: self._last_layer(y, classes, rank),
            np.random.default_rng(seed),
            adapts_output=self._adapts_output,
            **facts,
        )
        model = self._options.model
        bundle = bundle_of(MLP() if model is None else model, problem)
        return with_tokenizer(bundle, self._options.tokenizer)

    def _standardizes(
        self, X: Any, y: Any, stream: Stream[Any] | None, reducer: Reducer
    ) -> tuple[bool, bool]:
        """Centring would make a sparse X dense. A loss with settings has them in the units of y."""
        X = as_matrix(self._quantities(X, y)[0])
        has_more = stream is not None and stream.reader.is_repeatable and (stream.length or 0) > 1
        suits = all(reducer.gather(not sparse.issparse(X)))
        suits &= sum(reducer.gather(X.shape[0] + has_more)) > 1
        return suits, isinstance(self._options.loss, str)

    def _has_positions(self, X: Any, y: Any, sizes: tuple[Any, ...]) -> bool:
        """Tell whether y has a target for each position along these sizes, some of which vary."""
        if isinstance(y, Tags | SoftLabels) or not hasattr(y, "shape"):
            return not isinstance(y, SoftLabels)
        arrays = X.values() if isinstance(X, Mapping) else [X]
        lengths = {n for x in arrays for n in _row_shape(x)}
        pairs = list(zip(sizes, y.shape[1:]))
        fits = (m == n if isinstance(m, int) else n in lengths for m, n in pairs)
        return len(pairs) == len(sizes) and all(fits)

    def _moments(
        self, first: tuple[Any, Any, Any], stream: Stream[Any] | None, reducer: Reducer
    ) -> tuple[Moments, Moments]:
        """Those of X and y, in all the processes and in all the batches that can be read twice."""
        batches: Iterable[tuple[Any, Any, Any]] = [first]
        if stream is not None and stream.reader.is_repeatable:
            batches = ((X, self._target_for(X, y), w) for X, y, w in stream.map(parts))
        of_x, of_y, count = Moments(), Moments(), 0
        for X, y, sample_weight in batches:
            X, y = self._quantities(X, y)
            columns = column_names(X)
            weights = read_sample_weight(sample_weight, n_rows := (X := as_matrix(X)).shape[0])
            of_x, count = of_x + moments_of(X, weights, "X", columns), count + n_rows
            if y is not None:
                check_length(y, n_rows, "y")
                of_y += moments_of(y, weights, "y")
        xs, ys, counts = zip(*reducer.gather((of_x, of_y, count)))
        if sum(counts) == 1:
            raise ValueError("standardize cannot tell a spread from 1 sample. Start with more.")
        if not any(x.mass for x in xs):
            raise ValueError("every sample weight is zero, so there is nothing to learn from.")
        return sum(xs, Moments()), sum(ys, Moments())

    def _start(
        self, settings: Settings, bundle: Bundle, X: Any, y: Any, classes: Any, seed: int
    ) -> Rows:
        inputs = Inputs(bundle, type(self).__name__)
        tokens = self._tokenized(X, inputs.text(self._options.max_length), y)
        self._check_names(X, tokens, inputs, reset=True)
        self._check_names_of_model(X, inputs)
        rows, has_nan = inputs.read(tokens, self._options.constants)
        network = Network(bundle, rows.fields, rows)
        with blaming_long_rows(bundle, rows):
            run = Run(bundle, self._new_task(network, y, classes), seed, {})
        self._trainer = Trainer(run, inputs, self._origin(), sessions=SessionCache(network))
        self._trainer.configure(settings, self._snapshot(), run.task)
        if has_nan:
            self._trainer.sessions.check_imputed(run, rows)
        return rows

    def _check_names(self, X: Any, tokens: Any, inputs: Inputs, *, reset: bool) -> None:
        if reset:
            self.__dict__.pop("n_features_in_", None)
            self.__dict__.pop("feature_names_in_", None)
        is_text_or_pictures = tokens is not X or inputs.resizing is not None
        if is_by_name(X) or (is_text_or_pictures and column_names(X) is None):
            return
        check_even(X, "X")
        if type(X) is not np.ndarray or "feature_names_in_" in vars(self):
            validate_data(self, X, reset=reset, skip_check_array=True, ensure_2d=False)
        if reset and len(shape := X.shape if hasattr(X, "shape") else np.asarray(X).shape) > 1:
            self.n_features_in_ = shape[1]

    def _check_names_of_model(self, X: Any, inputs: Inputs) -> None:
        """A learner that is given as the model knows the order of the columns, unlike its graph."""
        model = self._options.model
        while isinstance(model, Recipe):
            model = getattr(model, "model", None)
        are_named = column_names(X) is not None and hasattr(model, "feature_names_in_")
        if is_learner(model) and are_named and not inputs.picks_by_name(X, self._options.constants):
            validate_data(model, X, reset=False, skip_check_array=True, ensure_2d=False)

    def _read(self, X: Any) -> Rows:
        tokens = self._tokenized(X, self._reader())
        inputs, constants = self._trainer.inputs, self._options.constants
        if tokens is not X or column_names(X) is None or not inputs.picks_by_name(X, constants):
            self._check_names(X, tokens, inputs, reset=False)
        return self._trainer.read(tokens, constants)

    def _read_beside(self, X: Any, y: Any) -> Rows:
        """`_read` for rows that have a target, which may add to their tokens."""
        return self._read(X)

    def _reader(self) -> TextReader:
        return self._trainer.inputs.text(self._options.max_length)

    def _constants(self) -> Constants:
        return Constants(self._trainer.inputs.constants(self._options.constants))

    def _weighted(
        self, rows: Rows, y: Any, sample_weight: Any, reducer: Reducer = ALONE
    ) -> tuple[Rows, np.ndarray | None]:
        """The rows with their targets and weights, and the weight of each class, if any."""
        targets = self._targets(rows, y)
        weights = read_sample_weight(sample_weight, len(rows))
        balance = self._class_weights(targets, weights, reducer)
        return _labelled(rows, targets, weights, balance), balance

    def _read_batches(self, stream: Batches[Any]) -> Batches[Rows]:
        """Each batch as rows with their targets and weights, once the trainer is ready."""
        is_weighted = False

        def read(batch: Any) -> Rows:
            nonlocal is_weighted
            X, y, sample_weight = parts(batch)
            y = self._target_for(X, y)
            rows, _ = self._weighted(self._read_beside(X, y), y, sample_weight)
            if is_weighted and WEIGHT not in rows.fields:  # so that one graph serves both kinds
                return rows | {WEIGHT: np.ones(len(rows))}
            is_weighted = WEIGHT in rows.fields
            return rows

        return stream.map(read)

    def _validation(
        self,
        rows: Rows,
        data: dict[str, Any],
        stream: Batches[Any] | None,
        balance: np.ndarray | None,
    ) -> tuple[Rows, Validation | None]:
        """The rows to train on, and how to validate. `stream` is ``X_val``, if that is batches."""
        options = self._options
        is_random = isinstance(options.model, MLP | None) and not self._trainer.run.raw
        if stream is not None:
            return rows, Validation(self._read_batches(stream), None, not is_random)
        rows, held = self._split(rows, data["X_val"], data["y_val"], balance)
        if held is None:
            return rows, None
        score = None if options.scoring is None else score_of_run(self, options.scoring, data, held)
        return rows, Validation(InMemory(held, len(held)), score, not is_random)

    def _split(
        self, rows: Rows, X_val: Any, y_val: Any, balance: np.ndarray | None
    ) -> tuple[Rows, Rows | None]:
        """The rows to train on, and those to validate on."""
        if X_val is not None:
            held = self._read_beside(X_val, y_val := self._target_for(X_val, y_val))
            return rows, _labelled(held, self._targets(held, y_val), None, balance)
        if y_val is not None:
            raise ValueError("y_val was given without X_val.")
        if not self._trainer.settings.restores:
            return rows, None
        share, seed = self._options.validation_fraction, self._trainer.run.seed
        return hold_out(rows, share, seed, self._strata(rows))

    def _origin(self) -> Any:
        return snapshot_of((self._options.model, self._options.output, self._options.tokenizer))


def _labelled(
    rows: Rows, targets: Arrays, weights: np.ndarray | None, balance: np.ndarray | None
) -> Rows:
    for target in targets.values():
        check_length(target, len(rows), "y")
    if balance is not None:
        weights = of_labels(balance, next(iter(targets.values())), weights)
    return rows | aligned(rows, targets | ({} if weights is None else {WEIGHT: weights}))


def _row_shape(X: Any) -> tuple[int, ...]:
    """The sizes of a row of an array, or of nested lists by the first."""
    if hasattr(X, "shape"):
        return tuple(X.shape[1:])
    return np.array(X[0], object).shape if isinstance(X, list | tuple) and X else ()
