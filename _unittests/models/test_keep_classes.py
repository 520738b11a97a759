"""``Head(keep_classes=True)`` on other exporters' files, checked by onnxruntime alone."""

import pickle
import warnings

import numpy as np
import onnx
import pytest
import torch
from skl2onnx import to_onnx
from sklearn.datasets import make_blobs
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from torch import nn
from torch.nn import functional as F

from onnxcustom import MLP, DistilledClassifier, Head, LoRA
from onnxcustom.exceptions import UnsupportedModelError

from support import normal, parse, run, texts, untraced
from support.fitting import classifier, close, regressor, stored, torch_fit

CENTERS = 4 * np.eye(5)
X, Y = make_blobs(100, centers=CENTERS, cluster_std=0.5, random_state=0)
X = X.astype(np.float32)
WORDS, NUMBERS = np.array(["cat", "dog", "eel", "cow", "ant"]), np.array([3, 7, 20, 5, -1])
FAST = {"optimizer": "adam", "learning_rate": 0.1, "max_iter": 10, "batch_size": 20}
ESTIMATORS = {
    "logistic": lambda: LogisticRegression(),
    "pipeline": lambda: make_pipeline(StandardScaler(), LinearDiscriminantAnalysis()),
    "mlp": lambda: MLPClassifier(12, "tanh", solver="lbfgs", tol=0.1, random_state=0),
    "sgd": lambda: SGDClassifier("log_loss", alpha=0.1, random_state=0),
    "hinge": lambda: SGDClassifier(alpha=0.1, random_state=0),
}


def widening(model, keep=True, **params):
    return classifier(Head(model, keep_classes=keep), **params)


def in_service(estimator, names, count, dtype="f", **options):
    fitted = estimator.fit(X[count > Y], names[Y[count > Y]])
    return to_onnx(fitted, X[:1].astype(dtype), options=options or None)


def exported(learner):
    onnx.checker.check_model(model := learner.to_onnx(), full_check=True)
    return model


def table(zipped, labels):
    return np.array([[row[label] for label in labels] for row in zipped])


def dense(ending, outputs="float[N,3] y", **weights):
    text = f"g (float[N,5] x) => ({outputs}) {{ h = MatMul(x, w) z = Add(b, h) {ending} }}"
    return parse(text, **{"w": normal(5, 3), "b": normal(3)} | weights)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    ("kind", "names", "dtype"),
    [
        *((kind, WORDS, "f") for kind in ESTIMATORS),
        ("logistic", NUMBERS, "f"),
        ("mlp", NUMBERS, "f"),
    ],
)
def test_a_file_of_skl2onnx_is_replaced_by_the_export(kind, names, dtype, count):
    model, feeds = in_service(ESTIMATORS[kind](), names, count, dtype), {"X": X}
    before = run(model, feeds)
    start = exported(widening(model, max_iter=0).fit(X, names[Y]))
    assert start.graph.input == model.graph.input and start.graph.output == model.graph.output
    unchanged = run(start, feeds)
    np.testing.assert_array_equal(unchanged["output_label"], before["output_label"])
    old, kept = (table(r["output_probability"], names[:count]) for r in (before, unchanged))
    close(kept if kind == "hinge" else kept / kept.sum(1, keepdims=True), old, 1e-3)

    learner = widening(model, **FAST).fit(X, names[Y])
    after = run(exported(learner), feeds)
    assert np.mean(after["output_label"] == names[Y]) > 0.95
    np.testing.assert_array_equal(after["output_label"], learner.predict(X))
    if kind != "hinge":
        close(table(after["output_probability"], learner.classes_), learner.predict_proba(X), 1e-3)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(("dtype", "names"), [("f", WORDS), ("f", NUMBERS), ("d", NUMBERS)])
def test_new_columns_come_last_and_are_declared(count, dtype, names):
    options = {"zipmap": False, "output_class_labels": True}
    model = in_service(LogisticRegression(), names, count, dtype, **options)
    learner = widening(model, **FAST).fit(x := X.astype(dtype), names[Y])
    after = run(model := exported(learner), {"X": x})
    assert after["class_labels"].tolist() == [*names[:count], *sorted(names[count:])]
    np.testing.assert_array_equal(after["class_labels"][after["probabilities"].argmax(1)], names[Y])
    assert [x.type.tensor_type.shape.dim[-1].dim_value for x in model.graph.output[1:]] == [5, 5]


