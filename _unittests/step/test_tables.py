"""Leaving out the rows of a table that the data never looks up changes no bit of the result."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from onnx import numpy_helper

from onnxcustom import Head, OnnxClassifier, OnnxRegressor
from onnxcustom.graph import op
from onnxcustom.step import tables
from onnxcustom.training import (
    EMA,
    SGD,
    SWA,
    AdamW,
    BaseLearningUpdate,
    Checkpoint,
    CosineDecay,
    Proximal,
)

from support import normal, parse, texts

pytestmark = pytest.mark.filterwarnings("ignore:No epoch beat")
LENGTH, WIDTH = 2003, 35
WEIGHTS = {"table": normal(LENGTH, WIDTH), "w": normal(WIDTH, 2, seed=1)}
POOLED = "m = ReduceMean<keepdims=0>(e, axes)"


def model(nodes=f"e = Gather(table, x) {POOLED} y = MatMul(m, w)", kind="int64", **more):
    text = f"g ({kind}[N,3] x) => (float[N,2] y) {{ {nodes} }}"
    return parse(text, **WEIGHTS | more, axes=np.array([1]))


def data(low, high, seed=0):
    return np.random.default_rng(seed).integers(low, high, (10, 3)), normal(10, 2, seed=seed)


DATA = data(-3, 9)


def learner(source=None, **settings):
    usual = {"batch_size": 4, "max_iter": 3, "tol": None, "learning_rate": 0.02, "random_state": 0}
    return OnnxRegressor(source or model(), **usual | settings)


@pytest.fixture
def compare(monkeypatch):
    """Trains with the shortcut and without. Gives the inputs of each step that had it."""

    def compared(train):
        steps, cut = [], tables.with_live_rows

        def spy(*arguments):
            if (step := cut(*arguments)) is not None:
                steps.append({str(name): x.shape for name, x in step.inputs.items()})
            return step

        monkeypatch.setattr(tables, "with_live_rows", spy)
        short = train()
        monkeypatch.setattr(tables, "with_live_rows", lambda *arguments: None)
        dense = train()
        assert short.loss_curve_ == dense.loss_curve_
        np.testing.assert_equal(dict(short.weights_), dict(dense.weights_))
        return steps

    return compared


@dataclass
class Rule(BaseLearningUpdate):
    kind: str
    slots = ("slot",)

    def update(self, weight, g, rate, slot):
        match self.kind:
            case "drifting":
                return weight - rate * (op.Sign(g) + op.Tanh(weight) + 0.5), slot + g**2
            case "counting":
                return weight - rate * g / (slot + 1), slot + 1
            case "decay in the slot":
                return weight - rate * slot, 0.5 * slot + g + 0.1 * weight
            case "layer's norm":
                return weight - rate * g * op.ReduceL2(weight) / 300, slot
            case "neighbours":
                return weight - rate * (g + op.ReduceMean(g, [0])), slot


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "sgd"},
        {"optimizer": SGD(momentum=0.9, nesterov=True)},
        {"optimizer": "rmsprop"},
        {"optimizer": "adagrad"},
        {"optimizer": Rule("drifting")},
        {"optimizer": AdamW(weight_decay=0.3), "learning_rate": CosineDecay(0.1, 12)},
        {"optimizer": "adamw", "average": EMA(0.7)},
        {"optimizer": "adamw", "average": SWA(2)},
        {"average": EMA(0.7), "accumulate": 2},
        {"average": SWA(), "early_stopping": True},
        {"optimizer": "adamw", "learning_rate": {"table": 0.1, "*": 0.01}},
        {"clip_norm": 0.1},
        {"optimizer": "adamw", "accumulate": 2, "clip_norm": 0.1, "precision": "mixed"},
    ],
    ids=str,
)
def test_the_shortcut_is_taken_and_gives_the_dense_result(compare, settings):
    (step,) = compare(lambda: learner(**settings).fit(*DATA))
    assert step["table"][0] <= 12


@pytest.mark.parametrize(("optimizer", "whole"), [("adam", 0), ("adamw", 1)])
def test_only_decay_needs_the_whole_table_in_the_step(compare, optimizer, whole):
    (step,) = compare(lambda: learner(optimizer=optimizer, accumulate=2).fit(*DATA))
    assert list(step.values()).count((LENGTH, WIDTH)) == whole


@pytest.mark.parametrize(
    "settings",
    [
        {"penalty": "l2"},
        {"penalty": Proximal(0.1), "optimizer": "sgd"},
        *({"optimizer": Rule(kind)} for kind in ("counting", "decay in the slot")),
        *({"optimizer": Rule(kind)} for kind in ("layer's norm", "neighbours")),
    ],
    ids=str,
)
def test_settings_that_involve_every_row_take_the_dense_way(compare, settings):
    assert not compare(lambda: learner(**settings).fit(*DATA))


@pytest.mark.parametrize(
    "nodes",
    [
        f"e = Gather(table, x) {POOLED} z = Gemm<transB=1>(m, table) y = MatMul(z, wide)",
        f"twice = Add(x, x) e = Gather(table, twice) {POOLED} y = MatMul(m, w)",
    ],
    ids=["tied", "computed ids"],
)
def test_so_do_such_models(compare, nodes):
    source = model(nodes, wide=normal(LENGTH, 2) / LENGTH)
    assert not compare(lambda: learner(source, learning_rate=1e-4).fit(*DATA))


def test_two_tables_of_one_shape_and_several_lookups(compare):
    nodes = """
        ids = Cast<to=7>(x) a = Gather(table, ids) b = Gather(other, x) c = Gather(table, fixed)
        e = Sum(a, b, c)
    """
    more = {"other": normal(LENGTH, WIDTH, seed=2), "fixed": np.array([20, 21, 22])}
    source = model(f"{nodes} {POOLED} y = MatMul(m, w)", "int32", **more)
    *_, step = compare(lambda: learner(source, optimizer="adamw", accumulate=2).fit(*DATA))
    assert step["table"][0] == step["other"][0] + 3 < LENGTH


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_new_tokens_train_and_the_old_keep_their_momentum(compare, method, pickled):
    def train():
        first = learner(optimizer="adamw", average=EMA(0.5), warm_start=True).fit(*DATA)
        first = pickle.loads(pickle.dumps(first)) if pickled else first
        return getattr(first, method)(*data(20, 30)).fit(*data(5, 25, seed=1))

    steps = compare(train)
    assert len(steps) == (2 if pickled and method == "fit" else 1)


def test_a_warm_start_on_the_same_tokens_keeps_its_step(compare):
    assert (
        len(compare(lambda: learner(warm_start=True).fit(*DATA).fit(DATA[0][:5], DATA[1][:5]))) == 1
    )


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
def test_weights_that_are_set_between_fits_reach_the_idle_rows(compare, optimizer):
    def train():
        first = learner(optimizer=optimizer, warm_start=True).fit(*DATA)
        first.set_weights({"table": normal(LENGTH, WIDTH, seed=3)})
        return first.fit(*DATA)

    assert len(compare(train)) == 1


def test_texts_reach_their_tokens_and_their_padding(compare):
    source, (X, y) = texts.encoder(), texts.reviews()
    (words,) = (tensor for tensor in source.graph.initializer if tensor.name == "words")
    words.CopyFrom(numpy_helper.from_array(normal(9000, 8), "words"))
    settings = {"tokenizer": texts.tokenizer(), "max_iter": 2, "tol": None, "random_state": 0}
    (step,) = compare(lambda: OnnxClassifier(Head(source, pooling="mean"), **settings).fit(X, y))
    assert step["words"] == (len(np.unique(texts.by_hand(X)["input_ids"])), 8)


def test_a_stream_is_not_judged_by_its_first_batch(compare):
    assert not compare(lambda: learner(batch_size="auto").fit([DATA, data(20, 30)]))


def test_a_checkpoint_has_the_whole_table(compare, tmp_path_factory):
    def train():
        settings = {"optimizer": "adamw", "checkpoint": Checkpoint(tmp_path_factory.mktemp("run"))}
        learner(max_iter=1, **settings).fit(*DATA)
        return learner(**settings).fit(*DATA)

    assert len(compare(train)) == 2


def test_an_id_beyond_the_table_is_still_an_error():
    X, y = DATA[0].copy(), DATA[1]
    X[-1, -1] = LENGTH
    with pytest.raises(ValueError, match=f"idx={LENGTH}"):
        learner().fit(X, y)
