"""Looking inside a fitted scikit-learn estimator."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline


def steps_of(estimator: Any) -> list[Any]:
    """What the data goes through, from the first transformer to the predictor."""
    if isinstance(estimator, Pipeline):
        inner = (step for _, step in estimator.steps if step not in (None, "passthrough"))
        return [step for own in inner for step in steps_of(own)]
    best = getattr(estimator, "best_estimator_", None)
    return [estimator] if best is None else steps_of(best)


def parts_of(thing: Any) -> Iterator[Any]:
    """An estimator and all those inside it."""
    if isinstance(thing, BaseEstimator):
        yield thing
        thing = list(vars(thing).values())
    if isinstance(thing, list | tuple):
        for item in thing:
            yield from parts_of(item)
