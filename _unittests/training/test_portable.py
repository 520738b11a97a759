"""A training step that is saved, run by ONNX's reference evaluator, and loaded back."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from onnxcustom import MLP, OnnxClassifier, OnnxLearner, OnnxRegressor
from onnxcustom import training as t
from onnxcustom.exceptions import CheckpointError
from onnxcustom.training import TrainingStep

from support import normal, parse

FIXTURE = Path(__file__).parents[1] / "data/training_step_1"
X = normal(20, 4)
NUMBERS = X[:, :3].argmax(1)
NAMES = np.array(["ash", "beech", "cedar"])[NUMBERS]
PLAIN = {"max_iter": 1, "batch_size": 8, "shuffle": False, "tol": None, "learning_rate": 0.05}
NORMALISED = parse(
    """g (float[N,4] x) => (float[N,3] y) {
        p = MatMul(x, a)
        h, m, v = BatchNormalization<training_mode=1>(p, scale, bias, mean, variance)
        d = Dropout(h, ratio, on)
        y = MatMul(d, b) }""",
    **{name: np.ones(5, "f") for name in ("scale", "variance")},
    **{name: np.zeros(5, "f") for name in ("bias", "mean")},
    **{"a": normal(4, 5), "b": normal(5, 3), "ratio": np.float32(0.25), "on": True},
)


def classifier(model=None, **params):
    return OnnxClassifier(
        model or MLP((5,), standardize=False), **PLAIN | {"random_state": 0} | params
    )


def train_elsewhere(folder, *columns):
    """One epoch, by the manifest alone and with nothing of this library."""
    manifest = json.loads((folder / "manifest.json").read_text())
    buffer = bytearray((folder / "state.bin").read_bytes())
    state = {
        entry["name"]: np.ndarray(entry["shape"], entry["dtype"], buffer, entry["offset"])
        for entry in manifest["state"]
    }
    assert all(
        e["offset"] % 8 == 0 and e["bytes"] == state[e["name"]].nbytes for e in manifest["state"]
    )
    onnx.checker.check_model(folder / "step.onnx", full_check=True)
    evaluator = ReferenceEvaluator(str(folder / "step.onnx"))
    for start in range(0, len(X), 8):
        batch = {
            entry["name"]: column[start : start + 8].astype(entry["dtype"])
            for entry, column in zip(manifest["inputs"], columns, strict=True)
        }
        results = evaluator.run([entry["output"] for entry in manifest["state"]], state | batch)
        for array, result in zip(state.values(), [np.array(result) for result in results]):
            array[...] = result
    (folder / "state.bin").write_bytes(buffer)


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize(
    "learner",
    [
        classifier(average=t.EMA(0.5), penalty="l2", clip_norm=0.5),
        classifier(optimizer=t.SGD(0.9), frozen="layer0.*", learning_rate=t.Exponential(0.1, 0.9)),
        classifier(NORMALISED, optimizer="sgd"),
    ],
    ids=["averaged", "frozen", "normalised"],
)
def test_an_epoch_elsewhere_is_an_epoch_here(learner, fitted, tmp_path):
    learner, expected = clone(learner), clone(learner)
    if fitted:
        learner.partial_fit(X, NAMES).predict(X)
        expected.partial_fit(X, NAMES)
    learner.training_step(X, NAMES).save(tmp_path)
    train_elsewhere(tmp_path, X, NUMBERS)
    learner.load_state(tmp_path, X, NAMES)
    for _ in range(2):  # the second time shows that the optimizer's state has come back too
        assert_same(learner.weights_, expected.partial_fit(X, NAMES).weights_)
        np.testing.assert_allclose(learner.predict_proba(X), expected.predict_proba(X), atol=2e-5)
        learner.partial_fit(X, NAMES)


def test_a_step_for_gpus_has_no_doubles_and_trains_the_same(tmp_path):
    learner = classifier(NORMALISED, learning_rate=t.Exponential(0.05, 0.9), average=t.EMA(0.5))
    step = learner.training_step(X, NAMES, target="gpu")
    inferred = onnx.shape_inference.infer_shapes(step.model).graph
    tensors = [*inferred.input, *inferred.value_info, *inferred.output]
    assert onnx.TensorProto.DOUBLE not in {x.type.tensor_type.elem_type for x in tensors}
    assert not {"LogSoftmax", "Size", "BitwiseXor"} & {node.op_type for node in inferred.node}
    step.save(tmp_path)
    train_elsewhere(tmp_path, X, NUMBERS)
    loaded = clone(learner).load_state(tmp_path, X, NAMES)
    assert_same(loaded.weights_, learner.fit(X, NAMES).weights_)
    with pytest.raises(ValueError, match="target must be 'cpu' or 'gpu', not 'cuda'"):
        learner.training_step(X, NAMES, target="cuda")


def test_a_float64_learner_takes_back_the_float32_state_of_a_step_for_gpus(tmp_path):
    learner, data = OnnxRegressor(MLP((5,)), **PLAIN, random_state=0), (X.astype(float), X[:, :2])
    with pytest.warns(UserWarning, match="trains it in float32"):
        learner.training_step(*data, target="gpu").save(tmp_path)
    train_elsewhere(tmp_path, *data)
    loaded = clone(learner).load_state(tmp_path, *data)
    assert loaded.weights_["layer0.weight"].dtype == np.float64
    assert_same(loaded.weights_, learner.fit(*data).weights_)


def test_a_regressor_in_float64(tmp_path):
    learner, data = OnnxRegressor(**PLAIN), (X.astype(float), X[:, :2])
    learner.set_params(random_state=0).training_step(*data).save(tmp_path)
    train_elsewhere(tmp_path, *data)
    loaded = clone(learner).set_params(random_state=None).load_state(str(tmp_path), *data)
    assert_same(loaded.weights_, learner.fit(*data).weights_)


def test_save_and_load_lose_nothing(tmp_path):
    step = classifier().fit(X, NAMES).training_step(X, NAMES)
    step.save(tmp_path / "new" / "folder")
    loaded = TrainingStep.load(tmp_path / "new" / "folder")
    np.testing.assert_equal(vars(loaded), vars(step))
    assert loaded.classes == {"target": ["ash", "beech", "cedar"]}
    assert repr(loaded) == "<TrainingStep on ['X', 'target'], with 13 tensors of state>"


def test_the_learner_does_not_share_the_steps_arrays():
    step = classifier().training_step(X, NAMES)
    learner = classifier().load_state(step, X, NAMES)
    step.state["layer0.weight"][:] = 7
    assert (learner.weights_["layer0.weight"] != 7).all()


def test_several_targets_have_their_own_classes():
    text = (
        "g (float[N,4] x) => (float[N,3] kind, float[N,1] size) {kind=MatMul(x,a) size=MatMul(x,b)}"
    )
    learner = OnnxLearner(parse(text, a=normal(4, 3), b=normal(4, 1)))
    y = {"kind": NAMES, "size": X[:, 0]}
    step = learner.training_step(X, y)
    assert step.classes == {"target.kind": ["ash", "beech", "cedar"]}
    assert_same(learner.load_state(step, X, y).weights_, {k: step.state[k] for k in "ab"})


def test_version_1_loads_and_is_still_what_is_written(tmp_path):
    """The fixture is this learner's step after one epoch."""
    learner = classifier(frozen="layer0.bias")
    shutil.copytree(FIXTURE, tmp_path / "old")
    train_elsewhere(tmp_path / "old", X, NUMBERS)
    loaded = clone(learner).load_state(tmp_path / "old", X, NAMES)
    assert_same(loaded.weights_, learner.set_params(max_iter=2).fit(X, NAMES).weights_)
    learner.training_step(X, NAMES).save(tmp_path)
    assert (tmp_path / "manifest.json").read_text() == (FIXTURE / "manifest.json").read_text()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("state.bin", lambda data: data[:-8], "state.bin has .* bytes"),
        ("state.bin", lambda data: data + bytes(8), "state.bin has .* bytes"),
        ("step.onnx", lambda data: data[:-9], "cannot load"),
        ("manifest.json", lambda data: data[:50], "cannot load"),
        ("manifest.json", lambda data: b"{}", "lacks the key 'format'"),
        ("manifest.json", lambda data: data.replace(b'ion": 1', b'ion": 2'), "it is version 2"),
        ("manifest.json", lambda data: data.replace(b'set": 0', b'set": 4'), "do not agree"),
        ("manifest.json", lambda data: data.replace(b"float", b",loat"), "cannot load"),
        ("manifest.json", lambda data: b"[" * 100_000, "cannot load"),
    ],
)
def test_a_damaged_folder_is_refused(name, change, message, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(change((FIXTURE / name).read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        TrainingStep.load(tmp_path)


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"manifest\.json"):
        TrainingStep.load(tmp_path)


@pytest.mark.parametrize(
    ("params", "y", "message"),
    [
        ({"optimizer": "sgd"}, NAMES, "to spare"),
        ({"model": MLP((6,))}, NAMES, r"'layer1.weight' is float32\[5, 3\] in the state"),
        ({"random_state": 1}, NAMES, "untrained tensors differ"),
        ({}, NUMBERS, "has the classes"),
    ],
)
def test_another_learners_state_is_refused(params, y, message):
    step = classifier(frozen="layer0.*").training_step(X, NAMES)
    learner = classifier(frozen="layer0.*", **params)
    with pytest.raises(CheckpointError, match=message):
        learner.load_state(step, X, y)
    with pytest.raises(NotFittedError):
        learner.predict(X)


def test_a_diverged_state_and_a_bare_dict_are_refused():
    step = classifier().training_step(X, NAMES)
    step.state["layer1.bias"][0] = np.nan
    with pytest.raises(CheckpointError, match=r"'layer1\.bias' is not finite"):
        classifier().load_state(step, X, NAMES)
    with pytest.raises(ValueError, match=r"step\.state\.update"):
        classifier().load_state(step.state, X, NAMES)


@pytest.mark.parametrize("params", [{"average": t.SWA(1)}, {"learning_rate": t.ReduceOnPlateau()}])
def test_what_acts_between_epochs_is_refused(params):
    with pytest.raises(ValueError, match="acts between epochs"):
        classifier(**params).training_step(X, NAMES)


@pytest.mark.parametrize("full_at", ["step.onnx", "state.bin"])
def test_a_failed_save_keeps_the_step_that_was_there(tmp_path, monkeypatch, full_at):
    def write_bytes(path, data, real=Path.write_bytes):
        real(path, data[:10] if path.name == full_at else data)
        if path.name == full_at:
            raise OSError("No space left on device")

    old, new = (OnnxRegressor(MLP((n,))).training_step(np.eye(2), np.eye(2)) for n in (2, 3))
    old.save(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(OSError, match="No space"):
        new.save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
