"""ONNX's own node cases as a gradient suite. Run this module to print the score and the misses."""

import collections
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from onnxcustom import gradient
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.runtime.sessions import RUNTIME_ERRORS

from support import session

IR_VERSION = 10
OLDEST_RESTAMP = 18
RANDOM = ("Bernoulli", "Multinomial", "RandomNormalLike", "RandomUniformLike")
STEPS = (2**-8, 2**-5, 2**-2)  # powers of two, which add to a large number without rounding
TOLERANCE = 1e-2


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    forward: Callable
    feeds: dict
    wrt: list
    outputs: list


def is_float(value):
    return isinstance(value, np.ndarray) and value.dtype in (np.float32, np.float64)


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def compiled(model, threads=1, optimize=False):
    """The model as a function from feeds to outputs by name."""
    native = session(model, threads, optimize)
    names = [output.name for output in model.graph.output]
    return lambda feeds: dict(zip(names, native.run(names, feeds)))


def agree(found, expected):
    return found.shape == expected.shape and np.allclose(found, expected, 1e-3, 1e-3, True)


def settings(model):
    """The inputs that the standard declares not differentiable, such as the scales of a Resize."""
    if len(model.graph.node) > 1:
        return set()
    (node,) = model.graph.node
    formal = onnx.defs.get_schema(node.op_type, node.domain).inputs
    refused = onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable
    return {name for name, f in zip(node.input, formal) if f.differentiation_category == refused}


def stamps(model):
    """The model under its own opset, and then under older ones."""
    (standard,) = (entry for entry in model.opset_import if not entry.domain)
    for version in range(standard.version, min(standard.version, OLDEST_RESTAMP) - 1, -1):
        standard.version = version
        yield model


@cache
def collected():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def origin(name):
    """The name of the case whose operator this one spells out, or else its own."""
    return name.partition("_expanded")[0]


def cases(only=""):
    """The differentiable cases for which the runtime gives the expected outputs."""
    everything = collected()
    for name, case in everything.items():
        graph = case.model.graph
        if only not in name or any(node.domain or node.op_type in RANDOM for node in graph.node):
            continue
        feeds, expected = (
            {info.name: plain(value) for info, value in zip(infos, values)}
            for infos, values in zip((graph.input, graph.output), case.data_sets[0])
        )
        fixed = settings(everything.get(origin(name), case).model)
        fixed |= {info.name for info in graph.input if not info.type.HasField("tensor_type")}
        wrt = [key for key, x in feeds.items() if is_float(x) and key not in fixed]
        outputs = [key for key, y in expected.items() if is_float(y)]
        if not (wrt and outputs):
            continue
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        model.ir_version = min(model.ir_version, IR_VERSION)
        for stamped in stamps(model):
            try:
                forward = compiled(stamped)
                found = forward(feeds)
            except RUNTIME_ERRORS:
                continue
            if all(agree(found[key], expected[key]) for key in outputs):
                yield Case(name, stamped, forward, feeds, wrt, outputs)
            break


