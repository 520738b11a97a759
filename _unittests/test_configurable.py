"""What was stored before a class gained a parameter opens with that parameter's default."""

import pickle
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from sklearn.base import clone

import onnxcustom as oc
from onnxcustom import training as t
from onnxcustom.training.names import BY_NAME

from support import normal

X, Y = normal(12, 4), normal(12)


class Recipe(oc.MLP):
    pass


class Update(t.Adam):
    pass


class Learner(oc.OnnxRegressor):
    def __init__(self, model=None, *, optimizer="adam", max_iter=200, checkpoint=None):
        super().__init__(model, optimizer=optimizer, max_iter=max_iter, checkpoint=checkpoint)
        self.learning_rate, self.tol, self.random_state = 1e-3, None, 0


def later_release(monkeypatch):
    @dataclass(repr=False, eq=False)
    class Recipe(oc.MLP):
        added: int = 1

    class Update(t.Adam):
        def __init__(self, beta1=0.9, beta2=0.999, epsilon=1e-8, added=2):
            super().__init__(beta1, beta2, epsilon)
            self.added = added

    earlier = sys.modules[__name__].Learner

    class Learner(earlier):
        def __init__(self, model=None, *, optimizer="adam", max_iter=200, checkpoint=None, added=3):
            super().__init__(model, optimizer=optimizer, max_iter=max_iter, checkpoint=checkpoint)
            self.added = added

    for kind in (Recipe, Update, Learner):
        monkeypatch.setattr(sys.modules[__name__], kind.__name__, kind)


def learner(**params):
    return Learner(Recipe((3,)), optimizer=Update(0.5), **params)


def test_a_pickle_gains_the_defaults_and_trains_on(monkeypatch):
    stored, whole = pickle.dumps(learner(max_iter=2).fit(X, Y)), learner(max_iter=3).fit(X, Y)
    later_release(monkeypatch)
    loaded = pickle.loads(stored)
    params = clone(loaded).get_params()
    assert [params[k] for k in ("model__added", "optimizer__added", "added")] == [1, 2, 3]
    np.testing.assert_array_equal(loaded.partial_fit(X, Y).predict(X), whole.predict(X))


def test_a_model_that_was_changed_before_pickling_is_still_noticed(monkeypatch):
    stored = pickle.dumps(learner(max_iter=1).fit(X, Y).set_params(model__activation="tanh"))
    later_release(monkeypatch)
    with pytest.raises(ValueError, match="model or output has changed"):
        pickle.loads(stored).partial_fit(X, Y)


def test_a_checkpoint_is_still_of_the_same_run(monkeypatch, tmp_path):
    early = learner(max_iter=2, checkpoint=tmp_path).fit(X, Y)
    later_release(monkeypatch)
    assert learner(max_iter=3, checkpoint=tmp_path).fit(X, Y).history_[:2] == early.history_


def test_every_component_but_a_schedule_has_a_name():
    kinds = [getattr(t, name) for name in t.__all__ if not name.startswith("Base")]
    named = [k for k in kinds if issubclass(k, t.BaseLearningOnnx)]
    assert {
        k.__name__.lower(): k for k in named if not issubclass(k, t.BaseLearningRate)
    } == BY_NAME
