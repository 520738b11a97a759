"""What each "auto" becomes, and that what the user gives is obeyed."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV

import onnxcustom as oc
from onnxcustom import training as t
from onnxcustom.fitting import defaults, sessions

from support import normal, parse
from support.twins import assert_close, network

pytestmark = pytest.mark.filterwarnings("error")
X, MODEL = normal(160, 4), network(scale=1)
Y = (X[:, :3] + 0.3 * X[:, 3:]).argmax(1)
IDS = np.random.default_rng(0).integers(0, 9, (160, 6))
ENCODER = parse(
    """g (int64[N,T] ids) => (float[N,T,4] last_hidden_state)
    { e = Gather(words, ids) p = MatMul(e, w) last_hidden_state = Tanh(p) }""",
    words=normal(9, 4),
    w=normal(4, 4),
)
JOBS = {
    "new": (oc.OnnxClassifier(), X, Y),
    "linear": (oc.OnnxRegressor(oc.MLP(())), X, X @ [1, 2, 3, 4]),
    "trained": (oc.OnnxClassifier(MODEL), X, Y),
    "head": (oc.OnnxClassifier(oc.Head(ENCODER)), IDS, IDS[:, 0] % 2),
    "adapters": (oc.OnnxClassifier(oc.Head(oc.LoRA(ENCODER, 2))), IDS, IDS[:, 0] % 2),
    "embedder": (oc.OnnxEmbedder(MODEL), X, Y),
    "student": (oc.DistilledClassifier(oc.OnnxClassifier(network()), MODEL), X, Y),
}


def fitted(name, **params):
    learner, x, y = JOBS[name]
    prefix = "student__" * (name == "student")
    return clone(learner).set_params(**{f"{prefix}random_state": 0}, **params).fit(x, y)


@pytest.mark.parametrize("name", JOBS)
def test_passing_the_settings_back_repeats_the_fit(name):
    first = fitted(name)
    assert not any(isinstance(x, str) and x == "auto" for x in first.settings_.values())
    again = fitted(name, **first.settings_)
    assert again.loss_curve_ == first.loss_curve_ and first.loss_curve_[-1] < first.loss_curve_[0]
    assert_close(again.weights_, first.weights_, atol=0)
    assert repr(pickle.loads(pickle.dumps(first)).settings_) == repr(first.settings_)
    assert not hasattr(clone(first), "settings_")


def test_the_weights_are_judged_once_for_the_defaults_and_the_step(monkeypatch):
    calls, choose = [], sessions.choose
    monkeypatch.setattr(sessions, "choose", lambda *given: calls.append(0) or choose(*given))
    fitted("adapters")
    assert len(calls) == 1


def test_each_role_has_its_rate_which_rises_and_falls():
    for name, role in (("head", "pretrained"), ("adapters", "adapter")):
        learner = fitted(name, tol=None)
        for pattern, peak in ("head.*", defaults.RATES["new"][0]), ("*", defaults.RATES[role][0]):
            rates = [epoch[f"learning_rate_{pattern}"] for epoch in learner.history_]
            assert rates[0] < peak / 2 and rates[-1] < peak / 100
            assert max(rates) == pytest.approx(peak, rel=0.02)


@pytest.mark.parametrize("name", ["linear", "trained", "head"])
def test_a_number_for_a_rate_is_constant_and_plain(name):
    learner = fitted(name, learning_rate=0.01, max_iter=4, tol=None)
    assert [epoch["learning_rate"] for epoch in learner.history_] == pytest.approx([0.01] * 4)
    plain = {"optimizer": "adam", "clip_norm": None, "early_stopping": False, "precondition": False}
    assert plain.items() <= learner.settings_.items()


@pytest.mark.parametrize(
    "given", [{"learning_rate": 0.1}, {"batch_size": 7}, {"max_iter": 3}, {"checkpoint": "run"}]
)
def test_a_linear_model_has_lbfgs_unless_a_setting_needs_steps(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert fitted("linear").settings_["optimizer"] == "lbfgs"
    learner = fitted("linear", tol=None, **given)
    assert learner.settings_["optimizer"] == "adam"
    assert all(learner.settings_.get(name, value) == value for name, value in given.items())


def test_with_max_iter_every_row_is_trained_on():
    learner = fitted("trained", max_iter=3, learning_rate=0, tol=None)
    assert learner.loss_curve_ == pytest.approx([log_loss(Y, learner.predict_proba(X))] * 3)
    assert "val_loss" not in fitted("trained", max_iter=3, tol=None).history_[0]
    assert "val_loss" in fitted("trained").history_[0]


@pytest.mark.parametrize("standardize", ["auto", False])
def test_a_linear_model_converges_on_raw_columns(standardize):
    x, y = load_diabetes(return_X_y=True, scaled=False)
    best = LinearRegression().fit(x, y).score(x, y)
    x *= np.logspace(-3, 3, 10)
    learner = oc.OnnxRegressor(oc.MLP((), standardize=standardize), random_state=0).fit(x, y)
    assert learner.score(x, y) == pytest.approx(best, abs=1e-4)


def test_a_new_mlp_learns_a_raw_table():
    x, y = load_breast_cancer(return_X_y=True)
    assert oc.OnnxClassifier(random_state=0).fit(x[::2], y[::2]).score(x[1::2], y[1::2]) > 0.95


def test_a_penalty_takes_the_place_of_the_decay():
    assert fitted("new").settings_["optimizer"].weight_decay == 0.3
    assert fitted("new", penalty="l2").settings_["optimizer"] == "adam"


def test_the_batch_fits_in_memory_at_the_longest_row(monkeypatch):
    monkeypatch.setattr(defaults, "MEMORY", 20_000)
    learner = oc.OnnxClassifier(oc.Head(ENCODER), max_iter=0)
    rows = IDS, np.tile(IDS, 10), np.tile(IDS, 1000)
    short, long, huge = (learner.fit(x, Y).settings_["batch_size"] for x in rows)
    assert short == 32 and huge == 1
    assert 1 < long <= 20_000 // (3 * 60 * 4 * 4)  # three float32 tensors of 60 x 4


def test_batches_train_with_no_settings():
    batches = [(X[i : i + 16], Y[i : i + 16]) for i in range(0, 160, 16)]
    listed = oc.OnnxClassifier(random_state=0).fit(batches)
    assert listed.score(X, Y) > 0.9
    again = oc.OnnxClassifier(random_state=0, **listed.settings_).fit(batches)
    assert again.loss_curve_ == listed.loss_curve_
    assert oc.OnnxClassifier(MODEL).fit(iter(batches)).n_iter_ == 1


def test_a_search_may_have_auto_among_its_values():
    learner = oc.OnnxClassifier(MODEL, random_state=0, max_iter=20, tol=None)
    search = GridSearchCV(learner, {"learning_rate": [1e-9, "auto"]}, cv=2).fit(X, Y)
    assert search.best_estimator_.learning_rate == "auto"
    assert isinstance(search.best_estimator_.settings_["learning_rate"], t.Warmup)


def test_the_settings_are_shown(capsys):
    learner = fitted("head", verbose=1)
    for text in ("".join(capsys.readouterr()), learner._repr_html_()):
        assert "CosineDecay" in text and "clip_norm" in text


def test_a_checkpoint_keeps_its_settings_when_the_rule_changes(tmp_path, monkeypatch):
    whole = fitted("head")
    fitted("head", checkpoint=t.Checkpoint(tmp_path, keep=100))
    for path in sorted(tmp_path.glob("epoch-*"))[3:]:
        path.unlink()
    monkeypatch.setitem(defaults.RATES, "new", (1, 1, 1))
    monkeypatch.setitem(defaults.PACES, "small", defaults.Pace(5, 5, (5, 5)))
    resumed = fitted("head", checkpoint=tmp_path)
    assert resumed.loss_curve_ == pytest.approx(whole.loss_curve_)
    assert_close(resumed.weights_, whole.weights_, atol=1e-6)


def test_a_small_model_that_knows_nothing_trains_as_a_new_one_but_wrong_labels_do_not_fool_it():
    answers = fitted("trained", max_iter=0).predict(X)
    noisy = np.where(np.arange(160) % 4, answers, (answers + 1) % 3)
    epochs = [
        oc.OnnxClassifier(MODEL, early_stopping=False, tol=None).fit(X, y).n_iter_
        for y in (answers, noisy, (answers + 1) % 3)
    ]
    assert epochs[0] == epochs[1] < epochs[2]
