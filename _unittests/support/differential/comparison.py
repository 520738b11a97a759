"""Fits one model with and without the optional passes, and compares all that comes out."""

import pickle
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
from sklearn.base import clone

from onnxcustom import Head, LoRA, cache, describe
from onnxcustom.analysis.sizes import InputSizes
from onnxcustom.autodiff.rules import indexing
from onnxcustom.compiler import feeding, logits, pipeline, shared_trunk
from onnxcustom.data.batches import InMemory
from onnxcustom.estimators.route import Route
from onnxcustom.graph.builder import nodes_of, with_bodies
from onnxcustom.graph.rewriting import rewrite
from onnxcustom.passes.int8 import products
from onnxcustom.passes.memory import attention, masks, output_layer, unpacking
from onnxcustom.passes.simplify import simplify
from onnxcustom.runtime import Session, block_size
from onnxcustom.step import batching, buffers, network, stepper, tables
from onnxcustom.step.state import Key
from onnxcustom.training import SGD

from support import session, untraced

DEFINING = {
    *("inference_mode", "idle_dropout", "training_mode", "half_products", "rounding"),
    *("float_products", "int32_rounding", "requantized_moves", "cubic_layout", "single_step"),
    "int8",
}
"""The passes that say what is computed, or without which the runtime cannot compute it.

Every other one on a CPU is optional, a new one too.
"""
OPTIONAL = {
    entry.name
    for entry in pipeline.PASSES
    if entry.name not in DEFINING and entry.applies is not pipeline._on_gpu
}
SHORTCUTS = {"lifting", "frozen trunk", "shared trunk", "live rows"}
"""The rewrites that stand outside the pipeline."""
BATCH = 32
"""The fewest rows on which every pass applies."""
FIXED_ROWS = 2
"""Those of a model that is exported for a fixed batch."""
SETTINGS = {
    **{"optimizer": SGD(momentum=0.5), "learning_rate": 1e-3, "batch_size": BATCH, "max_iter": 1},
    **{"shuffle": False, "tol": None, "n_threads": 1, "random_state": 0},
}
"""The momentum is a sum of the gradients themselves, with none of the weights' rounding."""
_THRESHOLDS = [
    (attention, "QUERIES", 4),
    (buffers, "_SMALL", 200),
    (indexing, "_SHORT_TABLE", 8),
    (logits, "PIECE", 1 << 10),
    (masks, "LARGE", 16),
    (output_layer, "WIDE", 40),
    (shared_trunk, "LEAST_MODEL", 1),
    (shared_trunk, "_POSITIONS", 8),
    (shared_trunk, "_PER_THREAD", 8),
    (products, "LEAST_SIDE", 12),
    (tables, "_LEAST_IDLE", 201),
    (unpacking, "SLAB", 1 << 10),
]
"""With these, a tiny model goes the ways of a large one."""

fired = set()
"""The passes and shortcuts that have changed a graph in this process."""


def expected_to_fire():
    return (OPTIONAL | SHORTCUTS) - (set() if block_size() else {"depthwise"})


@dataclass(frozen=True)
class Tolerance:
    """Errors, as shares of the norm of what is compared."""

    passes: float = 2e-3
    prediction: float = 1e-4
    same_kernels: bool = False
    """Whether the runtime's optimizer brings kernels that round otherwise. Then one fit runs
    without it, the other gets three times the tolerance, and the plain `predict` runs with it."""
    optimized_export: bool = True
    """The runtime's optimizer crashes on a float16 LSTM."""


EXACT = Tolerance()
ROUNDED = Tolerance(passes=0.05, prediction=0.002, same_kernels=True)
"""Where activations are quantized, a last bit can move a number by a whole step."""
INT8 = 0.2
"""What ``precision="int8"`` may add to the error of one weight's gradient."""


@dataclass
class Result:
    learner: object
    losses: np.ndarray
    gradients: dict
    prediction: np.ndarray


