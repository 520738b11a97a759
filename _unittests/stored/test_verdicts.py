"""A stored run goes on with its own verdicts on which tensors are weights, not with today's."""

import pickle
import shutil
from pathlib import Path

import pytest

from onnxcustom import LoRA, OnnxRegressor
from onnxcustom.adapters import layers
from onnxcustom.analysis import padding, structure
from onnxcustom.exceptions import CheckpointError

from support import normal
from support.fitting import same_weights
from support.released import IDS, QUICK, judged_otherwise

STORED = Path(__file__).parents[1] / "data" / "released_2"
Y, THEN, NOW = normal(12, 2), {"words", "scale", "v", "pick"}, {"words", "token", "v"}


def learner(model=None, **settings):
    return OnnxRegressor(model or judged_otherwise(), **QUICK | settings)


def trained(fitted):
    before = fitted.weights_
    after = fitted.partial_fit(IDS, Y).weights_
    return {k for k, w in after.items() if k not in before or (w != before[k]).any()}


def released(form, tmp_path):
    if form == "pickle":
        return pickle.loads((STORED / "judged_otherwise.pkl").read_bytes())
    default = OnnxRegressor(judged_otherwise(), random_state=0)
    if form == "step":
        return default.load_state(STORED / "judged_otherwise.step", IDS, Y)
    return default.load_checkpoint(
        shutil.copytree(STORED / "judged_otherwise.checkpoint", tmp_path / "c")
    )


@pytest.mark.parametrize("form", ["pickle", "checkpoint", "step"])
def test_a_run_without_verdicts_keeps_its_weights_until_the_user_chooses(form, tmp_path):
    fitted = released(form, tmp_path)
    row = fitted.weights_["words"][0]
    assert trained(fitted) == THEN
    fitted = pickle.loads(pickle.dumps(fitted))
    assert trained(fitted) == THEN
    assert (fitted.weights_["words"][0] != row).all()
    again = OnnxRegressor(**fitted.get_params()).load_state(fitted.training_step(IDS, Y), IDS, Y)
    assert trained(again) == THEN
    assert trained(fitted.set_params(frozen="v")) == THEN - {"v"}
    assert trained(fitted.set_params(trainable=["token", "words"])) == {"token", "words"}


def test_a_run_without_verdicts_that_was_stored_with_other_patterns_follows_those():
    state = learner(trainable="words").fit(IDS, Y).set_params(trainable=None).__getstate__()
    del state["run"]["verdicts"]
    (fitted := learner()).__setstate__(state)
    assert trained(fitted) == NOW


@pytest.mark.parametrize(
    "model", [judged_otherwise(), LoRA(judged_otherwise(), 2)], ids=["", "LoRA"]
)
def test_a_change_of_the_rules_changes_no_stored_run(model, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(structure, "is_selection", lambda array: False)
        earlier.setattr(layers.CastIntegers, "at", lambda *place: None)
        earlier.setattr(padding, "_padding_row", lambda *facts: None)
        expected = learner(model, max_iter=3).fit(IDS, Y).weights_
        fitted = learner(model, checkpoint=tmp_path).fit(IDS, Y).set_params(checkpoint=None)
        pickled, step = pickle.dumps(fitted), fitted.training_step(IDS, Y)
    assert expected.keys() - learner(model).fit(IDS, Y).weights_.keys()
    same_weights(learner(model, checkpoint=tmp_path, max_iter=3).fit(IDS, Y).weights_, expected)
    same_weights(pickle.loads(pickled).partial_fit(IDS, Y).weights_, expected)
    assert trained(learner(model).load_state(step, IDS, Y)) == expected.keys()


def test_damaged_verdicts_are_refused():
    step = learner().training_step(IDS, Y)
    (entry,) = (entry for entry in step.model.metadata_props if "reasons" in entry.value)
    entry.value = '{"reasons": 3, "padding": {}}'
    with pytest.raises(CheckpointError, match="damaged"):
        learner().load_state(step, IDS, Y)
