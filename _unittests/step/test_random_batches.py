"""Random graphs: what is proved of their rows is true, `predict` equals their export, and
`describe` says what `fit` does.
"""

import re
from functools import partial

import numpy as np
import pytest
from hypothesis import assume, event, given, reject, settings
from hypothesis import strategies as st

from onnxcustom import OnnxRegressor, describe
from onnxcustom.analysis.rows import signatures, standard
from onnxcustom.exceptions import UnsupportedModelError

from support import untraced
from support.apart import check_facts, in_groups
from support.random_graphs import grown, prediction, reference
from support.sketches import Sketch, Unfit

EXAMPLES = min(settings().max_examples, 2500)


@pytest.fixture(autouse=True)
def without_coverage():
    with untraced():
        yield


def started(data, rows):
    """A sketch with one input, and these numbers of rows in its runs."""
    g = Sketch(data.draw, runs=len(rows), trains=True)
    shape = [g.fixed(g.integer(1, 4)) for _ in range(g.integer(1, 3))]
    x = g.tensor(g.random([rows, *shape]))
    g.inputs[x] = [rows[0] if len(set(rows)) == 1 else "N", *(size[0] for size in shape)]
    g.pool += [g.variable(g.broadcasting(x.shape, widens=False))]
    try:
        g.pool += [x, g.node("Mul", x, *g.pool)]
    except Unfit:
        reject()
    return g, x


def check_proofs(data):
    g, x = started(data, (3, 1))
    grown(g)
    made = {name for node in g.nodes for name in node.output}
    outputs = [y for y in dict.fromkeys(g.pool) if y.name in made]
    reference(g, outputs)
    check_facts(g.model(outputs), {x.name: x.arrays[0]})


@settings(max_examples=EXAMPLES)
@given(st.data())
def test_what_is_proved_is_true(data):
    check_proofs(data)


@settings(max_examples=EXAMPLES // 2)
@given(st.data(), st.sampled_from([(1, 1, 1), (2, 2, 2), (3, 3, 3), (3, 2, 1)]))
def test_predict_equals_the_export_and_describe_agrees_with_fit(data, rows):
    g, x = started(data, rows)
    try:
        y = prediction(g, x, grown(g), by_row=True)
    except Unfit:
        reject()
    reference(g, [y])
    is_fixed = len(set(rows)) == 1
    X = np.concatenate(x.arrays) if is_fixed else x.arrays[0]
    learner = OnnxRegressor(g.model([y]), trainable=g.variables[0].name, max_iter=1, tol=None)
    described = partial(describe, learner.model, trainable=learner.trainable)
    try:
        learner.fit(X, np.zeros(len(X)))
    except ValueError as error:
        assert re.search("is not known|No gradient reaches|no weight matches", str(error))
        if isinstance(error, UnsupportedModelError):
            assert described().blockers == str(error).splitlines()
        event("refused")
        reject()
    description = described()
    assert description.blockers == []
    assert {k for k, w in description.weights.items() if w.trainable} == learner.weights_.keys()
    expected = in_groups(learner.to_onnx(), {x.name: X}, rows[0])
    assume(np.isfinite(expected).all())
    np.testing.assert_allclose(learner.predict(X), expected, 1e-3, 1e-3)


def test_a_rule_that_proves_too_much_is_caught(monkeypatch):
    for op_type in ("Softmax", "LogSoftmax", "CumSum"):
        monkeypatch.setitem(signatures.SIGNERS, ("", op_type), lambda *_: standard.ELEMENTWISE)
    with pytest.raises(AssertionError, match="Not equal"):
        settings(max_examples=1000, phases=["generate"], report_multiple_bugs=False)(
            given(st.data())(check_proofs)
        )()
