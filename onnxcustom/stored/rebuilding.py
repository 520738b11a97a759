"""Building the model of a stored run again: a step has none, and a checkpoint may have lost it.

Recipes change between releases, so the same parameters may give another model today.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from copy import copy
from dataclasses import replace
from itertools import product
from typing import Any, TypeVar

from onnxcustom.bundle.bundle import Bundle, factors
from onnxcustom.configurable import Defaults, with_defaults
from onnxcustom.exceptions import CheckpointError
from onnxcustom.frontend.tracing import Graph
from onnxcustom.models import MLP, Head, LoRA
from onnxcustom.models.recipe import Built, Recipe

Result = TypeVar("Result")


def first_that_fits(models: Iterator[Any], attempt: Callable[[Any], Result]) -> Result:
    """Try each model in turn. If none will do, raise the error of the first."""
    errors = []
    for model in models:
        try:
            return attempt(model)
        except (CheckpointError, ValueError) as error:
            errors.append(error)
    raise errors[0]


def candidates(
    model: Any, trained: Collection[str], defaults: Defaults, tied: bool | None = None
) -> Iterator[Any]:
    """Yield what the ``model`` parameter may have stood for, in a run with these `defaults`.

    `tied` says whether it trained the tensors that an exporter merged as one, if that is known.
    """
    model, left = with_defaults(MLP() if model is None else model, defaults), factors("")[0]
    adapters = [name.removesuffix(left) for name in trained if name.endswith(left)]
    ties = [False, True] if tied is None and defaults else [bool(tied)]
    for is_tied, targets in product(ties, [None, adapters] if adapters else [None]):
        yield _as_it_was(model, is_tied, targets, sees_adapters=True)
        if adapters and defaults:
            yield _as_it_was(model, is_tied, targets, sees_adapters=False)


def _as_it_was(model: Any, is_tied: bool, targets: list[str] | None, sees_adapters: bool) -> Any:
    if not isinstance(model, Recipe):
        return Built(Bundle.load(model)) if is_tied else model
    recipe: Any = _BlindHead(**vars(model)) if type(model) is Head and not sees_adapters else model
    if hasattr(recipe := copy(recipe), "model"):
        recipe.model = _as_it_was(recipe.model, is_tied, targets, sees_adapters)
    if isinstance(recipe, LoRA) and targets and (recipe.adapter is None or recipe.targets):
        recipe.targets = targets
    return recipe


class _BlindHead(Head):
    """Before format 3, a head did not see through an adapter's branch to the last layer."""

    def _features(self, graph: Graph) -> str:
        stored = {k: x for k, x in graph.stored.items() if not k.endswith(factors(""))}
        return super()._features(replace(graph, stored=stored))
