"""Nothing outlives its learner. ``_doc/bench/endurance.py`` measures the memory of long runs."""

import gc
import weakref
from collections import Counter
from pathlib import Path

import pytest

from onnxcustom import MLP, OnnxClassifier

from support import damage, normal

X = normal(40, 4)
Y = X[:, :3].argmax(1)


def census():
    """How many objects of each class of ours are alive."""
    gc.collect()
    kinds = map(type, gc.get_objects())
    ours = (kind for kind in kinds if str(getattr(kind, "__module__", "")).startswith("onnxcustom"))
    # Types are the keys of a cache of bounded size.
    return Counter(k.__name__ for k in ours if not k.__module__.endswith((".types", ".schemas")))


def held():
    """The threads and the open files of this process."""
    return {path for kind in ("task", "fd") for path in Path("/proc/self", kind).iterdir()}


def use_learners(folder):
    batches = [(X[:20], Y[:20]), (X[20:], Y[20:])]
    for params, data in [
        ({"early_stopping": True, "average": "swa", "checkpoint": folder}, (X, Y)),
        ({"optimizer": "lbfgs"}, (X, Y)),
        ({"warm_start": True}, (batches,)),
    ]:
        OnnxClassifier(MLP(()), max_iter=2, tol=None, n_threads=2, **params).fit(*data).predict(X)
    with pytest.raises(ValueError, match="NaN"):
        OnnxClassifier(MLP(()), n_threads=2).fit([*batches, (X * float("nan"), Y)])


@damage.linux
def test_learners_leave_no_object_thread_or_open_file(tmp_path):
    use_learners(tmp_path / "first")
    objects, before = census(), held()
    use_learners(tmp_path / "second")
    assert not census() - objects
    assert len(held()) <= len(before)


def test_partial_fit_keeps_neither_its_batches_nor_more_of_anything():
    learner, seen = OnnxClassifier(MLP(())), []

    def go_on():
        for rows in range(1, 41):
            seen.append(weakref.ref(x := X[:rows].copy()))
            learner.partial_fit(x, Y[:rows], classes=[0, 1, 2]).predict(x)

    go_on()
    objects = census()
    go_on()
    assert not census() - objects
    assert not any(reference() is not None for reference in seen[:-2])
