"""What was released stays: the public names and their arguments, and the stored pickles.

Run as a script, this records the present API, and a fixture for a pickle format that has none yet.
"""

import importlib
import inspect
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

import onnxcustom as oc
from onnxcustom import training as t
from onnxcustom.stored import archive, pickling
from onnxcustom.training import base

from support import normal, pickled
from support.twins import network

DATA = Path(__file__).parent / "data"
MODULES = ["", ".training", ".datasets", ".exceptions", ".extending", ".testing"]
MODULES += [f".integrations.{name}" for name in ("mpi", "skl2onnx", "tensorboard", "torch")]
PRIVATE = re.compile(r"_(?!_call__$).*|set_\w+_request|set_output")
"""With the methods that scikit-learn writes into our classes."""


def public_api():
    """A line for each name and member, with the kind and the default of each of its arguments."""
    for module in (importlib.import_module(f"onnxcustom{suffix}") for suffix in MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + signature(thing)
            for member in dir(thing) if inspect.isclass(thing) else ():
                owner = next(cls for cls in thing.__mro__ if member in vars(cls))
                is_ours = owner.__module__.startswith("onnxcustom")
                is_shown = member not in getattr(thing, "__dataclass_fields__", ())  # as arguments
                if is_ours and is_shown and not PRIVATE.fullmatch(member):
                    yield f"{path}.{member}{signature(getattr(thing, member))}"


def signature(thing):
    code = thing.__init__ if inspect.isclass(thing) else thing
    if not (inspect.isfunction(code) or inspect.ismethod(code)):
        return ""
    parameters = inspect.signature(code).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def test_the_public_api_is_as_recorded():
    """A line may be added, or gain an optional argument. Any other change breaks programs."""
    assert sorted(public_api()) == (DATA / "public_api.txt").read_text().splitlines()


def fitted_learners():
    X = normal(12, 4)
    labels, numbers = np.array(["a", "b", "c"] * 4), normal(12, 3)
    rate = t.Warmup(t.ReduceOnPlateau(0.1), 2)
    quick = {"max_iter": 2, "tol": None, "batch_size": 5, "random_state": 0}
    student = oc.OnnxClassifier(oc.MLP((3,)), **quick)
    linear = LogisticRegression().fit(X, labels == "a")
    teacher = oc.from_sklearn(Ridge().fit(X, numbers), X).model
    for learner, y in (
        (oc.OnnxClassifier(oc.MLP((3,)), learning_rate=rate, average=t.EMA(0.5), **quick), labels),
        (oc.OnnxClassifier(oc.Head(oc.LoRA(network(), 2)), penalty=t.L2(), **quick), labels),
        (oc.from_sklearn(linear, X, optimizer=t.SGD(0.9), **quick), labels == "a"),
        (oc.OnnxRegressor(network(), loss=t.Huber(0.5), precision="mixed", **quick), numbers),
        (oc.OnnxLearner(network(), loss={"y": (t.Quantile(), 2.0)}, **quick), {"y": numbers}),
        (oc.DistilledClassifier(student, [network()]), np.arange(12) % 3),
        (oc.DistilledRegressor(oc.OnnxRegressor(network(), **quick), [teacher]), numbers),
    ):
        yield learner.fit(X, y), X, y


@pytest.mark.parametrize("version", range(1, pickling.FORMAT + 1))
def test_a_stored_pickle_predicts_and_trains_on(version):
    for stored, X, y, before, after in pickle.loads((DATA / f"pickles_{version}.pkl").read_bytes()):
        learner = pickle.loads(stored)
        np.testing.assert_allclose(answer(learner, X), before, atol=1e-5)
        assert learner.n_iter_ == 2 and learner.to_onnx().graph.node
        np.testing.assert_allclose(answer(learner.partial_fit(X, y), X), after, atol=1e-4)


OBJECTS = pickle.loads((DATA / "objects_1.pkl").read_bytes())


@pytest.mark.parametrize("name", OBJECTS)
def test_a_stored_object_does_what_it_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored, expected = OBJECTS[name]
    np.testing.assert_allclose(pickled.use(pickle.loads(stored)), expected, 1e-4, 1e-6)


def answer(learner, X):
    found = getattr(learner, "predict_proba", learner.predict)(X)
    return found["y"] if isinstance(found, dict) else found


def test_each_checkpoint_format_has_a_fixture():
    """test_checkpoints.py resumes from them."""
    expected = {DATA / f"checkpoints_{version}" for version in range(1, archive.FORMAT + 1)}
    assert set(DATA.glob("checkpoints_*")) == expected


@pytest.mark.parametrize(
    ("thing", "module"),
    [(oc.OnnxRegressor(), pickling), (t.Adam(), base)],
    ids=["learner", "component"],
)
def test_a_pickle_in_a_newer_format_is_refused(thing, module, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(module, "FORMAT", 99)
        stored = pickle.dumps(thing)
    with pytest.raises(ValueError, match=r"format 99 by a newer onnxcustom.*Upgrade"):
        pickle.loads(stored)


if __name__ == "__main__":
    (DATA / "public_api.txt").write_text("\n".join(sorted(public_api())) + "\n")
    if not (fixture := DATA / f"pickles_{pickling.FORMAT}.pkl").exists():
        cases = [
            (pickle.dumps(m), X, y, answer(m, X), answer(m.partial_fit(X, y), X))
            for m, X, y in fitted_learners()
        ]
        fixture.write_bytes(pickle.dumps(cases))
