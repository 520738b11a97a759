"""What each of the two ranks does in the tests of DataParallel, and the data that they share."""

import io
import os
import pickle
import signal
from contextlib import redirect_stderr
from unittest import mock

import numpy as np
import pytest
from scipy import sparse

from onnxcustom import (
    MLP,
    Images,
    OnnxClassifier,
    OnnxCTC,
    OnnxDetector,
    OnnxLearner,
    OnnxRegressor,
)
from onnxcustom import training as t

from support import normal, parse
from support.listening import Listener

BATCH, ROUNDS = 8, 4
X = normal(2 * BATCH * ROUNDS + 11, 6)
NAMES = np.array(["ash", "beech", "cedar"])[X[:, :3].argmax(1)]
WEIGHTS = np.random.default_rng(0).uniform(0.1, 3, len(X))
# Joined, the ranks' batches are consecutive rows. Rank 1 has a short last batch, and rank 0 none.
OWNER = np.r_[np.arange(2 * BATCH * ROUNDS) // BATCH % 2, [1] * 5, [-1] * 6]
NAMES[(OWNER == 0) & (NAMES == "cedar")] = "ash"
NAMES[(OWNER == 1) & (NAMES == "ash")] = "cedar"
WEIGHTS[:BATCH] = 0
HELD_OUT = np.flatnonzero(OWNER == -1)
PLAIN = {"max_iter": 3, "tol": None, "shuffle": False, "learning_rate": 0.02, "random_state": 0}

TWO_LAYERS = parse(
    "g (float[N,6] x) => (float[N,3] y) { p = MatMul(x, a) h = Tanh(p) y = MatMul(h, b) }",
    a=normal(6, 5),
    b=normal(5, 3),
)
TWO_HEADS = parse(
    """g (float[N,6] x) => (float[N,3] kind, float[N,1] size)
    { kind = MatMul(x, a) size = MatMul(x, b) }""",
    a=normal(6, 3),
    b=normal(6, 1),
)
TAGGER = parse(
    "g (float[N,3,2] x) => (float[N,3,4] y) { y = MatMul(x, w) }",
    w=normal(2, 4),
)
TAGS = np.where(X[:, :3] > 0.3, -100, np.abs(3 * X[:, 3:]).astype(int) % 4)
WIDE = sparse.random(len(X), 5000, 0.002, "csr", np.float32, random_state=0)


def classifier(model=None, **params):
    return OnnxClassifier(model or MLP((7,), "tanh"), **PLAIN | {"batch_size": BATCH} | params)


SAME_AS_ONE = {
    "adam": (classifier(), X, NAMES, None),
    "weighted": (
        classifier(optimizer=t.SGD(0.9), class_weight="balanced", penalty="l2", clip_norm=0.3),
        *(X, NAMES, WEIGHTS),
    ),
    "accumulated": (classifier(optimizer="sgd", accumulate=2, average=t.EMA(0.5)), X, NAMES, None),
    "frozen_trunk": (classifier(TWO_LAYERS, frozen="a", average=t.SWA(2)), X, NAMES, None),
    "ignored_tags": (classifier(TAGGER, optimizer="sgd"), X.reshape(-1, 3, 2), TAGS, None),
    "sparse": (classifier(optimizer="sgd"), WIDE, NAMES, None),
    "float64": (OnnxRegressor(batch_size=BATCH, **PLAIN), X.astype(float), X[:, :2], None),
    "standardized": (
        OnnxRegressor(MLP((4,), standardize=True), batch_size=BATCH, **PLAIN),
        *(50 * X.astype(float) + OWNER[:, None], 1e5 * X[:, 0], WEIGHTS),
    ),
    "two_heads": (
        OnnxLearner(TWO_HEADS, batch_size=BATCH, **PLAIN),
        *(X, np.rec.fromarrays([NAMES, X[:, 0]], names="kind,size"), WEIGHTS),
    ),
}
STOPPING = {"early_stopping": True, "max_iter": 200, "tol": 1e-4, "n_iter_no_change": 3}
STOPPING |= {"learning_rate": t.ReduceOnPlateau(0.1, patience=1)}
NORMALISED = parse(
    """g (float[N,6] x) => (float[N,3] y) {
        h, m, v = BatchNormalization<training_mode=1, momentum=0.5>(x, scale, bias, mean, variance)
        y = MatMul(h, w) }""",
    **{name: np.ones(6, "f") for name in ("scale", "variance")},
    **{name: np.zeros(6, "f") for name in ("bias", "mean")},
    w=normal(6, 3),
)
DROPPED = parse(
    "g (float[N,64] x) => (float[N,1] y) { h = Dropout(x, ratio, on) y = MatMul(h, w) }",
    ratio=np.float32(0.5),
    on=True,
    w=np.zeros((64, 1), "f"),
)


def parallel(learner):
    from onnxcustom.integrations.mpi import DataParallel  # which starts MPI

    return DataParallel(learner)


def fit(rank, learner, X=X, y=NAMES, weights=None, **held_out):
    own = np.flatnonzero(rank == OWNER)
    weights = None if weights is None else weights[own]
    return parallel(learner).fit(X[own], y[own], weights, **held_out).estimator_


def same_as_one(rank, folder):
    return {name: fit(rank, *case) for name, case in SAME_AS_ONE.items()}


def detector(batch_size):
    from support import detectors, fitting  # which import PyTorch

    X, y = detectors.squares(4)
    y = [row | {"labels": [name] * len(row["boxes"])} for row, name in zip(y, "abab")]
    params = fitting.PLAIN | {"learning_rate": 0.01, "batch_size": batch_size}
    return OnnxDetector(Images(detectors.export("v8"), augment=False), **params), X, y


def detection(rank, folder):
    """Each rank has seen only one of the classes."""
    learner, X, y = detector(2)
    return parallel(learner).fit(X[rank::2], y[rank::2]).estimator_


def transcriber(batch_size):
    from support import fitting, transcribers  # which import PyTorch

    y, params = ["ax", "by b", "x", "ccy"], fitting.PLAIN | {"batch_size": batch_size}
    return OnnxCTC(transcribers.paddle(), **params), transcribers.lines(y), y


def transcription(rank, folder):
    """Each rank brings a new character."""
    learner, X, y = transcriber(2)
    return parallel(learner).fit(X[rank::2], y[rank::2]).estimator_


def given_validation(rank, folder):
    own = HELD_OUT[:1] if rank else HELD_OUT[1:]
    return fit(rank, classifier(**STOPPING), X_val=X[own], y_val=NAMES[own])


def own_validation(rank, folder):
    return fit(rank, classifier(**STOPPING, shuffle=True, random_state=None))


def mixed_precision(rank, folder):
    return fit(rank, classifier(precision="mixed"))


def statistics(rank, folder):
    return fit(rank, classifier(NORMALISED, max_iter=1))


def dropout(rank, folder):
    learner = OnnxRegressor(DROPPED, **PLAIN | {"max_iter": 1, "optimizer": "sgd"})
    return parallel(learner).fit(np.ones((1, 64)), [1.0]).estimator_.weights_["w"]


def warm_start(rank, folder):
    both = parallel(classifier(max_iter=1, warm_start=True))
    for _ in range(3):
        both.fit(X[rank == OWNER], NAMES[rank == OWNER])
    return both.estimator_


class Copier(Listener):
    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        self.copy = pickle.dumps(fitted_estimator.set_callbacks())


def watched(rank, folder):
    listener, copier = Listener(stop_step=7), Copier()
    with redirect_stderr(io.StringIO()) as shown:
        learner = fit(rank, classifier(verbose=1).set_callbacks(listener, copier))
    return learner.set_callbacks(), len(listener.steps), shown.getvalue(), vars(copier).get("copy")


def ctrl_c(rank, folder):
    class Interrupter(Listener):
        def on_step_end(self, estimator, context, record):
            if record["step"] == 7:
                signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.warns(UserWarning, match="interrupted"):
        return fit(rank, classifier().set_callbacks(Interrupter(per_step=True))).set_callbacks()


def bad_data(rank, folder):
    return fit(rank, classifier(), X * (np.inf if rank else 1))


def bad_batch(rank, folder):
    model = parse(
        "g (int64[N] x) => (float[N,3] y) { y = Gather(w, x) }",
        w=normal(4, 3),
    )
    indices = np.zeros(len(X), np.int64)
    indices[7 * BATCH] = 9
    return fit(rank, classifier(model), indices)


def bad_callback(rank, folder):
    return fit(rank, classifier().set_callbacks(Listener(stop_step=3, error=KeyError("mine"))))


def unpicklable_error(rank, folder):
    class Local(Exception):
        pass

    try:
        fit(rank, classifier().set_callbacks(Listener(stop_epoch=1, error=Local("mine"))))
    except Local:
        raise RuntimeError("Local: mine") from None


def one_leaves(rank, folder):
    return fit(rank, classifier().set_callbacks(Listener(stop_step=3, error=KeyboardInterrupt())))


def divergence(rank, folder):
    learner = OnnxRegressor(**PLAIN | {"optimizer": "sgd", "learning_rate": 1e3, "batch_size": 8})
    return fit(rank, learner, y=X[:, 0])


def other_settings(rank, folder):
    return fit(rank, classifier(learning_rate=0.1 + rank))


def other_arguments(rank, folder):
    return fit(rank, classifier(), weights=WEIGHTS if rank else None)


def other_columns(rank, folder):
    return fit(rank, classifier(), X[:, rank:])


def lbfgs(rank, folder):
    return fit(rank, OnnxClassifier(optimizer="lbfgs"))


def not_a_learner(rank, folder):
    return fit(rank, MLP())


def batches_of(rank):
    own = np.flatnonzero(rank == OWNER)
    return [(X[rows], NAMES[rows]) for rows in np.split(own, range(BATCH, len(own), BATCH))]


def stream(rank, folder):
    held_out = HELD_OUT[rank::2]
    learner = classifier(batch_size="auto", accumulate=2)
    validation = [(X[held_out], NAMES[held_out])]
    return parallel(learner).fit(batches_of(rank), X_val=validation).estimator_


def no_batches(rank, folder):
    learner = classifier(batch_size="auto", max_iter=1)
    return parallel(learner).fit(iter(batches_of(rank) * rank))


def checkpointed(rank, folder, **params):
    params = {"checkpoint": folder / f"rank{rank}", "max_iter": 4, "shuffle": True} | params
    return classifier(**params)


def uninterrupted(rank, folder):
    return fit(rank, checkpointed(rank, folder, checkpoint=None))


def killed(rank, folder):
    """Rank 1 dies in the third epoch."""
    from onnxcustom.integrations.mpi._ranks import Ranks

    add_up, steps = Ranks.add_up, iter(range(100))

    def add_up_or_die(ranks, array):
        if rank == 1 and next(steps) == 12:
            os.kill(os.getpid(), signal.SIGKILL)
        add_up(ranks, array)

    Ranks.add_up = add_up_or_die
    return fit(rank, checkpointed(rank, folder))


def resumed(rank, folder):
    listener = Listener()
    learner = fit(rank, checkpointed(rank, folder, random_state=None).set_callbacks(listener))
    return learner, [record["epoch"] for record in listener.epochs]


def other_shard(rank, folder):
    return fit(rank, checkpointed(rank, folder), X + rank)


def small_messages(rank, folder):
    """With the limit on the size of a message scaled down from 2 GiB."""
    from mpi4py import MPI

    from onnxcustom.integrations.mpi import _ranks

    class Limited(MPI.Intracomm):
        def bcast(self, item):
            assert len(pickle.dumps(item)) <= 100
            return super().bcast(item)

        def Bcast(self, array):
            assert array.size <= 100
            super().Bcast(array)

        def Allreduce(self, place, array, *operation):
            assert array.size <= 100
            super().Allreduce(place, array, *operation)

    with mock.patch.object(_ranks, "_PIECE", 100):
        ranks, total = _ranks.Ranks(Limited(MPI.COMM_WORLD)), np.arange(250.0)
        ranks.add_up(total)
        return ranks.first({"state": np.arange(250.0) + rank})["state"], total
