"""Rates by pattern, weights that do not decay and unfreezing follow ``torch.optim``."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from onnxcustom import training as t
from onnxcustom.exceptions import CheckpointError

from support import normal, run
from support.fitting import classifier, cross_entropy, labels, torch_fit
from support.listening import Listener
from support.twins import assert_close, network, torch_twin

X, Y, MODEL = normal(12, 4), labels(12), network()
RATES = {"*2": 0.05, "*": t.Exponential(0.02, 0.8)}


def rates_of(learner, *data):
    listener = Listener(per_step=True)
    learner.set_callbacks(listener).fit(*data or (X, Y))
    return [record["learning_rate"] for record in listener.steps]


def test_rates_and_decay_by_pattern():
    twin = torch_twin(MODEL)
    groups = [
        {"params": [p], "lr": 0.05 if "2" in name else 0.02, "weight_decay": 0.5 * ("w" in name)}
        for name, p in twin.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups)
    schedule = LambdaLR(optimizer, [lambda step: 0.8**step] * 2 + [lambda step: 1] * 2)
    optimizer.register_step_post_hook(lambda *_: schedule.step())
    torch_fit(twin, optimizer, X, Y)
    update = t.AdamW(weight_decay=0.5, exclude="b*")
    learner = classifier(MODEL, optimizer=update, learning_rate=RATES).fit(X, Y)
    assert_close(learner.weights_, twin)
    last = learner.history_[-1]
    assert last["learning_rate"] == last["learning_rate_*2"] == 0.05
    assert last["learning_rate_*"] == pytest.approx(0.02 * 0.8**5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("adam", torch.optim.Adam), (t.SGD(0.9), lambda p, lr: torch.optim.SGD(p, lr, 0.9))],
)
def test_freezing_and_unfreezing_keep_each_weights_state(ours, theirs):
    twin, learner = torch_twin(MODEL), classifier(MODEL, optimizer=ours, learning_rate=0.05)
    optimizer = theirs(twin.parameters(), 0.05)
    for frozen in (["w1", "b1"], ["w1"], [], ["w2", "b1"], [], []):
        for name, parameter in twin.named_parameters():
            parameter.requires_grad = name not in frozen
        torch_fit(twin, optimizer, X, Y, epochs=1)
        learner = pickle.loads(pickle.dumps(learner)).set_params(frozen=frozen).partial_fit(X, Y)
    assert_close(learner.weights_, twin)

    step = learner.training_step(X, Y)
    results = run(step.model, step.state | {"x": X[:4], "target": Y[:4]})
    torch_fit(twin, optimizer, X[:4], Y[:4], epochs=1)
    assert_close({name: results[f"{name}_next"] for name in learner.weights_}, twin)


@pytest.mark.parametrize(
    "rate", [t.CosineDecay(0.1, steps=99), t.ReduceOnPlateau(0.1, patience=0, threshold=0.9)]
)
def test_unfreezing_starts_the_schedule_again(rate):
    learner = classifier(MODEL, learning_rate=rate, frozen=["w1"], warm_start=True, max_iter=3)
    first = rates_of(learner)
    assert first[-1] < first[0]
    assert rates_of(learner.set_params(frozen=[])) == first


def test_a_new_fit_forgets_the_counts_of_earlier_phases():
    learner = classifier(MODEL, optimizer="adam", frozen=["w1"]).fit(X, Y)
    learner.set_params(frozen=[]).partial_fit(X, Y).fit(X, Y)
    assert_close(learner.weights_, classifier(MODEL, optimizer="adam").fit(X, Y).weights_, atol=0)


def test_unfreezing_keeps_the_average():
    twin, learner = torch_twin(MODEL), classifier(MODEL, average=t.EMA(0.8))
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    average = AveragedModel(twin, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    optimizer.register_step_post_hook(lambda *_: average.update_parameters(twin))
    for frozen in (["w1"], []):
        twin.w1.requires_grad = not frozen
        torch_fit(twin, optimizer, X, Y, cross_entropy, epochs=1)
        learner.set_params(frozen=frozen).partial_fit(X, Y)
    assert_close(learner.weights_, average.module)


def test_groups_of_one_pattern_cut_its_rate_once():
    rate = t.ReduceOnPlateau(0.1, factor=0.5, patience=0, threshold=0.9)
    learner = classifier(MODEL, optimizer=t.AdamW(exclude="b*"), learning_rate=rate, max_iter=4)
    assert [r["learning_rate"] for r in learner.fit(X, Y).history_] == [0.1, 0.1, 0.05, 0.025]


def test_groups_resume_and_their_order_counts(tmp_path):
    rates = {"w*": t.ReduceOnPlateau(0.1, patience=0, threshold=0.5), "*2": 0.05, "*": 0.01}
    params = {"optimizer": t.AdamW(exclude=["b1"]), "learning_rate": rates, "max_iter": 4}
    classifier(MODEL, checkpoint=tmp_path, **params | {"max_iter": 2}).fit(X, Y)
    resumed = classifier(MODEL, checkpoint=tmp_path, **params).fit(X, Y)
    assert_close(resumed.weights_, classifier(MODEL, **params).fit(X, Y).weights_, atol=0)
    with pytest.raises(CheckpointError, match="differs in learning_rate"):
        resumed.set_params(learning_rate={k: rates[k] for k in ("*2", "w*", "*")}).fit(X, Y)


def test_a_search_over_groups():
    grid = {"learning_rate": [RATES, {"*": 0.0}], "optimizer__exclude": ["b*"]}
    search = GridSearchCV(classifier(MODEL, optimizer="adamw"), grid, scoring="neg_log_loss", cv=2)
    assert len(set(search.fit(X, Y).cv_results_["mean_test_score"])) == 2


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"learning_rate": {"w3": 0.1, "*": 0.1}}, "no weight matches 'w3'.*nearest.*'w"),
        ({"learning_rate": {"w*": 0.1}}, r"no pattern matches \['b.', 'b.'\]. End it"),
        ({"learning_rate": {"*": 0.1, "w2": 0.2}}, "earlier patterns take all .* 'w2'"),
        ({"learning_rate": {}}, "patterns of weights as its keys"),
        ({"learning_rate": {"*": -1}}, r"learning_rate\['\*'\] must be a number of at least 0"),
        ({"learning_rate": {"*": 0.1}, "optimizer": "lbfgs"}, "sizes its own steps"),
        ({"optimizer": t.AdamW(exclude="*bias")}, r"exclude: no weight matches '\*bias'"),
        ({"optimizer": t.AdamW(exclude=3)}, "exclude must be a list of names"),
        ({"learning_rate": t.CosineDecay(steps="all")}, "unless 'auto'"),
    ],
)
def test_mistakes_are_named(params, message):
    with pytest.raises(ValueError, match=message):
        classifier(MODEL, **params).fit(X, Y)


def test_a_pattern_may_be_for_weights_that_are_frozen():
    learner = classifier(MODEL, learning_rate={"*1": 0.5, "*2": 0.1}, frozen="*1").fit(X, Y)
    assert_close(learner.weights_, classifier(MODEL, frozen="*1").fit(X, Y).weights_, atol=0)


def cosine(steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    schedule = CosineAnnealingLR(optimizer, steps)
    optimizer.register_step_post_hook(lambda *_: schedule.step())
    return [(schedule.get_last_lr()[0], optimizer.step())[0] for _ in range(steps)]


@pytest.mark.filterwarnings("ignore:Detected call")
def test_a_schedule_spans_each_fit():
    rate = t.Warmup(t.CosineDecay(0.1, "auto"), 0.2)
    learner = classifier(MODEL, learning_rate=rate, max_iter=5, batch_size=6, warm_start=True)
    assert rates_of(learner) == pytest.approx([0.05, 0.1, *cosine(8)])
    learner = pickle.loads(pickle.dumps(learner)).set_params(max_iter=3)
    assert rates_of(learner) == pytest.approx([0.1, *cosine(5)])

    learner = classifier(MODEL, learning_rate={"*": t.CosineDecay(0.1, "auto")}, accumulate=2)
    assert rates_of(learner.set_params(batch_size=5))[1::3] == pytest.approx(cosine(4)[::2])
    batches = [(X[:5], Y[:5]), (X[5:], Y[5:])]
    learner.set_params(batch_size="auto", accumulate=1)
    assert rates_of(learner, batches) == pytest.approx(cosine(4))


def test_a_span_resumes(tmp_path):
    params = {"learning_rate": t.Warmup(t.CosineDecay(0.1, "auto"), 0.25), "max_iter": 4}
    learner = classifier(MODEL, checkpoint=tmp_path, **params)
    with pytest.warns(UserWarning, match="interrupted"):
        learner.set_callbacks(Listener(stop_step=8, error=KeyboardInterrupt)).fit(X, Y)
    expected = classifier(MODEL, **params).fit(X, Y).weights_
    np.testing.assert_equal(learner.set_callbacks().fit(X, Y).weights_, expected)


def test_a_span_needs_an_end():
    learner = classifier(MODEL, learning_rate=t.Warmup(0.1, 0.5), batch_size="auto", max_iter=1)
    for method in (learner.partial_fit, learner.training_step):
        with pytest.raises(ValueError, match="cannot know when training will end"):
            method(X, Y)
    with pytest.raises(ValueError, match="do not tell how many"):
        learner.fit(iter([(X, Y)]))
    with pytest.raises(ValueError, match="spans a fit"):
        learner.learning_rate(0)
