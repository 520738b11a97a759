"""The one route from X to rows: for arrays and streams, validation, prediction and teachers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from sklearn.utils.validation import validate_data

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.configurable import is_learner
from onnxcustom.data.containers import nested_inputs
from onnxcustom.data.frames import column_names, is_by_name
from onnxcustom.data.nested import check_even
from onnxcustom.data.rows import Field, Rows, input_key
from onnxcustom.processors.base import REGISTERED, Processor
from onnxcustom.processors.images import ImageProcessor
from onnxcustom.processors.inputs import Inputs
from onnxcustom.processors.sound.reader import SoundProcessor
from onnxcustom.processors.table import TableProcessor
from onnxcustom.processors.text.reader import TextProcessor, Tokens

Kind = TypeVar("Kind", bound=Processor)


class Processors:
    """A model's inputs, and its processors. They are kept, as loading a tokenizer takes a while."""

    def __init__(self, bundle: Bundle, owner: str) -> None:
        self.bundle, self.inputs = bundle, Inputs(bundle, owner)
        self.made: dict[tuple[Any, ...], Any] = {}


@dataclass
class Reader:
    """Reads X for a model, with the parameters of one call."""

    processors: Processors
    max_length: int | None = None
    constants: Any = None
    estimator: Any = None
    """If given, a table has to have the feature names that this has recorded."""
    is_first: bool = False
    """Whether the next X is the one whose feature names are recorded."""
    fields: Mapping[str, Field] = field(default_factory=dict)
    """Those of training, which a loaded checkpoint does not know."""
    with_nan: list[Rows] = field(default_factory=list)
    """The rows that it has read with a NaN in them, for the caller to see that it is imputed."""
    supplied: tuple[str, ...] = ()
    """The inputs that the task fills, and X does not."""

    @classmethod
    def of(
        cls,
        processors: Processors,
        params: Mapping[str, Any],
        estimator: Any,
        is_first: bool = False,
    ) -> Reader:
        return cls(processors, params["max_length"], params["constants"], estimator, is_first)

    def ranks(self) -> dict[str, int | None]:
        """Return the rank of each input that X filled in training, or else that it has to fill."""
        keys = {name: input_key(name) for name in self.types}
        seen = {k: 1 + len(self.fields[key].shape) for k, key in keys.items() if key in self.fields}
        return {**seen} or self.get(TableProcessor).required_ranks()

    @property
    def types(self) -> Mapping[str, Any]:
        return self.processors.inputs.types

    def get(self, kind: type[Kind]) -> Kind:
        """Return the model's processor of this kind."""
        fixed = tuple(self.constants) if isinstance(self.constants, Mapping) else ()
        fixed += self.supplied
        made, key = self.processors.made, (kind, repr(self.max_length), fixed)
        if key not in made:
            made[key] = kind(self.processors.bundle, self.max_length, fixed)
        found: Kind = made[key]
        return found

    def read(self, X: Any, text: type[Processor] = TextProcessor, y: Any = None) -> Rows:
        """Pass X through each processor in turn. `text` is the one for text, which may read y."""
        given = X = nested_inputs(X, self.types)
        for kind in reversed(REGISTERED):
            X = self.get(kind).read(X) or X
        X = self.get(SoundProcessor).read(X) or X
        X = self.get(text).read(X, y) or X
        images = self.get(ImageProcessor)
        if self.estimator is not None:
            self._check_feature_names(given, is_table=X is given and images.resizing is None)
        parts = self.get(TableProcessor).read(X) or X
        rows, has_nan = self.processors.inputs.rows(images.read(parts) or parts, X, self.constants)
        rows = X.with_columns(rows) if isinstance(X, Tokens) else rows
        self.with_nan += [rows] * has_nan
        return rows

    def _check_feature_names(self, X: Any, *, is_table: bool) -> None:
        estimator, is_first, self.is_first = self.estimator, self.is_first, False
        if is_first:
            for name in ("n_features_in_", "feature_names_in_"):
                vars(estimator).pop(name, None)
        if is_by_name(X) or (not is_table and column_names(X) is None):
            return
        is_picked = self.get(TableProcessor).picks_by_name(X)
        if is_picked and not is_first:
            return
        check_even(X, "X")
        if type(X) is not np.ndarray or "feature_names_in_" in vars(estimator):
            validate_data(estimator, X, reset=is_first, skip_check_array=True, ensure_2d=False)
        if is_first and len(shape := X.shape if hasattr(X, "shape") else np.asarray(X).shape) > 1:
            estimator.n_features_in_ = shape[1]
        if is_first and not is_picked and column_names(X) is not None:
            _check_order(estimator._params()["model"], X)


def _check_order(model: Any, X: Any) -> None:
    """Check the order of the columns against a learner that is given as the model."""
    while hasattr(model, "model") and not is_learner(model):
        model = model.model
    if is_learner(model) and hasattr(model, "feature_names_in_"):
        validate_data(model, X, reset=False, skip_check_array=True, ensure_2d=False)
