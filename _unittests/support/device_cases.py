"""ONNX's node cases on a device, against the CPU: the outputs, and the gradients.

Run this module to print the score and the misses: ``python -m support.device_cases [PATTERN]``.
"""

import collections
import logging
import re
import sys
import warnings

import numpy as np
import onnx

from onnxcustom import gradient
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.compiler.program import Program
from onnxcustom.frontend.tracing import trace
from onnxcustom.runtime import resolve_device

from support import node_cases, normal


def run_on(device, model, feeds):
    """A model's outputs, through the passes that prediction goes through."""
    target = Target(resolve_device(device), 1)
    function = run_passes(Stage.FORWARD, trace(Bundle.load(model)).opened({}), target)
    return Program(function, target)(feeds)


def difference(found, expected, tolerance=1e-3):
    """How one output differs from another, if it does."""
    if isinstance(expected, list):
        return next(filter(None, map(difference, found, expected)), None)
    if not isinstance(expected, np.ndarray):
        return None
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"{found.dtype}{found.shape}, not {expected.dtype}{expected.shape}"
    if expected.dtype.kind != "f":
        alike = found == expected
    else:
        tolerance *= 10 if expected.dtype == np.float16 else 1
        alike = np.isclose(found, expected, tolerance, tolerance, equal_nan=True)
    return None if alike.all() else f"{found[~alike][:4]}, not {expected[~alike][:4]}"


def verdict(device, model, feeds):
    """ "right", "wrong" or "failed", with the reason; or None, if the CPU cannot run it either."""
    try:
        expected = run_on("cpu", model, feeds)
    except Exception:
        return None
    try:
        found = run_on(device, model, feeds)
    except Exception as error:
        return "failed", repr(error)
    for name, array in expected.items():
        if reason := difference(found[name], array):
            return "wrong", f"{name}: {reason}"
    return "right", ""


def verdicts(device, pattern=""):
    for name, case in node_cases.collected().items():
        graph = case.model.graph
        is_random = any(node.op_type.startswith(("Random", "Bernoulli")) for node in graph.node)
        if is_random or not re.search(pattern, name):
            continue
        feeds, outputs = (
            {info.name: node_cases.plain(value) for info, value in zip(infos, values)}
            for infos, values in zip((graph.input, graph.output), case.data_sets[0])
        )
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        if found := verdict(device, model, feeds):
            yield name, *found
        wrt = [key for key, x in feeds.items() if node_cases.is_float(x)]
        seeds = {k: normal(*y.shape, dtype=y.dtype) for k, y in outputs.items()
                 if node_cases.is_float(y)}  # fmt: skip
        if found and wrt and seeds and "_expanded" not in name:
            try:
                backward = gradient(model, sorted({*wrt} - node_cases.settings(model)), [*seeds])
            except Exception:
                continue
            if found := verdict(device, backward, feeds | {f"{k}_grad": seeds[k] for k in seeds}):
                yield f"{name} (gradient)", *found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    score = collections.Counter()
    for name, outcome, reason in verdicts("webgpu", *sys.argv[1:]):
        score[outcome] += 1
        if outcome != "right":
            print(outcome, name, " ".join(reason.split())[:300], flush=True)
    print(dict(score))
