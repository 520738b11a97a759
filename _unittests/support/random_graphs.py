"""Whole random graphs, grown from a `Sketch`."""

import numpy as np
import onnx
from hypothesis import assume, note, reject

from support import session
from support.random_nodes import STEPS
from support.sketches import is_fixed


def grown(g):
    for _ in range(g.choice([2, 3, 4, 5, 6, 8, 10])):
        g.grow(g.choice(STEPS))
    assume(g.nodes)
    return g.ends()


def reference(g, outputs):
    """The model as a function of its inputs and variables, if the runtime agrees with itself."""
    model = g.model(outputs)
    note(onnx.printer.to_text(model))
    note(f"inputs: { ({x.name: x.shape for x in g.inputs}) }")
    try:
        plain = session(g.model(outputs, fed=g.variables), optimize=False)
        for whole in (session(model, optimize=False), session(model)):
            for i in range(g.runs):
                for found, y in zip(whole.run(None, g.feeds(i)), outputs):
                    np.testing.assert_allclose(found, y.arrays[i], 1e-4, 1e-4, strict=True)
    except Exception:
        reject()
    return lambda point: plain.run(None, point)


def prediction(g, x, ends, *, by_row=False):
    """One number for each row, which depends on all the ends; `by_row` wherever they allow."""
    y = g.node("ReduceMean", g.node("Flatten", x), axes=[1], keepdims=0)
    for end in ends:
        is_apart = end.shape[:1] == x.shape[:1] and end.rank > 1 and (by_row or g.flag())
        factors = g.rng.uniform(-1, 1, [size[0] if is_fixed(size) else 1 for size in end.shape])
        axes = list(range(1, end.rank)) if is_apart else None
        y = g.node(
            "Add", y, g.node("ReduceSum", g.node("Mul", end, factors), axes=axes, keepdims=0)
        )
    return y