def with_symbolic_sizes(case):
    """The model with an unrelated symbol for every axis of the differentiated inputs."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for info in model.graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if info.name in case.wrt:
                dim.dim_param = f"{info.name}_{axis}"
    return model


def directions(x, rng):
    """A few that move every element, and more that move so few as to meet no kink."""
    dense = rng.choice([-1, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1], (12, x.size))
    for row in dense[2:]:
        row[rng.permutation(x.size)[6:]] = 0
    return dense.reshape(12, *x.shape)


def differences(case, point, name, seeds, rng):
    """The directions along which the model is smooth, their slopes, and the error to allow.

    Smoothness is judged from the model alone: steps of two lengths must tell of the same slope
    and the same curvature.
    """
    x = point[name]
    terms = [(key, g != 0, g[g != 0].astype(float)) for key, g in seeds.items()]

    def objective(moved):
        found = case.forward(point | {name: np.asarray(moved, x.dtype)})
        return sum(
            found[key][counts] @ g if found[key].shape == counts.shape else np.nan
            for key, counts, g in terms
        )

    along, centre = directions(x, rng), objective(x)
    for step in STEPS:
        values = [list(map(objective, x + k * step * along)) for k in (-2, -1, 1, 2)]
        a, b, c, d = (np.array(values) - centre) / step
        slopes = (c - b) / 2
        doubt = np.abs(slopes - (d - a) / 4) + np.abs(c + b - (d + a) / 4)
        bound = TOLERANCE * np.maximum(np.abs(slopes), np.nanmedian(np.abs(slopes))) + 1e-4
        smooth = doubt <= bound / 2
        if smooth.sum() >= len(along) / 2:
            return along[smooth], slopes[smooth], bound[smooth]
    return None


def probe(case):
    """A point near the case's own, where no input is tied, with its seeds and its differences."""
    rng = np.random.default_rng(0)
    for spread in (0.05, 0.1, 0.2, 0.02, 0.4):
        point = dict(case.feeds)
        for name in case.wrt:
            x = point[name]
            point[name] = np.asarray(x + rng.uniform(0, spread, x.shape), x.dtype)
        results, before = case.forward(point), case.forward(case.feeds)
        if any(np.isnan(results[k]).sum() > np.isnan(before[k]).sum() for k in case.outputs):
            continue  # outside the operator's domain
        seeds = {
            key: np.asarray(rng.standard_normal(y.shape) * np.isfinite(y), y.dtype)
            for key in case.outputs
            for y in [results[key]]
        }
        found = {name: differences(case, point, name, seeds, rng) for name in case.wrt}
        if all(found.values()):
            return point, results, seeds, found
    return None


def verdict(case, model, probed, **options):
    """One of "right", "refused", "failed" (with another error) and "wrong", and the reason."""
    point, results, seeds, expected = probed
    try:
        backward = gradient(model, case.wrt, case.outputs)
    except UnsupportedModelError as error:
        return "refused", str(error).splitlines()[0]
    try:
        feeds = point | {f"{key}_grad": g for key, g in seeds.items()}
        found = compiled(backward, **options)(feeds)
    except RUNTIME_ERRORS as error:
        return "failed", str(error)
    for key in case.outputs:
        if not agree(found[key], results[key]):
            return "wrong", f"the output {key} changed"
    for name, (along, slopes, bound) in expected.items():
        g = found[f"{name}_grad"]
        if g.shape != point[name].shape:
            return "wrong", f"the gradient of {name} has the shape {g.shape}"
        actual = np.where(along != 0, g * along, 0).reshape(len(along), -1).sum(1)
        if not (np.abs(actual - slopes) <= bound).all():
            return "wrong", f"the gradient of {name} gives {actual}, not {slopes}"
    return "right", ""


def verdicts(only=""):
    """For fixed sizes and for symbolic ones, each case's verdict."""
    found, last = {"fixed": {}, "symbolic": {}}, None
    for case in cases(only):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # some cases hold infinities
            if origin(case.name) != last:  # a function body has the differences of its operator
                last, probed = origin(case.name), probe(case)
            for sizes, model, options in (
                ("fixed", case.model, {}),
                ("symbolic", with_symbolic_sizes(case), {"threads": 2, "optimize": True}),
            ):
                found[sizes][case.name] = (
                    verdict(case, model, probed, **options)
                    if probed
                    else ("undecided", "the differences are smooth at no point that was tried")
                )
    return found


if __name__ == "__main__":
    for sizes, results in verdicts(*sys.argv[1:]).items():
        for name, (outcome, reason) in results.items():
            if outcome != "right":
                print(sizes, outcome, name, " ".join(reason.split())[:200])
        print(sizes, dict(collections.Counter(outcome for outcome, _ in results.values())))
