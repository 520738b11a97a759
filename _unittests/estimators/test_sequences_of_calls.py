"""Random sequences of ``fit``, ``partial_fit``, ``set_params``, pickle and ``predict``."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from scipy import sparse
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from onnxcustom import MLP, Head, LoRA, OnnxClassifier, OnnxRegressor
from onnxcustom import training as t
from onnxcustom.exceptions import ConvergenceError

from support import by_hand, damage, normal, run, untraced
from support.listening import FailsLast
from support.resumable import NOISY
from support.twins import assert_close, network

X = normal(24, 4, dtype=float)
NUMBERS = np.tanh(X @ normal(4, 3))
LABELS = np.arange(24) % 3
MASSES = 1 + np.arange(24) % 4 / 2
ROWS = st.builds(lambda start, n: slice(start, start + n), st.integers(0, 12), st.integers(1, 12))
METHODS = st.sampled_from(["partial_fit", "partial_fit", "fit"])


def changes(options):
    pairs = st.sampled_from([(name, value) for name, some in options.items() for value in some])
    return st.lists(pairs, min_size=1, max_size=3).map(dict)


def repickled(learner):
    return pickle.loads(pickle.dumps(learner))


def in_the_librarys_words(p):
    rate = p["learning_rate"]
    return {name: value for name, value in p.items() if name not in ("decay", "momentum")} | {
        "optimizer": t.SGD(p["momentum"]) if p["optimizer"] == "sgd" else p["optimizer"],
        "learning_rate": rate if p["decay"] == 1 else t.Exponential(rate, p["decay"]),
        "penalty": t.L2(p["penalty"]) if p["penalty"] else None,
        "average": p["average"] and t.EMA(p["average"]),
    }


class AgainstNumPy(RuleBasedStateMachine):
    """After each call, the learner and each copy that was left behind equal the formulas."""

    OPTIONS = {  # noqa: RUF012
        "optimizer": ["sgd", "adam"], "learning_rate": [0.1, 0.02], "decay": [1, 0.9],
        "momentum": [0, 0.5], "penalty": [0, 0.1], "clip_norm": [None, 0.3],
        "average": [None, 0.5, 0.8], "frozen": [[], ["w1", "b1"], ["w2", "b2"]],
        "batch_size": [3, 4, 50], "accumulate": [1, 2], "max_iter": [1, 3],
        "warm_start": [False, True],
    }  # fmt: skip

    @initialize(classifies=st.booleans(), first=changes(OPTIONS))
    def start(self, classifies, first):
        model = network(dtype=np.float64)
        self.oracle, self.y = by_hand.ByHand(model), LABELS if classifies else NUMBERS
        kind = OnnxClassifier if classifies else OnnxRegressor
        self.learner, self.left_behind = kind(model, shuffle=False, tol=None), []
        self.set_params(first)

    @rule(changed=changes(OPTIONS))
    def set_params(self, changed):
        self.oracle.params |= changed
        self.learner.set_params(**in_the_librarys_words(self.oracle.params))

    @precondition(lambda self: self.oracle.params["optimizer"] == "sgd")
    @rule(momentum=st.sampled_from([0, 0.5, 0.7]))
    def set_nested_param(self, momentum):
        self.oracle.params["momentum"] = momentum
        self.learner.set_params(optimizer__momentum=momentum)

    @rule(method=METHODS, rows=ROWS, weighted=st.booleans())
    def train(self, method, rows, weighted):
        for trained in (self.learner, self.oracle):
            masses = MASSES[rows] if weighted else None
            getattr(trained, method)(X[rows], self.y[rows], sample_weight=masses)

    @rule(changed=changes(OPTIONS), rows=ROWS)
    def set_params_and_go_on(self, changed, rows):
        self.set_params(changed)
        self.train("partial_fit", rows, weighted=False)

    @rule(method=METHODS, late=st.booleans())
    def fail(self, method, late):
        if late:
            self.learner.set_callbacks(FailsLast())
        with pytest.raises(InterruptedError if late else ValueError):
            getattr(self.learner, method)(X if late else X * np.nan, self.y)
        self.learner.set_callbacks()

    @rule(how=st.sampled_from([repickled, copy.copy, copy.deepcopy, clone]))
    def go_on_with_a_copy(self, how):
        self.left_behind = [(self.learner, copy.deepcopy(self.oracle))]
        self.learner = how(self.learner)
        if how is clone:
            self.oracle.weights = None

    @precondition(lambda self: self.oracle.weights)
    @rule(rows=ROWS)
    def predict(self, rows):
        _, z = by_hand.forward(self.oracle.learned, X[rows])
        np.testing.assert_allclose(run(self.learner.to_onnx(), {"x": X[rows]})["y"], z, atol=1e-6)
        if self.y is LABELS:
            found = self.learner.predict_proba(X[rows])
            np.testing.assert_allclose(found, softmax(z, axis=1), atol=1e-6)
        else:
            np.testing.assert_allclose(self.learner.predict(X[rows]), z, atol=1e-6)

    @invariant()
    def equals_the_formulas(self):
        for learner, oracle in [(self.learner, self.oracle), *self.left_behind]:
            if oracle.weights is None:
                with pytest.raises(NotFittedError):
                    learner.predict(X)
                continue
            assert_close(learner.weights_, {k: oracle.learned[k] for k in oracle.trained}, 1e-6)
            np.testing.assert_allclose(learner.loss_curve_, oracle.losses, atol=1e-6)


class AgainstATwin(RuleBasedStateMachine):
    """For what has no short formula. The twin is pickled before each call, so it caches nothing."""

    MODELS = (MLP((3,)), NOISY, Head(LoRA(network(), 2), output="h"))
    OPTIONS = {  # noqa: RUF012
        "optimizer": ["sgd", "adamw", "rmsprop", "adagrad", "lbfgs"],
        "learning_rate": [0.05, 1e9, t.ReduceOnPlateau(0.1, patience=0), t.CosineDecay(0.1, 20)],
        "loss": ["auto", "hinge"], "average": [None, "ema", t.SWA(2)], "frozen": [None, "*bias"],
        "precision": ["full", "mixed"], "batch_size": [2, "auto"], "accumulate": [1, 3],
        "shuffle": [False, True], "early_stopping": [False, True], "warm_start": [False, True],
        "class_weight": [None, {0: 2}], "tol": [None, 0.1], "n_threads": [None, 1, 0],
        "model": MODELS,
    }  # fmt: skip
    FORMS = st.sampled_from([np.float32, np.float32, np.float64, sparse.csr_matrix])

    @initialize(model=st.sampled_from(MODELS), warm=st.booleans())
    def start(self, model, warm):
        params = {"max_iter": 3, "n_iter_no_change": 1, "warm_start": warm, "random_state": 0}
        self.learner = OnnxClassifier(model, **params)
        self.twin = clone(self.learner)

    def on_both(self, call):
        """What a call gives. It may refuse, in words of ours, if it refuses the twin too."""
        self.twin, outcomes = repickled(self.twin), []
        for learner in (self.learner, self.twin):
            try:
                outcomes.append(call(learner))
            except (ValueError, ConvergenceError) as error:
                assert damage.judged(error).startswith("refused")
                outcomes.append(type(error))
        if any(isinstance(outcome, type) for outcome in outcomes):
            assert outcomes[0] is outcomes[1]
        return outcomes

    @rule(changed=changes(OPTIONS))
    def set_params(self, changed):
        self.on_both(lambda learner: learner.set_params(**copy.deepcopy(changed)))

    @rule(method=METHODS, rows=ROWS, form=FORMS, weighted=st.booleans())
    def train(self, method, rows, form, weighted):
        extra = {"classes": [0, 1, 2], "sample_weight": MASSES[rows] if weighted else None}
        self.on_both(lambda learner: getattr(learner, method)(form(X[rows]), LABELS[rows], **extra))

    @rule(changed=changes(OPTIONS), method=METHODS, rows=ROWS)
    def set_params_and_go_on(self, changed, method, rows):
        self.set_params(changed)
        self.train(method, rows, np.float32, weighted=False)

    @precondition(lambda self: hasattr(self.learner, "weights_"))
    @rule(rows=ROWS, form=FORMS)
    def predict(self, rows, form):
        found, expected = self.on_both(lambda learner: learner.predict_proba(form(X[rows])))
        if not isinstance(found, type):
            np.testing.assert_allclose(found, expected, atol=1e-5)

    @invariant()
    def equals_the_twin(self):
        assert hasattr(self.learner, "weights_") == hasattr(self.twin, "weights_")
        if hasattr(self.learner, "weights_"):
            assert_close(self.learner.weights_, self.twin.weights_, atol=0)
            assert self.learner.loss_curve_ == self.twin.loss_curve_


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("machine", "quick"), [(AgainstNumPy, 40), (AgainstATwin, 10)])
def test_sequences_of_calls(machine, quick):
    count = int(quick * (settings().max_examples / 100) ** 0.7)  # "long" is 25 times as many
    sized = settings(max_examples=count, stateful_step_count=15)
    with untraced():
        run_state_machine_as_test(machine, settings=sized)