def test_classes_that_y_lacks_are_kept_through_pickles_and_checkpoints(tmp_path):
    model, rows = in_service(LogisticRegression(), WORDS, 3), Y == 4
    learner = widening(model).partial_fit(X[rows], WORDS[Y[rows]])
    assert learner.classes_.tolist() == ["ant", "cat", "dog", "eel"]
    twin = pickle.loads(pickle.dumps(learner)).partial_fit(X[rows], WORDS[Y[rows]])
    for epochs in (1, 2):
        resumed = widening(model, checkpoint=tmp_path, max_iter=epochs).fit(X[rows], WORDS[Y[rows]])
    assert (
        resumed.to_onnx() == twin.to_onnx() == widening(model).load_checkpoint(tmp_path).to_onnx()
    )


def test_the_order_of_declared_classes_does_not_move_the_old_ones():
    model = dense("y = Identity(z)", w=4 * np.eye(5, 3, dtype="f"))
    learner = widening(model, max_iter=0).fit(X[Y < 3], Y[Y < 3], classes=[3, 0, 1, 2])
    assert learner.classes_.tolist() == [0, 1, 2, 3] and learner.score(X[Y < 3], Y[Y < 3]) == 1


def test_without_new_classes_the_file_stays_as_it_is():
    model = in_service(LogisticRegression(), WORDS, 2)
    assert widening(model, max_iter=0).fit(X[Y == 1], WORDS[Y[Y == 1]]).to_onnx() == model


def test_our_own_export_gains_classes_twice():
    model = classifier(MLP((8,)), **FAST).fit(X[Y < 2], WORDS[Y[Y < 2]]).to_onnx()
    for count in (3, 5):
        model = exported(widening(model, **FAST).fit(X[count > Y], WORDS[Y[count > Y]]))
    np.testing.assert_array_equal(run(model, {"X": X})["label"], WORDS[Y])


class Pointwise(nn.Conv1d):
    def __init__(self, *sizes):
        super().__init__(*sizes, 1)

    def forward(self, x):
        return super().forward(x[:, :, None]).view(-1, self.out_channels)


@pytest.mark.parametrize(
    ("last", "dynamo"),
    [(nn.Linear, True), (nn.Linear, False), (Pointwise, False)],
)
def test_an_export_of_pytorch_trains_as_the_wider_module_does(last, dynamo, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(5, 3), nn.Tanh(), last(3, 3), nn.LogSoftmax(1)).eval()
    batch = {"dynamic_shapes": [{0: "N"}]} if dynamo else {"dynamic_axes": {"x": {0: "N"}}}
    with untraced(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (torch.zeros(2, 5),), path := tmp_path / "m.onnx", input_names=["x"],
            output_names=["scores"], dynamo=dynamo, verbose=False, **batch,
        )  # fmt: skip
    learner = widening(path).fit(X, Y)
    old, module[2] = module[2], last(3, 5)
    for wide, narrow in zip(module[2].parameters(), old.parameters()):
        wide.data = torch.cat([narrow, *[narrow.mean(0, keepdim=True)] * 2]).detach()
    torch_fit(module, torch.optim.SGD(module.parameters(), 0.1), X, Y)
    close(run(exported(learner), {"x": X})["scores"], module(torch.from_numpy(X)))
    assert learner.weights_.keys() == module.state_dict().keys()


