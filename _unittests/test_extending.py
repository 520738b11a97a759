"""The manual's new job and new kind of X get all that the package's own have."""

import importlib
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone

from onnxcustom import DistilledClassifier, OnnxClassifier
from onnxcustom.processors import base

from support import normal, parse
from support.fitting import same_weights

PAGE = (Path(__file__).parents[1] / "_doc/extending.md").read_text()
BLOCKS = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
JOB, KIND = (next(code for code in BLOCKS if mark in code) for mark in ("(Task)", "(Processor)"))
CODES = np.random.default_rng(0).integers(0, 4, (24, 3))
TEXTS, GRADES = ["".join("ACGT"[i] for i in row) for row in CODES], CODES[:, 0]
W = normal(12, 3)
MODEL = parse("g (float[N,3,4] dna) => (float[N,3] z) { x = Flatten(dna)  z = MatMul(x, w) }", w=W)
PLAIN = {"optimizer": "sgd", "learning_rate": 0.5, "shuffle": False, "tol": None, "random_state": 0}


@pytest.fixture(scope="module")
def grader(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("outside")).joinpath("grading.py").write_text(JOB + KIND)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("grading").OnnxGrader(MODEL, grades=4, max_iter=2, **PLAIN)
    base.REGISTERED.remove(sys.modules.pop("grading").DNA)


def test_each_takes_under_60_lines():
    assert max(code.count("\n") for code in (JOB, KIND)) < 60


def test_the_steps_are_those_of_pytorch(grader):
    w, x = torch.tensor(W, requires_grad=True), torch.eye(4)[CODES].flatten(1)
    above = (torch.tensor(GRADES)[:, None] > torch.arange(3)).float()
    for _ in range(2):
        loss = torch.nn.functional.binary_cross_entropy_with_logits(x @ w, above)
        w = (w - 0.5 * torch.autograd.grad(loss, w)[0]).detach().requires_grad_()
    fitted = clone(grader).fit(TEXTS, GRADES)
    assert_allclose(fitted.weights_["w"], w.detach(), atol=1e-6)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(x @ w, above)
    assert fitted.score(TEXTS, GRADES) == pytest.approx(-loss.item(), rel=1e-5)


def test_batches_pickles_and_checkpoints_give_the_same_weights(grader, tmp_path):
    whole = clone(grader).fit(TEXTS, GRADES, X_val=TEXTS[:5], y_val=GRADES[:5])
    assert whole.history_[-1]["val_loss"] == pytest.approx(-whole.score(TEXTS[:5], GRADES[:5]))
    half = clone(grader).set_params(max_iter=1, checkpoint=tmp_path).fit(TEXTS, GRADES)
    pickled = pickle.loads(pickle.dumps(half.set_params(checkpoint=None)))
    for other in (
        clone(grader).fit([(TEXTS, GRADES)]),
        pickled.partial_fit(TEXTS, GRADES),
        clone(grader).set_params(checkpoint=tmp_path).fit(TEXTS, GRADES),
        type(grader)().load_checkpoint(tmp_path),
    ):
        same_weights(other.weights_, whole.weights_)
        assert (other.predict(TEXTS) == whole.predict(TEXTS)).all()


def test_a_subclass_keeps_its_own_attributes_when_it_resumes(tmp_path):
    class Named(OnnxClassifier):
        def fit(self, X, y):
            self.task, (self.names_, codes) = "its own", np.unique(y, return_inverse=True)
            return super().fit(X, codes)

    X, named = np.eye(4, dtype=np.float32)[CODES], Named(MODEL, checkpoint=tmp_path, **PLAIN)
    named.set_params(max_iter=1).fit(X, np.array(list("abc"))[GRADES % 3])
    named.set_params(max_iter=2).fit(X, np.array(list("ABC"))[GRADES % 3])
    assert named.names_.tolist() == list("ABC") and named.n_iter_ == 2


def test_a_teacher_reads_the_new_kind_of_x(grader):
    teacher = parse(
        "g (float[N,3,4] dna) => (float[N,3] z) { x = Flatten(dna)  z = MatMul(x, w) }", w=-W
    )
    taught = (
        DistilledClassifier(OnnxClassifier(MODEL, max_iter=2, **PLAIN), teacher).fit(X)
        for X in (TEXTS, np.eye(4, dtype=np.float32)[CODES])
    )
    same_weights(*(student.weights_ for student in taught))
