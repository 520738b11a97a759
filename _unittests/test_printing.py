"""What estimators and components show of themselves, and what the runtime must not show."""

from html.parser import HTMLParser

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn import clone, config_context
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import onnxcustom as oc
from onnxcustom import training as t

from support import normal, parse

X, Y = normal(12, 4), np.arange(12) % 2
QUICK = {"max_iter": 1, "tol": None}
LINEAR = "g (float[N,4] x) => (float[N,2] y) { y = MatMul(x, w) }"
PROTO = parse(LINEAR, w=normal(4, 2))
PROTO.doc_string = "ballast " * 1000
HOLDERS = {
    "learner": oc.OnnxClassifier,
    "recipe": oc.LoRA,
    "component": t.OnnxLoss,
    "nested": lambda model: oc.OnnxLearner(oc.Head(oc.LoRA(model)), loss={"y": t.OnnxLoss(model)}),
    "distilled": lambda model: oc.DistilledClassifier(model, [model, model]),
    "pipeline": lambda model: make_pipeline(StandardScaler(), oc.OnnxClassifier(model)),
    "search": lambda model: GridSearchCV(oc.OnnxClassifier(model), {"max_iter": [1, 2]}),
}


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize(
    ("model", "summary"),
    [(PROTO, "ModelProto, 1 node"), (PROTO.SerializeToString(), f"{PROTO.ByteSize():,} bytes")],
    ids=["proto", "bytes"],
)
def test_a_model_is_shown_in_a_few_words(holder, model, summary):
    views = holder(model)._repr_mimebundle_()
    with config_context(print_changed_only=False):
        views["in full"] = repr(holder(model))
    assert f"<{summary}>" in views["text/plain"] and f"&lt;{summary}&gt;" in views["text/html"]
    assert not any("ballast" in view or "b&#x27;" in view for view in views.values())


def test_all_others_get_the_model_itself():
    model = PROTO.SerializeToString()
    learner = oc.OnnxClassifier(oc.LoRA(model))
    assert learner.get_params()["model__model"] is clone(learner).model.model is model


@pytest.mark.parametrize(
    "thing",
    [oc.MLP((3,)), t.Huber(2), t.SGD(0.9), t.Warmup(t.Step()), t.L1(1), t.EMA(0.5)],
    ids=repr,
)
def test_recipes_and_components_show_their_settings(thing):
    html = thing._repr_html_()
    assert all(f'<td class="param">{name}</td>' in html for name in thing.get_params())


SVM = """ai.onnx.ml.SVMRegressor <coefficients = [1.0], rho = [0.0], n_supports = 1,
    support_vectors = [1.0, 2.0, 3.0, 4.0], kernel_type = "RBF",
    kernel_params = [1.0, 0.0, 3.0]> (h)"""
HOSTILE = "</table></style></script><blink onfocus='go()'>\"&amp;\x1b[2J"


def hostile(model):
    """The model with `HOSTILE` before every name in it."""
    graph = model.graph
    for item in (graph, *graph.node, *graph.initializer, *graph.input, *graph.output):
        item.name = HOSTILE + item.name
    for names in (names for node in graph.node for names in (node.input, node.output)):
        names[:] = [HOSTILE + name for name in names]
    for tensor in (*graph.input, *graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_param = HOSTILE
    return model


def texts_of(html):
    """What a browser would show, in a page that has no markup from a name."""
    markup, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: markup.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(html)
    assert not {"blink", "onfocus"} & set(markup)
    return texts


@pytest.mark.parametrize(
    "make",
    [
        lambda model: oc.OnnxClassifier(model, trainable=[HOSTILE + "w"], **QUICK),
        lambda model: make_pipeline(
            oc.OnnxClassifier(oc.LoRA(model, 1, targets=HOSTILE + "w"), **QUICK)
        ),
        lambda model: oc.OnnxLearner(model, loss={HOSTILE + "y": "auto"}, **QUICK),
        lambda model: oc.DistilledClassifier(oc.OnnxClassifier(model, **QUICK), model),
    ],
    ids=["classifier", "pipeline", "learner", "distilled"],
)
def test_names_stay_text_in_a_learner(make):
    learner = make(hostile(parse(LINEAR, w=normal(4, 2))))
    assert "Not fitted" in texts_of(learner._repr_html_())
    learner.fit(pd.DataFrame(X, columns=[HOSTILE, *"abc"]), np.array([HOSTILE, "a"])[Y])
    texts = texts_of(learner._repr_html_())
    assert {"Fitted", "classes_", "weights_", "n_iter_"} <= set(texts)
    assert any("<blink" in text for text in texts) and "\x1b" not in repr(learner)


@pytest.mark.parametrize(
    ("node", "problem"),
    [("Relu(h)", "Nothing blocks"), (SVM, "no gradient"), ("Unknown(h)", "Unknown")],
    ids=["trainable", "no gradient", "unknown operator"],
)
def test_names_stay_text_in_a_description(node, problem):
    text = f"g (float[N,4] x) => (float[N,?] y) {{ h = MatMul(x, w) y = {node} }}"
    model = hostile(parse(text, w=normal(4, 4)))
    if problem == "Unknown":
        model.graph.node[1].op_type += HOSTILE
    description = oc.describe(model)
    assert HOSTILE + "x" in texts_of(description._repr_html_())
    assert problem in str(description) and "\x1b" not in str(description)


def test_the_runtime_prints_neither_warnings_nor_errors(capfd):
    text = "g (float[N,4] x, float[4,2] w) => (float[1,7] y) { y = MatMul(x, w) }"
    noisy = parse(text, w=normal(4, 2), unused=normal(3))
    onnxruntime.InferenceSession(noisy.SerializeToString()).run(None, {"x": X})
    assert capfd.readouterr().err.count("[W:onnxruntime") >= 3
    oc.describe(noisy)
    oc.gradient(noisy)
    oc.ForwardBackward(noisy).forward({"x": X})
    oc.OnnxClassifier(noisy, **QUICK).fit(X, Y).predict(X)
    oc.DistilledClassifier(oc.OnnxClassifier(PROTO, **QUICK), noisy).fit(X)
    lookup = parse("g (int64[N] i) => (float[N,2] y) { y = Gather(w, i) }", w=normal(2, 2))
    with pytest.raises(ValueError):
        oc.OnnxClassifier(lookup, **QUICK).fit(Y, Y).predict(Y + 5)
    assert capfd.readouterr() == ("", "")
