"""What every kind of X has in common."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.frontend.tracing import declared_inputs

Kind = TypeVar("Kind", bound="type[Processor]")
REGISTERED: list[type[Processor]] = []
"""The processors from outside the package, which are asked before its own."""


class Processor:
    """Turn one kind of X into what a model's inputs take.

    It is made from the model, which a run stores with its configuration. So training, validation,
    prediction and a pickle all read X alike.

    Parameters
    ----------
    bundle : object
        The model, as the estimator holds it.
    max_length : int, optional
        The estimator's parameter.
    constants : collection of str, optional
        The names of the inputs that X does not fill.

    Attributes
    ----------
    types : dict
        The ``dtype`` and the ``shape`` of each of the model's inputs, by name.

    Examples
    --------
    >>> import numpy as np
    >>> from onnxcustom.extending import Processor
    >>> class Digits(Processor):
    ...     def read(self, X, y=None):
    ...         if "digits" in self.types and isinstance(X, list) and isinstance(X[0], str):
    ...             return {"digits": np.array([[*map(int, code)] for code in X])}
    """

    def __init__(
        self, bundle: Bundle, max_length: int | None = None, constants: Collection[str] = ()
    ) -> None:
        self.bundle, self.max_length, self.constants = bundle, max_length, constants
        self.types = declared_inputs(bundle.structure())

    def read(self, X: Any, y: Any = None) -> Mapping[str, Any] | None:
        """Return an array or a column for each input by name, or None if X is of another kind.

        Only a processor that the task itself has chosen is given y.
        """
        raise NotImplementedError


def processor(kind: Kind) -> Kind:
    """Have every estimator ask this `Processor` first. Use it as a class's decorator.

    Parameters
    ----------
    kind : type
        A subclass of `Processor`.

    Examples
    --------
    >>> from onnxcustom.extending import Processor, processor
    >>> @processor
    ... class Angles(Processor):
    ...     def read(self, X, y=None):
    ...         return {"radians": X.radians} if hasattr(X, "radians") else None
    """
    REGISTERED.append(kind)
    return kind