def check(learner, X, y, tolerance, has_fixed_batch):
    """Raise unless the passes change nothing, and the export gives what `predict` does."""
    learner = clone(learner).set_params(**SETTINGS)
    with untraced():
        with _with_all_passes(optimize=not tolerance.same_kernels):
            saving = _fitted(clone(learner).set_params(recompute=True), X, y)
        with _with_all_passes(optimize=True):
            quick = _fitted(clone(learner).set_params(recompute=False), X, y)
        with _without_passes(optimize=False, lift=_ties_copies(quick.learner, X, y)):
            plain = _fitted(learner, X, y)
        _compare(saving, plain, tolerance.passes, "with recompute")
        _compare(quick, plain, tolerance.passes * (3 if tolerance.same_kernels else 1), "without")
        # At the same weights, since a last bit in those can move a quantized activation.
        with _without_passes(optimize=tolerance.same_kernels):
            expected = _predicted(pickle.loads(pickle.dumps(quick.learner)), _first_batch(X))
        _assert_near(quick.prediction, expected, tolerance.prediction, "predict")
        _check_export(quick, _first_batch(X), tolerance, FIXED_ROWS if has_fixed_batch else BATCH)
    return quick


def check_int8(learner, X, y, tolerance):
    """Raise unless integer products give nearly the exact gradients, and leave `predict` alone."""
    learner = clone(learner).set_params(**SETTINGS)
    with untraced(), _with_all_passes(optimize=True):
        exact = _fitted(learner, X, y)
        for recompute in (False, True):
            found = _fitted(clone(learner).set_params(precision="int8", recompute=recompute), X, y)
            _compare(found, exact, INT8 + 3 * tolerance.passes, f"with {recompute=}")
            pairs = ((found.gradients[name], g) for name, g in exact.gradients.items())
            assert not all(np.array_equal(*pair) for pair in pairs), "nothing was rounded"
        full = pickle.loads(pickle.dumps(found.learner)).set_params(precision="full")
        assert np.array_equal(found.prediction, _predicted(full, _first_batch(X)))


def check_steps(result, *, may_be_zero=False):
    """Raise unless what `describe` calls trainable is what has had a gradient.

    In a random network, the true gradient `may_be_zero`, as behind a Relu that is never on.
    """
    learner, model, head = result.learner, result.learner.model, set()
    if isinstance(model, Head) and isinstance(model.model, LoRA):  # a fit merges the adapters
        model, head = model.model, {"head.weight", "head.bias"}
    with untraced():
        described = describe(
            learner if isinstance(model, Head) else model, trainable=learner.trainable
        )
    listed = head | {name for name, weight in described.weights.items() if weight.trainable}
    stepped = {name for name, g in result.gradients.items() if may_be_zero or g.any()}
    assert listed == stepped, f"no step for {listed - stepped}; not listed: {stepped - listed}"


def _ties_copies(learner, X, y):
    """Lifting makes one weight of a token that is stored once for each row, so it must stay."""
    rows = _route(learner).batches(InMemory((_first_batch(X), y[:BATCH]), 0))
    trainer = learner._trainer
    copies = trainer.sessions.network(trainer.run, next(iter(rows))).copies
    return not copies.keys().isdisjoint(learner.weights_)


def _route(learner):
    return Route(learner, learner._params())


def _first_batch(X):
    return {name: x[:BATCH] for name, x in X.items()}


def _fitted(learner, X, y):
    learner = clone(learner).fit(X, y)
    state, rows = learner._trainer.run.state, _first_batch(X)
    gradients = {name: state[Key(name, *learner.optimizer.slots)] for name in learner.weights_}
    validation = learner._trainer.loss(_route(learner).batches(InMemory((rows, y[:BATCH]), 0)))
    losses = np.array([*learner.loss_curve_, validation])
    return Result(learner, losses, gradients, _predicted(learner, rows))


def _predicted(learner, rows):
    return getattr(learner, "predict_proba", learner.predict)(rows)


def _compare(found, expected, tolerance, where):
    _assert_near(found.losses, expected.losses, tolerance, f"the losses, {where}")
    assert found.gradients.keys() == expected.gradients.keys(), where
    # The true gradient of some weights is zero, as of the keys' bias, and only rounding is left.
    floor = 1e-2 * max(map(_size, expected.gradients.values()))
    for name, gradient in expected.gradients.items():
        what = f"the gradient of {name}, {where}"
        _assert_near(found.gradients[name], gradient, tolerance, what, floor)