def test_the_user_names_the_columns_of_a_model_that_does_not(tmp_path):
    model = dense("y = Identity(z)", w=4 * np.eye(5, 3, dtype="f"))
    names = np.array(["dog", "cat", "eel", "ant", "cow"])
    with pytest.raises(ValueError, match=r"does not name its 3 classes.*keep_classes=\[\.\.\.\]"):
        widening(model).fit(X, names[Y])
    learner = widening(model, ["dog", "cat", "eel"], max_iter=0).fit(X, names[Y])
    np.testing.assert_array_equal(learner.predict(X[Y < 3]), names[Y[Y < 3]])
    learner.set_params(**FAST).fit(X, names[Y]).export(tmp_path)
    np.testing.assert_array_equal(run(exported(learner), {"x": X})["y"].argmax(1), Y)
    assert classifier(tmp_path, max_iter=0).fit(X, names[Y]).score(X, names[Y]) == 1


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """A classifier of Hugging Face, in a folder with its tokenizer and configuration."""
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(id2label={0: "good", 1: "bad"}, initializer_range=0.3, **sizes)
    module, folder = BertForSequenceClassification(config).eval(), tmp_path_factory.mktemp("bert")
    feeds = {k: torch.from_numpy(v) for k, v in texts.by_hand(["good", "bad film"]).items()}
    with untraced(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (), folder / "model.onnx", kwargs=feeds, input_names=list(feeds),
            output_names=["logits"], dynamic_axes={k: {0: "N", 1: "T"} for k in feeds},
            dynamo=False,
        )  # fmt: skip
    config.save_pretrained(folder)
    texts.tokenizer().save(str(folder / "tokenizer.json"))
    return folder


TEXTS, TOPICS = ["good film", "bad film", "ann in rome"] * 4, ["good", "bad", "actors"] * 4


@pytest.mark.parametrize(("y", "name"), [(TOPICS, "actors"), ([0, 1, 2] * 4, "LABEL_2")])
def test_id2label_gains_the_new_classes(bert, y, name, tmp_path):
    from transformers import AutoConfig

    learner = widening(bert, **FAST | {"learning_rate": 0.02, "max_iter": 30}).fit(TEXTS, y)
    learner.export(tmp_path)
    config = AutoConfig.from_pretrained(tmp_path)
    assert config.id2label == {0: "good", 1: "bad", 2: name} and config.label2id[name] == 2
    logits = run(onnx.load(tmp_path / "model.onnx"), texts.by_hand(TEXTS))["logits"]
    assert logits.argmax(1).tolist() == [0, 1, 2] * 4 and learner.predict(TEXTS).tolist() == y


@pytest.mark.parametrize("is_inside", [False, True])
def test_with_lora_the_last_layer_is_trained_in_full(is_inside, tmp_path):
    model = classifier(MLP((8,)), **FAST).fit(X[Y < 3], Y[Y < 3]).to_onnx()
    outside = LoRA(Head(model, keep_classes=True), rank=2)
    recipe = Head(LoRA(model, rank=2), keep_classes=True) if is_inside else outside
    learner = classifier(recipe, **FAST).fit(X, Y)
    factors = ["layer0.weight.lora_left", "layer0.weight.lora_right"]
    assert sorted(learner.weights_) == [*factors, "layer1.bias", "layer1.weight"]
    np.testing.assert_array_equal(run(exported(learner), {"X": X})["label"], Y)
    with pytest.warns(UserWarning, match="PEFT may not"):
        learner.save_adapter(tmp_path)
    loaded = classifier(outside.set_params(adapter=tmp_path), max_iter=0).fit(X, Y)
    close(loaded.predict_proba(X), learner.predict_proba(X))


def test_several_labels_at_once_and_a_label_for_each_token():
    learner = widening(dense("y = Sigmoid(z)"), **FAST).fit(X, marks := np.eye(5, dtype=int)[Y])
    np.testing.assert_array_equal(run(exported(learner), {"x": X})["y"] > 0.5, marks)
    text = "g (float[N,T,5] x) => (float[N,T,3] y) { t = Transpose(w) y = MatMul(x, t) }"
    x, tags = X.reshape(25, 4, 5), np.where(Y == 1, -100, Y).reshape(25, 4)
    tagger = widening(parse(text, w=normal(3, 5)), **FAST).fit(x, tags)
    chosen = run(exported(tagger), {"x": x})["y"].argmax(-1)
    np.testing.assert_array_equal(chosen[tags >= 0], tags[tags >= 0])


