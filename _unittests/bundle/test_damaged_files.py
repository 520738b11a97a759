"""Whatever is wrong with a file, it is used or refused: no crash, hang or foreign exception.

A case is its seed. ``--hypothesis-profile=long`` tries a hundred times as many.
"""

import pickle
import shutil
from functools import cache
from random import Random

import numpy as np
import onnx
import pytest
from hypothesis import settings
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxcustom import (
    MLP,
    Head,
    LoRA,
    OnnxClassifier,
    OnnxLearner,
    OnnxRegressor,
    describe,
    from_sklearn,
    gradient,
)
from onnxcustom.training import EMA, Checkpoint, ReduceOnPlateau

from support import damage, normal, parse, untraced

pytestmark = damage.linux
X, Y = normal(6, 4), np.arange(6) % 3
QUICK = {"max_iter": 1, "tol": None, "random_state": 0}
HEADER = "g (float[N,4] x) => (float[N,3] y)"


@cache
def models():
    image = """{
        image = Reshape(x, shape)
        c = Conv <pads = [1, 1, 1, 1], strides = [1, 1], group = 1> (image, kernel)
        n = BatchNormalization <epsilon = 0.01> (c, scale, scale, scale, scale)
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2], auto_pad = "VALID"> (n)
        f = Flatten <axis = 1> (p)  d = Dropout(f, ratio)
        y = Gemm <alpha = 0.5, transB = 1> (d, w) }"""
    shapes = """{
        rows = Shape <end = 1> (x)  rest = Constant <value_ints = [2, 2]> ()
        shape = Concat <axis = 0> (rows, rest)  r = Reshape(x, shape)
        t = Transpose <perm = [0, 2, 1]> (r)  s = Einsum <equation = "nij,njk->nik"> (r, t)
        a = Softmax <axis = -1> (s)  l = LayerNormalization <axis = -1> (a, gain)
        first, second = Split <axis = 1, num_outputs = 2> (l)  both = Mul(first, second)
        m = ReduceMean <keepdims = 0> (both, axes)  z = MatMul(m, w)  y = Cast <to = 1> (z) }"""
    nested = """{
        w = Constant <value = float[4,3] {1, 0, 1, 0, 1, 1, 0, 0, 1, 1, 0, 1}> ()
        h = local.Layer <slope = 0.1> (x, w)  n = Size(x)  yes = Greater(n, two)
        b = If(yes) <then_branch = p () => (float[N,3] t) { t = Tanh(h) },
                     else_branch = q () => (float[N,3] e) { e = Neg(h) }>
        runs = Size(gain)
        y = Loop(runs, yes, b) <body = l (int64 i, bool go, float[N,3] s) => (bool on, float[N,3] u)
            { on = Identity(go)  u = Mul(s, gain) }> }
        <domain: "local", opset_import: ["": 21]>
        Layer <slope> (a, k) => (v) { m = MatMul(a, k)  v = LeakyRelu <alpha: float = @slope> (m) }
    """
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, Y)
    return [
        OnnxClassifier(MLP((2,)), **QUICK).fit(X, Y).to_onnx(),
        from_sklearn(pipeline, X).model,
        parse(
            HEADER.replace("N", "2") + image, 13, shape=[2, 1, 2, 2], kernel=normal(2, 1, 3, 3),
            scale=np.ones(2, "f"), ratio=np.float32(0.1), w=normal(3, 2),
        ),
        parse(HEADER + shapes, gain=normal(2), axes=[1], w=normal(2, 3)),
        parse(HEADER + nested, two=2, gain=normal(3)),
    ]  # fmt: skip


def damaged_model(seed, folder):
    random = Random(seed)
    model, path = random.choice(models()), folder / "model.onnx"
    if random.random() < 0.1:
        model = onnx.ModelProto.FromString(model.SerializeToString())
        (folder / "data").unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    if random.random() < 0.3:
        path.write_bytes(damage.with_damaged_bytes(model.SerializeToString(), random))
    else:
        path.write_bytes(damage.with_damaged_field(model, random).SerializeToString())
    return path


