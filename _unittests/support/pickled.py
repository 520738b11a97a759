"""One of each thing that users pickle, and a use of it that gives numbers to compare.

``python -m support.pickled FILE`` stores them, with what each use gives.
"""

import inspect
import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import onnxcustom as oc
from onnxcustom import training as t
from onnxcustom.integrations.mpi import DataParallel
from onnxcustom.integrations.tensorboard import TensorBoard
from onnxcustom.integrations.torch import OrtModule

from support import normal, parse, resumable, run
from support.twins import network

X, Y = normal(12, 4), normal(12, 3)
LABELS = np.arange(12) % 3
QUICK = {"max_iter": 2, "tol": None, "batch_size": 5, "random_state": 0}
OWN_LOSS = parse("g (float[N,3] p, float[N,3] t) => (float[N,3] l) { e = Sub(p, t) l = Abs(e) }")


def components():
    """Each with other settings than its defaults, and called once, so that it holds a graph."""
    for name in t.__all__:
        kind = getattr(t, name)
        if issubclass(kind, t.BaseLearningOnnx) and not name.startswith("Base"):
            defaults = {k: p.default for k, p in inspect.signature(kind).parameters.items()}
            halved = {k: value / 2 for k, value in defaults.items() if isinstance(value, float)}
            component = kind(OWN_LOSS) if kind is t.OnnxLoss else kind(**halved)
            use(component)
            yield name, component


def learners():
    """The kinds of state that ``pickles_1.pkl`` has none of."""
    yield (
        "unfitted",
        oc.OnnxClassifier(oc.Head(oc.LoRA(network(), 2)), optimizer=t.AdamW(), **QUICK),
    )
    for name, params in {
        "dropout and statistics": {"model": resumable.NOISY, "average": t.SWA()},
        "accumulating": {"model": network(), "accumulate": 2, "optimizer": t.Adam(0.5)},
        "lbfgs": {"model": oc.MLP(()), "optimizer": "lbfgs", "penalty": t.L2(0.1)},
    }.items():
        yield name, oc.OnnxClassifier(**QUICK, **params, warm_start=True).fit(X, LABELS)


def others():
    passes = oc.ForwardBackward(resumable.NOISY, random_state=0)
    passes.forward({"X": X})
    yield "ForwardBackward", passes
    yield "TrainingStep", oc.OnnxRegressor(network(), average="ema").training_step(X, Y)
    yield "Checkpoint", t.Checkpoint("run", every=2, keep=None)
    yield "Description", oc.describe(network(), frozen="b1")
    torch.manual_seed(0)
    module = OrtModule(torch.nn.Linear(4, 3))
    use(module)
    yield "OrtModule", module
    learner = oc.OnnxClassifier(network(), warm_start=True, **QUICK)
    yield "DataParallel", DataParallel(learner).fit(X, LABELS)
    yield "TensorBoard", TensorBoard("logs", per_step=True)


def use(thing):
    """It may write into the working directory."""
    match thing:
        case t.InfoNCE() | t.Triplet():
            return thing(X.reshape(4, 3, 4), np.arange(12).reshape(4, 3))[1].numpy()
        case t.CoSENT() | t.SupervisedContrastive():
            return thing(X.reshape(12, 2, 2) if type(thing) is t.CoSENT else X, LABELS)[1].numpy()
        case t.BaseLearningLoss():
            shares = abs(Y) / abs(Y).sum(1, keepdims=True)
            return thing(abs(Y), LABELS if thing.takes_labels else shares)[1].numpy()
        case t.BaseLearningUpdate():
            return thing(thing(thing.start(X), -X, 0.1), X * X, 0.1)["weight"].numpy()
        case t.BaseLearningRate():
            return thing(50).numpy()
        case t.BaseLearningPenalty():
            return thing(X)[1].numpy()
        case t.BaseLearningAverage():
            return thing(X, X * X, 3).numpy()
        case oc.OnnxClassifier():
            return thing.fit(X, LABELS).predict_proba(X)
        case oc.ForwardBackward():
            thing.forward({"X": X})
            return thing.backward({"z": Y})["w"].numpy()
        case t.TrainingStep():
            results = run(thing.model, thing.state | {"x": X, "target": Y})
            thing.state.update({name: results[f"{name}_next"] for name in thing.state})
            return oc.OnnxRegressor(network(), average="ema").load_state(thing, X, Y).predict(X)
        case t.Checkpoint():
            oc.OnnxRegressor(network(), checkpoint=thing, max_iter=5, tol=None).fit(X, Y)
            return thing.epochs()
        case OrtModule():
            return thing(torch.tensor(X)).detach().numpy()
        case DataParallel():
            return thing.fit(X, LABELS).estimator_.predict_proba(X)
        case TensorBoard():
            oc.OnnxRegressor(network(), **QUICK).set_callbacks(thing).fit(X, Y)
            return len(list(Path(thing.log_dir).rglob("events.*")))
    assert "w1" in str(thing) and "w1" in thing._repr_html_()
    return [weight.size * weight.trainable for weight in thing.weights.values()]


if __name__ == "__main__":
    things = (*components(), *learners(), *others())
    cases = {name: (pickle.dumps(thing), use(thing)) for name, thing in things}
    Path(sys.argv[1]).write_bytes(pickle.dumps(cases))