def test_output_chooses_among_endings_and_the_others_stay():
    model = dense("y = Softmax(z) e = MatMul(x, v)", "float[N,3] y, float[N,3] e", v=normal(5, 3))
    with pytest.raises(ValueError, match=r"come from 2 layers. With output="):
        widening(model).fit(X, Y)
    learner = classifier(Head(model, "y", keep_classes=True), output="y").fit(X, Y)
    assert {k: a.shape for k, a in stored(exported(learner)).items()} == {
        "w": (5, 5), "b": (5,), "v": (5, 3)
    }  # fmt: skip


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: in_service(LinearSVC(), np.arange(5), 2), "go through ArrayFeatureExtractor"),
        (lambda: in_service(LogisticRegression(), np.arange(5), 3, zipmap="columns"), "Slice"),
        (lambda: dense("y = Mul(z, s)", s=normal(3)), "go through Mul"),
        (lambda: dense("u = Add(z, b) y = Softmax(u)"), "shares 'b'"),
        (lambda: dense("y = Concat<axis=1>(z, z)", "float[N,6] y"), "joined by Concat"),
        (
            lambda: dense("y = Sigmoid(z)", "float[N,1] y", w=normal(5, 1), b=normal(1)),
            "one score for its two classes",
        ),
        (
            lambda: parse(
                "g (float[N,5] x) => (float[N,3] y) {w = DequantizeLinear(q, s) y = MatMul(x, w)}",
                q=np.ones((5, 3), np.int8),
                s=np.float32(0.1),
            ),
            "quantize that again",
        ),
    ],
)
def test_an_ending_that_cannot_take_more_classes_is_refused(make, message):
    with pytest.raises(UnsupportedModelError, match=message):
        widening(make()).fit(X, Y)


def test_labels_and_settings_that_do_not_fit_are_refused(bert):
    named, unnamed = in_service(LogisticRegression(), WORDS, 3), dense("y = Softmax(z)")
    for learner, y, message in [
        (widening(named), Y, "of the same type"),
        (widening(named, ["a", "b", "c"]), WORDS[Y], r"calls its classes \['cat', 'dog', 'eel'\]"),
        (widening(unnamed), 2 * Y, "from 3 without a gap"),
        (widening(unnamed, ["a", "b"]), WORDS[Y], "each of the model's 3 classes"),
        (widening(unnamed, "yes"), Y, "must be True, False or a list"),
        (classifier(Head(unnamed, replace=True, keep_classes=True)), Y, "cannot be combined"),
        (regressor(Head(unnamed, keep_classes=True)), Y, "is for a classifier"),
    ]:
        with pytest.raises(ValueError, match=message):
            learner.fit(X, y)
    with pytest.warns(UserWarning, match=r"\['Good'\].*only in case or spaces"):
        widening(bert, max_iter=0).fit(["good", "bad"], ["Good", "bad"])


@pytest.mark.parametrize("is_named", [False, True])
def test_the_old_model_teaches_among_the_old_classes_alone(is_named):
    w, b, rows = normal(5, 3), normal(3), Y != 1
    if is_named:
        old = LogisticRegression().fit(X[Y < 3], WORDS[Y[Y < 3]])
        model, w, b = to_onnx(old, X[:1]), old.coef_.T.astype("f"), old.intercept_.astype("f")
    else:
        model = dense("y = Softmax(z)")
    y = np.array(["cat", "dog", "eel", "ant", "cow"])[Y] if is_named else Y
    learner = DistilledClassifier(widening(model), model, alpha=0.75).fit(X[rows], y[rows])
    wide = [torch.tensor(np.concatenate([a, *[a.mean(-1, keepdims=True)] * 2], -1)) for a in (w, b)]

    def loss(x, target):
        z, theirs = x @ wide[0] + wide[1], x @ torch.tensor(w) + torch.tensor(b)
        soft = F.kl_div((z[:, :3] / 2).log_softmax(1), (theirs / 2).softmax(1), reduction="sum")
        return 0.75 * 4 * soft / len(x) + 0.25 * F.cross_entropy(z, target)

    optimizer = torch.optim.SGD([a.requires_grad_() for a in wide], 0.1)
    torch_fit(lambda x: x, optimizer, X[rows], Y[rows], loss)
    expected = (torch.from_numpy(X) @ wide[0] + wide[1]).softmax(1)
    order = np.argsort([y[column == Y][0] for column in range(5)])
    close(pickle.loads(pickle.dumps(learner)).predict_proba(X), expected[:, order], 1e-3)