def _check_export(result, rows, tolerance, size):
    """A model that was exported for `size` rows is given so many at a time."""
    native = session(result.learner.to_onnx(), optimize=tolerance.optimized_export)
    names = [output.name for output in native.get_outputs()]
    name = "probabilities" if "probabilities" in names else names[0]
    types = {x.name: np.float16 if "16" in x.type else None for x in native.get_inputs()}
    parts = [
        native.run([name], {k: np.asarray(x[i:][:size], types[k]) for k, x in rows.items()})[0]
        for i in range(0, BATCH, size)
    ]
    served = np.concatenate(parts).astype(float)
    if hasattr(result.learner, "predict_proba") and name != "probabilities":
        served = np.exp(served) / np.exp(served).sum(-1, keepdims=True)
    served = served.reshape(result.prediction.shape)
    _assert_near(result.prediction, served, tolerance.prediction, "predict against the export")


def _size(array):
    return float(np.sqrt(np.mean(np.square(array, dtype=float))))


def _assert_near(found, expected, tolerance, what, floor=1e-6):
    assert found.shape == expected.shape, what
    error = _size(found - expected) / max(_size(expected), floor, 1e-30)
    assert error <= tolerance, f"{what}: off by {error:.2g} of the norm"


@contextmanager
def _patched(*changes):
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield


def _without_passes(optimize, lift=False):
    """Only the gradient rules are left, on the model as it was exported, for a plain runtime."""
    kept = {"clean_up"} if optimize else set()  # the optimizer aborts on some idle quantizations
    passes = [
        entry._replace(applies=lambda target: True) if entry.name == "single_step" else entry
        for entry in pipeline.PASSES
        if entry.name not in OPTIONAL - kept
    ]
    return _patched(
        (pipeline, "PASSES", passes),
        (stepper, "_RUN_SECONDS", 0),
        (batching.Lifting, "__call__", batching.Lifting.__call__ if lift else lambda *_: None),
        (feeding, "find_trunk", lambda *_: None),
        (network, "find_shared_trunk", lambda *_: None),
        (cache, "_limit", lambda: 0),
        (tables, "with_live_rows", lambda *_: None),
        _optimizer(optimize),
    )


def _optimizer(is_on):
    return Session.__init__, "__kwdefaults__", Session.__init__.__kwdefaults__ | {"optimize": is_on}


def _with_all_passes(optimize):
    lifting = batching.Lifting
    return _patched(
        _optimizer(optimize),
        *_THRESHOLDS,
        (pipeline, "PASSES", [_watched_pass(entry) for entry in pipeline.PASSES]),
        (lifting, "__call__", _watched("lifting", lifting.__call__)),
        (feeding, "find_trunk", _watched("frozen trunk", feeding.find_trunk)),
        (network, "find_shared_trunk", _watched("shared trunk", network.find_shared_trunk)),
        (cache, "_limit", lambda: 0),  # what it holds has been through other passes
        (tables, "with_live_rows", _watched("live rows", tables.with_live_rows)),
    )


def _watched(name, shortcut):
    def watched(*arguments):
        if (result := shortcut(*arguments)) is not None:
            fired.add(name)
        return result

    return watched


def _watched_pass(entry):
    def watched(function, *arguments):
        result = entry.run(function, *arguments)
        if entry.name in OPTIONAL - fired and result is not function:
            tidy = entry.name not in ("simplify", "clean_up")
            if _structure(function, tidy) != _structure(result, tidy):
                fired.add(entry.name)
        return result

    return entry._replace(run=watched)


def _structure(function, tidy):
    """Count which operator reads which. Several passes tidy a graph even where they do no more."""
    outputs = list(function.outputs.values())
    if tidy:
        outputs = simplify(rewrite(outputs, InputSizes(function.inputs.values()).measure))
    nodes = with_bodies(nodes_of(outputs))
    return Counter((x.node and x.node.op_type, n.op_type) for n in nodes for x in n.inputs)
