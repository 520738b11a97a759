"""What every kind of y has in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.batches import Batches
from onnxcustom.data.nested import shape_of
from onnxcustom.data.rows import Arrays, Rows
from onnxcustom.graph import Value
from onnxcustom.models import MLP
from onnxcustom.models.recipe import LastLayer, Problem, bundle_of
from onnxcustom.processors.reader import Processors, Reader
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.step.parameters import is_auto
from onnxcustom.step.reducer import Reducer
from onnxcustom.stored.pickling import register_task
from onnxcustom.training.names import choose_loss


class Predictor(Protocol):
    """A fitted model, as a task's ``score`` sees it."""

    task: Any

    def outputs(self, X: Any, name: str | None = None) -> Arrays:
        """Compute the task's predictions, or just the one with this name."""

    def loss(self, batches: Batches[Any]) -> float:
        """Compute the mean loss over batches of ``(X, y, sample_weight)``."""


@dataclass(frozen=True, eq=False)
class Task:
    """All that y means: how it is read, the losses on it, and the predictions that it calls for.

    A subclass is a frozen dataclass with a default for each field. `fitted` fills those in, and
    pickles and checkpoints store them, so they hold plain data and arrays. It has to write
    `predictions` and `terms`.

    Parameters
    ----------
    output : str, optional
        The estimator's parameter; once fitted, the name of the tensor that is trained.
    loss : BaseLearningLoss, optional
        The estimator's parameter, or `default_loss` where that is "auto".

    Examples
    --------
    >>> from onnxcustom.extending import Task, Term
    >>> class Shrinking(Task):
    ...     def predictions(self, network):
    ...         return {"z": network.by_row(network.tensor(self.output), self.output)}
    ...     def terms(self, network, data):
    ...         z = self.predictions(network)["z"]
    ...         return {"size": Term(z, z * z)}
    """

    output: Any = None
    loss: Any = None

    default_loss: ClassVar[str] = "squared_error"
    """What ``loss="auto"`` stands for."""
    is_generative: ClassVar[bool] = False
    gives_features: ClassVar[bool] = False
    """Whether servers are to read a new head's results in place of the features under it."""
    moves_targets: ClassVar[bool] = False
    """Whether its losses follow augmented pictures to where they are moved."""
    on_demand: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        register_task(cls)

    # From the parameters.

    def configured(self, params: Mapping[str, Any]) -> Self:
        """Return the task with the fields that follow the estimator's parameters."""
        return self.with_loss(params["loss"])

    def with_loss(self, loss: Any) -> Self:
        given = choose_loss("loss", self.default_loss if is_auto(loss) else loss)
        return replace(self, loss=copy(given))

    @property
    def compares_rows(self) -> bool:
        return False

    # From the first rows.

    @property
    def job(self) -> str | None:
        """Its name in the tables of defaults, if it has rows of its own there."""
        return None

    def read_target(self, X: Any, y: Any) -> Any:
        """Check y as far as that is possible without the model. Other methods get the result."""
        return y

    def last_layer(self, y: Any, classes: Any, rank: int) -> LastLayer:
        """Say how `MLP` or `Head` is to end, with an output of this rank."""
        raise ValueError("this job keeps the model's own output layer. Pass it without Head.")

    def build(self, model: Any, problem: Problem, y: Any, classes: Any) -> Bundle:
        """Build the model to train from the ``model`` parameter, which may be a recipe."""
        return bundle_of(MLP() if model is None else model, problem)

    def fitted(self, network: Network, y: Any, classes: Any) -> Self:
        """Return the task with what the model and the first y show. It chooses the `output`."""
        return replace(self, output=network.only_output(network.outputs(self.output)))

    def classes_in(self, first: Any, targets: Iterable[Any], reducer: Reducer) -> Any:
        """Find the classes of all batches and processes, where the `first` y may not show them."""
        return None

    def table_of(self, X: Any) -> Any:
        """Return the part of X that a new model takes."""
        return X

    def quantities(self, y: Any) -> Any:
        """Return the part of y that a new model may standardize."""
        return None

    def has_positions(self, X: Any, y: Any, sizes: tuple[Any, ...]) -> bool:
        """Tell whether y has a target for each position along these sizes, some of which vary."""
        if not hasattr(y, "shape"):
            return True
        arrays = X.values() if isinstance(X, Mapping) else [X]
        lengths = {n for x in arrays for n in shape_of(x)[1:]}
        pairs = list(zip(sizes, y.shape[1:]))
        fits = (m == n if isinstance(m, int) else n in lengths for m, n in pairs)
        return len(pairs) == len(sizes) and all(fits)

    # For all rows.

    @staticmethod
    def as_rows(X: Any) -> Any:
        """Put rows in a form that cannot be taken for batches."""
        return X

    def read(self, reader: Reader, X: Any, y: Any = None) -> Rows:
        """Read X as rows, by the processor for text that suits y."""
        return reader.read(X)

    def encode(self, y: Any, rows: Rows) -> dict[str, Any]:
        """Return y as columns, each under a key that is ``"y"`` or starts with ``"y."``."""
        return {} if y is None else {"y": np.asarray(y, np.float32)}

    def class_weights(
        self, rule: Any, targets: Arrays, weights: np.ndarray | None, reducer: Reducer
    ) -> np.ndarray | None:
        """Weigh each class by the ``class_weight`` parameter, if y has classes."""
        return None

    def strata(self, rows: Rows) -> np.ndarray | None:
        """Return the group of each row, for a validation split to keep in proportion."""
        return None

    def has_loss(self, rows: Rows) -> bool:
        return True

    def check(self, rows: Rows, batch_size: int) -> None:
        """Raise if nothing could be learned from these rows."""

    def baseline(self, bundle: Bundle, sample: Rows) -> tuple[float, float] | None:
        """Return the loss of a guess, and the power that makes errors of a ratio of losses."""
        return None

    # In the graph.

    def predictions(self, network: Network) -> dict[str, Value]:
        """Build what is computed for the user, each with the rows as its first axis."""
        raise NotImplementedError

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        """Build the losses, from the model and from the columns that `encode` gave."""
        raise NotImplementedError

    def converted(self, predictions: Mapping[str, Value]) -> dict[str, Value]:
        """Build the outputs that skl2onnx's own estimators of this kind have."""
        return dict(predictions)

    # Once fitted.

    def revised(self, processors: Processors) -> Bundle:
        """Return the processors' model, with a configuration that suits the y of a call."""
        return processors.bundle

    @property
    def plain(self) -> Any:
        """The task that predicts. One that only adds to training wraps another."""
        return self

    @property
    def tensors(self) -> list[str]:
        return [self.output]

    @property
    def column_classes(self) -> Any:
        """The class of each of the model's columns, if any; by output if it has several."""
        return None

    def reordered(self, classes: Any) -> Self:
        """Give the columns the classes that a stored step has, if only their order differs."""
        return self

    def described_in(self, bundle: Bundle) -> Bundle:
        """Return the bundle with the configuration that goes beside an export."""
        return replace(bundle, classes=None)

    def in_full(self, bundle: Bundle, params: Mapping[str, Any]) -> Bundle:
        """Return the model that gives final results, where the task does the last steps itself."""
        return bundle

    def predict(self, reader: Reader, X: Any, run: Callable[[Rows], Arrays]) -> Arrays:
        return run(self.read(reader, X))

    def score(self, model: Predictor, batches: Batches[Any]) -> float:
        """Score batches of ``(X, y, sample_weight)``. By default it is minus their mean loss."""
        return -model.loss(batches)