def used(learner):
    pickle.loads(pickle.dumps(learner)).predict(X)
    assert learner.to_onnx().graph.node and learner.weights_ and learner.loss_curve_


USES = {
    "describe": lambda model: repr(describe(model)),
    "gradient": gradient,
    "fit": lambda model: used(OnnxClassifier(model, **QUICK).fit(X, Y)),
    "recipe": lambda model: used(OnnxClassifier(Head(LoRA(model, 1)), **QUICK).fit(X, Y)),
}


def assert_used_or_refused(attempt, share):
    with untraced():
        found = damage.outcomes(attempt, range(int(share * settings().max_examples)))
    faults = [f"seed {seed}: {text}" for seed, text in found.items() if text.startswith("FAULT")]
    assert not faults, "\n".join(faults)
    assert {text.partition(":")[0] for text in found.values()} == {"success", "refused"}


@pytest.mark.parametrize("use", USES)
def test_damaged_models(use, tmp_path):
    for model in models():
        USES[use](model)
    assert_used_or_refused(lambda seed: USES[use](damaged_model(seed, tmp_path)), 1)


def learners(**params):
    rate = ReduceOnPlateau(0.1)
    network = parse(f"{HEADER} {{ y = MatMul(x, w) }}", w=normal(4, 3))
    params = QUICK | params
    return [
        OnnxClassifier(MLP(()), learning_rate=rate, average=EMA(), early_stopping=True, **params),
        OnnxRegressor(Head(LoRA(network, 1)), optimizer="sgd", **params),
        OnnxLearner(network, loss="log_loss", **params),
    ]


def damage_checkpoint(path, random):
    data = path.read_bytes()
    first, header, payload = data[:-32].split(b"\n", 2)
    if (draw := random.random()) < 0.1:
        path.write_bytes(damage.with_damaged_bytes(data, random))
    elif draw < 0.3:
        path.write_bytes(damage.resealed(damage.with_damaged_bytes(data[:-32], random)))
    else:
        header = damage.with_damaged_json(header, random)
        path.write_bytes(damage.resealed(b"\n".join([first, header, payload])))


@pytest.mark.parametrize(("use", "share"), [("load", 2), ("resume", 0.5)])
def test_damaged_checkpoints(use, share, tmp_path):
    checkpoint = Checkpoint(tmp_path / "damaged", keep=1)
    for kind, learner in enumerate(learners(checkpoint=checkpoint)):
        used(learner.fit(X, Y).load_checkpoint())
        checkpoint.folder.rename(tmp_path / str(kind))

    def attempt(seed):
        random, kind = Random(seed), seed % 3
        shutil.rmtree(checkpoint.folder, ignore_errors=True)
        shutil.copytree(tmp_path / str(kind), checkpoint.folder)
        damage_checkpoint(random.choice(sorted(checkpoint.folder.glob("*.checkpoint"))), random)
        if use == "resume":
            used(learners(checkpoint=checkpoint, max_iter=2)[kind].fit(X, Y))
        else:
            used(learner := learners(warm_start=True)[kind].load_checkpoint(checkpoint))
            learner.fit(X, Y)

    assert_used_or_refused(attempt, share)


def test_damaged_training_steps(tmp_path):
    learner = OnnxClassifier(MLP(()), **QUICK)
    step = learner.training_step(X, Y)

    def attempt(seed):
        random = Random(seed)
        shutil.rmtree(tmp_path)  # a manifest that is past reading would not be replaced
        step.save(tmp_path)
        path = tmp_path / random.choice(["step.onnx", "state.bin", *["manifest.json"] * 4])
        by_field = path.suffix == ".json" and random.random() < 0.8
        harm = damage.with_damaged_json if by_field else damage.with_damaged_bytes
        path.write_bytes(harm(path.read_bytes(), random))
        OnnxClassifier(MLP(()), **QUICK).load_state(tmp_path, X, Y).predict(X)

    assert_used_or_refused(attempt, 0.5)
