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


@pytest.mark.parametrize(
    "wrap", [lambda learner: learner, make_pipeline], ids=["alone", "pipeline"]
)
def test_names_stay_text_when_fitted(wrap):
    name = "<blink>"
    model = parse(LINEAR, **{name: normal(4, 2)})
    model.graph.name = model.graph.node[0].input[1] = name
    learner = wrap(oc.OnnxClassifier(model, trainable=[name], **QUICK))
    assert "Not fitted" in learner._repr_html_()
    learner.fit(pd.DataFrame(X, columns=[name, *"abc"]), np.array([name, "a"])[Y])
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(learner._repr_html_())
    assert "blink" not in tags and {"Fitted", "classes_", "weights_", "n_iter_"} <= set(texts)
    assert sum(name in text for text in texts) >= 4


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
