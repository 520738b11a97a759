"""Running a model's rows apart on plain onnxruntime, to compare with running them together."""

import numpy as np

from onnxcustom.analysis.rows import BATCH, FREE, Along, RowAnalysis
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.frontend.tracing import trace
from onnxcustom.graph import placeholder

from support import session


def check_facts(model, feeds):
    """Check what the analysis says of each output. Gives the names of those that it has proved."""
    inputs = {name: placeholder(x.dtype, [BATCH, *x.shape[1:]]) for name, x in feeds.items()}
    analysis, native = RowAnalysis(inputs.values()), session(model, optimize=False)
    facts = {name: analysis[y] for name, y in trace(Bundle.load(model), inputs).outputs.items()}
    proved = [name for name, fact in facts.items() if fact is FREE or isinstance(fact, Along)]
    count = len(next(iter(feeds.values())))
    for row in range(count if proved else 0):
        alone = native.run(proved, {name: x[row : row + 1] for name, x in feeds.items()})
        for name, whole, part in zip(proved, native.run(proved, feeds), alone):
            if isinstance(fact := facts[name], Along):
                length = part.shape[fact.axis]
                inner = fact.inner if isinstance(fact.inner, int) else length // fact.outer
                places = np.arange(whole.shape[fact.axis]) // inner % count == row
                whole = whole.compress(places, fact.axis)
            assert whole.shape == part.shape, name
            np.testing.assert_allclose(whole, part, 1e-3, 1e-4, err_msg=name)
    return proved


def in_groups(model, feeds, size):
    """The first output of a model, run on `size` rows at a time."""
    native, count = session(model), len(next(iter(feeds.values())))
    groups = ({name: x[i : i + size] for name, x in feeds.items()} for i in range(0, count, size))
    return np.concatenate([native.run(None, group)[0] for group in groups])
