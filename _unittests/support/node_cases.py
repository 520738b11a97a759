"""ONNX's own node cases as a gradient suite. Run this module to print the score and the misses."""

import collections
import sys
import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from onnxcustom import gradient
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.runtime import Device, Session

IR_VERSION = 10
OLDEST_RESTAMP = 18
RANDOM = ("Bernoulli", "Multinomial", "RandomNormalLike", "RandomUniformLike")
STEPS = (2**-8, 2**-5, 2**-2)  # powers of two, which add to a large number without rounding
TOLERANCE = 1e-2


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    session: Session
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
    return Session(model.SerializeToString(), Device(), threads, optimize=optimize)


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


def cases(only=""):
    """The differentiable cases for which the runtime gives the expected outputs."""
    everything = collected()
    for name, case in everything.items():
        graph = case.model.graph
        feeds, expected = (
            {info.name: plain(value) for info, value in zip(infos, values)}
            for infos, values in zip((graph.input, graph.output), case.data_sets[0])
        )
        fixed = settings(everything.get(name.partition("_expanded")[0], case).model)
        fixed |= {info.name for info in graph.input if not info.type.HasField("tensor_type")}
        wrt = [key for key, x in feeds.items() if is_float(x) and key not in fixed]
        outputs = [key for key, y in expected.items() if is_float(y)]
        is_random = any(node.op_type in RANDOM for node in graph.node)
        is_standard = not any(node.domain for node in graph.node)
        if only not in name or not (wrt and outputs and is_standard) or is_random:
            continue
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        model.ir_version = min(model.ir_version, IR_VERSION)
        for stamped in stamps(model):
            try:
                session = compiled(stamped)
                found = session.run(feeds)
            except ValueError:
                continue
            if all(agree(found[key], expected[key]) for key in outputs):
                yield Case(name, stamped, session, feeds, wrt, outputs)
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
    x, centre = point[name], case.session.run(point)

    def change(shift):
        moved = case.session.run(point | {name: np.asarray(x + shift, x.dtype)})
        return sum(
            np.sum((moved[key].astype(float) - centre[key]) * g, where=g != 0)
            if moved[key].shape == g.shape
            else np.nan
            for key, g in seeds.items()
        )

    along = directions(x, rng)
    for step in STEPS:
        a, b, c, d = ([change(k * step * v) / step for v in along] for k in (-2, -1, 1, 2))
        slopes, longer = np.subtract(c, b) / 2, np.subtract(d, a) / 4
        doubt = np.abs(slopes - longer) + np.abs(np.add(c, b) - np.add(d, a) / 4)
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
        results, before = case.session.run(point), case.session.run(case.feeds)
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
        found = compiled(backward, **options).run(
            point | {f"{key}_grad": g for key, g in seeds.items()}
        )
    except ValueError as error:
        return "failed", str(error)
    for key in case.outputs:
        if not agree(found[key], results[key]):
            return "wrong", f"the output {key} changed"
    for name, (along, slopes, bound) in expected.items():
        g = found[f"{name}_grad"]
        if g.shape != point[name].shape:
            return "wrong", f"the gradient of {name} has the shape {g.shape}"
        actual = np.array([np.sum(g * v, where=v != 0) for v in along])
        if not (np.abs(actual - slopes) <= bound).all():
            return "wrong", f"the gradient of {name} gives {actual}, not {slopes}"
    return "right", ""


def verdicts(only=""):
    """For fixed sizes and for symbolic ones, each case's verdict."""
    found = {"fixed": {}, "symbolic": {}}
    for case in cases(only):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # some cases hold infinities
            probed = probe(case)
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
